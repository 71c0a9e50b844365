import ctypes
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import unrace
from tests.card.fake_gpu import FakeGpu, floats
from unrace import Buffer, Struct, TensorMap
from unrace.binaries import tools
from unrace.card.cupti import calls
from unrace.card.cupti.launches import capturing
from unrace.sources.cuda import shapes
from unrace.sources.cuda.images import Code, image_at
from unrace.sources.cuda.tensor_maps import TiledMap

PTX = """.version 8.0
.target sm_90
.address_size 64
.visible .entry three(.param .u64 a, .param .u64 b, .param .u32 n) { ret; }
.visible .entry structs(.param .align 64 .b8 map[128], .param .align 64 .b8 both[192], .param .f32 x) { ret; }
"""


@pytest.fixture
def gpu(monkeypatch):
    return FakeGpu().install(monkeypatch)


def load(gpu, name, image=None):
    return gpu.driver.function(gpu.driver.load(image or PTX.encode()), name)


def upload(gpu, values):
    address = gpu.driver.allocate(values.nbytes)
    gpu.driver.write(address, values.tobytes())
    return address


def test_a_launch_has_its_shape_aliasing_and_small_integers(gpu):
    launches = []
    sizes = np.array([384, 256], np.int32)
    with capturing(launches.append, pytest.fail):
        kernel, matrix = load(gpu, "three"), upload(gpu, np.ones(64, np.float32))
        gpu.start(
            kernel,
            matrix + 16,
            upload(gpu, sizes),
            7,
            grid=(4, 2, 1),
            cluster=(2, 1, 1),
            smem=64,
            dependent=True,
        )
        gpu.start(kernel, matrix, matrix + 128, 7)
    first, second = launches
    assert (first.kernel, first.arch, first.sm_count, first.ptx) == ("three", "sm_90", 132, PTX)
    assert (first.grid, first.block, first.cluster, first.smem) == ((4, 2, 1), (128, 1, 1), (2, 1, 1), 64)
    assert first.dependent_launch and not second.dependent_launch
    assert first.args == {0: Buffer("buffer0", 16, 256), 1: Buffer("buffer1", 0, 8, sizes.tobytes()), 2: 7}
    assert second.args[1] == Buffer("buffer0", 128, 256)


def test_launches_that_differ_only_in_addresses_are_one(gpu):
    launches = []
    with capturing(launches.append, pytest.fail) as capture:
        kernel = load(gpu, "three")
        for count in (1, 1, 2):
            gpu.start(kernel, upload(gpu, np.random.rand(8)), 0, count)
        capture.forget()
        gpu.start(kernel, upload(gpu, np.random.rand(8)), 0, 1)
    assert [each.args[2] for each in launches] == [1, 2, 1]
    assert launches[0] == launches[2]


def test_tensor_maps_are_found_alone_and_inside_structs(gpu, tmp_path):
    launches = []
    with capturing(launches.append, pytest.fail):
        matrix = upload(gpu, np.ones(4096, np.float32))
        encoded = bytearray(gpu.driver.encode(TiledMap(9, matrix, (64, 128), (128,), (64, 32), (1, 1), 3)))
        encoded[10] ^= 0x20
        both = struct.pack("<QQ48x", 5, matrix + 8) + encoded
        gpu.start(load(gpu, "structs"), bytes(encoded), both, struct.pack("<f", 1.5))
    expected = TensorMap(16, (64, 32), 128, (64, 128), (128,), (1, 1), buffer=Buffer("buffer0", 0, 16384))
    fields = {8: Buffer("buffer0", 8, 16384), 64: expected}
    assert launches[0].args == {0: expected, 1: Struct(b"\5".ljust(192, b"\0"), fields), 2: 1.5}
    unrace.save_launch(launches[0], tmp_path / "launch.json")
    assert unrace.load_launch(tmp_path / "launch.json").args == launches[0].args


def test_contents_are_unknown_while_a_graph_is_recorded(gpu):
    launches = []
    gpu.is_recording = True
    with capturing(launches.append, pytest.fail):
        gpu.start(load(gpu, "three"), upload(gpu, np.arange(4)), 0, 0)
    assert launches[0].args[0].data is None


def test_a_kernel_loaded_too_early_is_listed_once_and_a_filtered_one_never(gpu):
    unchecked = []
    early, other = load(gpu, "three"), load(gpu, "structs")
    with capturing(pytest.fail, unchecked.append, wanted=lambda name: name == "three"):
        gpu.start(early, 0, 0, 0)
        gpu.start(early, 0, 0, 1)
        gpu.start(other, bytes(128), bytes(192), 0)
    assert [(each.kernel, "before unrace began" in each.reason) for each in unchecked] == [("three", True)]


def test_a_callback_hears_of_a_launch_before_it_starts_and_its_error_is_raised_at_the_end(gpu):
    def on_launch(launch):
        raise ValueError(f"{len(gpu.launched)} had started")

    with pytest.raises(ValueError, match="0 had started"), capturing(on_launch, pytest.fail):
        gpu.start(load(gpu, "three"), 0, 0, 1)
    assert len(gpu.launched) == 1


@pytest.fixture
def assembled(tmp_path):
    def assemble(*options):
        if not (ptxas := tools.find("ptxas")):
            pytest.skip("needs ptxas")
        (tmp_path / "k.ptx").write_text(PTX)
        tools.run([ptxas, "-arch=sm_90", *options, tmp_path / "k.ptx", "-o", tmp_path / "k.cubin"])
        return (tmp_path / "k.cubin").read_bytes()

    return assemble


def test_a_cubin_without_ptx_says_how_to_get_it(gpu, assembled):
    unchecked, cubin = [], assembled()
    with capturing(pytest.fail, unchecked.append):
        gpu.start(load(gpu, "three", cubin))
    assert "-lineinfo" in unchecked[0].reason and "compute_90" in unchecked[0].reason
    assert unchecked[0].image == cubin


def test_ptx_beside_a_cubin_counts_only_if_it_is_the_same_code(root, tmp_path):
    source = root / "tests/cases/ptx/shared-operand-triton3.6.0.ptx"
    tools.run([tools.require("ptxas"), "-arch=sm_90a", "-lineinfo", source, "-o", tmp_path / "k.cubin"])
    cubin, text = (tmp_path / "k.cubin").read_bytes(), source.read_text()
    assert Code(cubin, source=text).ptx_of("shared_operand", 90, "sm_90") == text
    assert "bar.sync" in Code(cubin, source=text.replace("bar.sync", "bar.arrive")).ptx_of(
        "shared_operand", 90, "sm_90"
    )
    assert Code(cubin).ptx_of("shared_operand", 80, "sm_90") is None


def test_a_wrapped_fatbin_is_read_to_its_own_length():
    fatbin = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 5) + b"12345"
    memory = ctypes.create_string_buffer(fatbin + b"what follows")
    wrapper = ctypes.create_string_buffer(struct.pack("<IIQQ", 0x466243B1, 1, ctypes.addressof(memory), 0))
    assert image_at(ctypes.addressof(wrapper)) == fatbin


PROGRAM = """
import sys
from cuda.bindings import driver as gpu
kernel = gpu.driver.function(gpu.driver.load({ptx!r}), "three")
a, b = gpu.driver.allocate(64), gpu.driver.allocate(64)
for step in range(1, 5):
    gpu.start(kernel, a, b, step + int(sys.argv[1]), grid=(step, 1, 1))
"""


@pytest.mark.parametrize(
    ("first_step", "code", "text"),
    [(0, 1, "launch 3, three on a grid of 3x1x1, in parameter 1"), (10, 0, "4 of 4 launches")],
)
def test_stress_names_the_first_launch_of_a_program_that_varies(
    gpu, cli, tmp_path, monkeypatch, first_step, code, text
):
    def three(_text, _config, _a, b, step):
        floats(b, 1)[0] += len(gpu.launched) if step == 3 else 1

    gpu.kernels["three"] = three
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr("unrace.card.cupti.trace.find_spec", lambda _: None)
    (tmp_path / "my program.py").write_text(PROGRAM.format(ptx=PTX.encode()))
    outcome = cli("stress", tmp_path / "my program.py", "--", first_step)
    assert (outcome.code, text in outcome.stdout) == (code, True), outcome


LAYOUTS = {
    "CUpti_CallbackData": (
        calls.CallbackData,
        {"functionParams": "parameters", "symbolName": "symbol", "context": "context"},
    ),
    "cuLaunchKernel_params": (
        calls.LaunchCall,
        {"sharedMemBytes": "smem", "hStream": "stream", "extra": "extra"},
    ),
    "cuLaunchKernelEx_params": (calls.LaunchExCall, {"f": "function", "extra": "extra"}),
    "cuTensorMapEncodeTiled_params": (calls.EncodeCall, {"globalAddress": "address", "swizzle": "swizzle"}),
    "cuGraphAddKernelNode_v2_params": (calls.AddNodeCall, {"nodeParams": "node"}),
    "CUDA_KERNEL_NODE_PARAMS_v2": (calls.KernelNode, {"kernelParams": "values", "kern": "kernel"}),
    "CUlaunchConfig": (shapes.LaunchConfig, {"hStream": "stream", "numAttrs": "attribute_count"}),
    "CUlaunchAttribute": (shapes.LaunchAttribute, {"value": "value"}),
}


@pytest.mark.nvcc
def test_structures_agree_with_nvidias_headers():
    include = Path(shutil.which("nvcc")).resolve().parent.parent / "include"
    include = next(
        (each for each in (include, Path("/usr/local/cuda/include")) if (each / "cupti.h").exists()), None
    )
    if include is None:
        pytest.skip("needs CUPTI's headers")
    claims = [
        f"offsetof({name}, {theirs}) == {getattr(kind, ours).offset}"
        for name, (kind, members) in LAYOUTS.items()
        for theirs, ours in members.items()
    ]
    claims.append(f"sizeof(CUlaunchAttribute) == {ctypes.sizeof(shapes.LaunchAttribute)}")
    source = "#include <cupti.h>\n" + "".join(f'static_assert({each}, "");\n' for each in claims)
    done = subprocess.run(
        ["g++", "-fsyntax-only", f"-I{include}", "-xc++", "-"], input=source, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr
