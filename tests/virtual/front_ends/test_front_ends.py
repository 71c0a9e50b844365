"""Unchanged programs that reach the GPU through CUDA's own calls."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import unrace
from tests.programs.support import shared_cache  # noqa: F401

HERE = Path(__file__).parent
pytestmark = pytest.mark.usefixtures("shared_cache")
everywhere = pytest.mark.parametrize("arch", ["sm_90", pytest.param(None, marks=pytest.mark.gpu)])


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"needs {package}")


@pytest.fixture(autouse=True)
def _toolchain(tmp_path, monkeypatch):
    for name in ("TILELANG_CACHE_DIR", "TVM_FFI_CACHE_DIR", "TORCH_EXTENSIONS_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    for folder in (Path(entry, "nvidia/cu13/lib") for entry in sys.path):
        if (folder / "libnvrtc.so.13").exists():
            monkeypatch.setenv("LD_LIBRARY_PATH", str(folder), prepend=os.pathsep)
    if "CUDA_HOME" not in os.environ and Path("/usr/local/cuda").is_dir():
        monkeypatch.setenv("CUDA_HOME", "/usr/local/cuda")


@pytest.fixture
def run(capfd):
    """Gives the lines that the program printed, and each finding's code and Python lines."""

    def run(program, *arguments, arch="sm_90", **options):
        report = unrace.run(HERE / program, arguments, arch=arch, jobs=1, ptx_only=not arch, **options)
        printed = capfd.readouterr()
        assert not report.failures and not any(each.gaps for each in report), (report, printed.err)
        findings = [(each.code, *filter(None, map(python_line, each.accesses))) for each in report.findings]
        return printed.out.splitlines(), findings

    return run


def python_line(access):
    return access.file.endswith(".py") and Path(access.file).read_text().splitlines()[access.line - 1].strip()


@pytest.mark.nvcc
def test_documented_calls_answer_as_on_a_card(run, tmp_path):
    source, program = HERE / "documented_calls.cu", tmp_path / "calls"
    subprocess.run(["nvcc", "-arch=sm_90", "-cudart", "shared", source, "-o", program], check=True)
    assert run(program) == (source.with_suffix(".txt").read_text().splitlines(), [])


def test_a_node_can_free_what_another_graph_will_allocate_again(run, tmp_path):
    (tmp_path / "graphs.py").write_text(
        """
from cuda.bindings import driver as cu
stream = cu.cuStreamCreate(0)[1]
cu.cuStreamBeginCapture(stream, 0)
address = cu.cuMemAllocAsync(64, stream)[1]
cu.cuGraphLaunch(cu.cuGraphInstantiate(cu.cuStreamEndCapture(stream)[1], 0)[1], stream)
statuses = [cu.cuMemFree(address), cu.cuMemFree(address)]
statuses.append(cu.cuGraphAddMemFreeNode(cu.cuGraphCreate(0)[1], None, 0, address))
print(*(int(each[0]) for each in statuses))
"""
    )
    assert run(tmp_path / "graphs.py") == (["0 1 0"], [])


@everywhere
def test_an_nvrtc_cubin_is_given_its_ptx_and_is_ordered_with_fills(run, arch):
    assert run("nvrtc_user.py", arch=arch) == (["1568"], [])
    assert [code for code, *_ in run("nvrtc_user.py", "racy", arch=arch)[1]] == ["stream-race"]


def test_tritons_own_launcher_runs_over_the_stand_in(run):
    assert run("triton_launcher.py") == (["512.0"], [])


@needs("tilelang")
@pytest.mark.nvcc
def test_each_call_of_a_tilelang_kernel_is_a_launch_with_its_own_shape_and_stream(run, tmp_path):
    _, (race,) = run("tilelang_matmul.py", "racy", save=tmp_path / "saved")

    assert race == ("stream-race", "def matmul(", "a.zero_()", "kept = kernel(a, b)")
    launches = map(unrace.load_launch, (tmp_path / "saved").iterdir())
    shapes = {(each.grid, each.args[0].shape) for each in launches}
    assert shapes == {((2, 3, 1), (256, 192)), ((2, 5, 1), (256, 320))}


@needs("tvm_ffi")
@pytest.mark.nvcc
def test_an_ffi_extension_takes_makes_and_captures_tensors(run):
    printed, (race,) = run("ffi_extension.py", "racy")

    assert printed == ["cuda:0 True", "True", "True"]
    assert race == ("reused-in-flight", 'torch.ones(200, device="cuda")', "kept = reverse(rows)")


@pytest.mark.cuda_torch
@pytest.mark.nvcc
def test_a_torch_extension_runs_through_each_of_its_bindings(run, root):
    printed, (race,) = run(root / "benchmarks/programs/inline_extension.py", "racy")

    assert printed == ["cuda:0 True"] * 4
    assert race == ("stream-race", "rows.zero_()", "kept = module.flipped(rows)")
