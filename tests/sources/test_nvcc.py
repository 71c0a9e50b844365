import pytest

import unrace
from tests.samples import REVERSE_CU
from unrace import InputError, ToolError
from unrace.isa.ptx.parser import parse
from unrace.sources import nvcc as cuda
from unrace.sources.inputs import read_launches


@pytest.fixture(params=[pytest.param("nvcc", marks=pytest.mark.nvcc), "nvrtc"])
def compiler(request, monkeypatch):
    if request.param == "nvrtc":
        pytest.importorskip("cuda.bindings.nvrtc")
        monkeypatch.setattr(cuda.tools, "find", lambda name: None)


def test_odd_paths_macros_and_headers_reach_the_compiler_as_text(compiler, tmp_path):
    folder, headers = tmp_path / "mes noyaux, é $(true)", tmp_path / "en-têtes; x"
    folder.mkdir(), headers.mkdir()
    (folder / "beside.h").write_text("#include <sizes.h>\n")
    (headers / "sizes.h").write_text("#include <cuda_bf16.h>\nstatic_assert(SUM(1, 2) == 3);\n")
    source = folder / "a kernel.cu"
    source.write_text("\ufeff" + REVERSE_CU + '#include "beside.h"\n', newline="\r\n")
    launch = unrace.load_launch(source, include=[headers], define=["FIXED", "SUM(a, b)=(a + b)"], arch="100")
    module = parse(launch.ptx, "")
    assert module.target == "sm_100a"
    assert [each.location for each in module.kernels[0].body if "bar" in each.parts] == [(str(source), 8)]


def test_a_compile_error_quotes_the_users_file_and_line(compiler, tmp_path):
    (tmp_path / "bad.cu").write_text("\n__global__ void kernel() { nonsense; }\n")
    with pytest.raises(ToolError, match=r"bad\.cu\(2\): error.*nonsense"):
        read_launches(tmp_path / "bad.cu")


@pytest.mark.nvcc
def test_a_cpp_name_selects_its_instantiations(tmp_path):
    (tmp_path / "many.cu").write_text(
        "namespace ops { template <int N> __global__ void gemm() {} __global__ void gemm_tail() {} }\n"
        "template __global__ void ops::gemm<1>();\ntemplate __global__ void ops::gemm<2>();\n"
    )
    kernels = sorted(launch.kernel for launch in read_launches(tmp_path / "many.cu", kernel="ops::gemm"))
    assert kernels == ["_ZN3ops4gemmILi1EEEvv", "_ZN3ops4gemmILi2EEEvv"]


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "a template has to be instantiated"),
        ({"include": ["gone"]}, "the header folder gone does not exist"),
        ({"nvcc_flags": ["-DX=$(true)"]}, "to a shell"),
    ],
)
def test_what_cannot_be_compiled_names_the_cause(tmp_path, options, cause):
    (tmp_path / "template.cu").write_text("template <int N> __global__ void kernel() {}\n")
    with pytest.raises(InputError, match=cause):
        read_launches(tmp_path / "template.cu", **options)


NAMED_CU = """\
template <class A, class B> struct Pair { A a; B b; };
__global__ void scale(float* early);  // an overload
namespace ops {
template <int N> __global__ void __launch_bounds__(128)
scale(const float* __restrict__ x,  // the input, (n of them)
      Pair<int, float> both, float out[], unsigned int, int n = 4) { out[n] = x[both.a]; }
template __global__ void scale<1>(const float*, Pair<int, float>, float*, unsigned, int);
}
template <class... T> __global__ void packed(T... all) {}
template __global__ void packed<int>(int);
"""


@pytest.mark.nvcc
def test_parameters_have_the_names_of_the_source(tmp_path):
    (path := tmp_path / "mes noyaux é.cu").write_text(NAMED_CU, newline="\r\n")
    names = sorted(launch.arg_names for launch in read_launches(path))
    assert names == [(), ("x", "both", "out", "3", "n")]
