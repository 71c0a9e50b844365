import contextlib
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

import unrace
from tests.samples import REVERSE_CU
from unrace import InputError
from unrace.binaries.embedded_ptx import embedded_ptx
from unrace.isa.ptx.parser import parse
from unrace.sources.inputs import read_launches

pytestmark = pytest.mark.nvcc
TWO_TARGETS = ["-gencode=arch=compute_80,code=compute_80", "-gencode=arch=compute_90,code=compute_90"]
BUILDS = {
    "plain.ptx": ["-ptx", "-lineinfo"],
    "lines.cubin": ["-cubin", "-lineinfo"],
    "bare.cubin": ["-cubin"],
    "cubin-only.fatbin": ["-fatbin", "-lineinfo", "-gencode=arch=compute_90,code=sm_90"],
    "two.fatbin": ["-fatbin", "-no-compress", *TWO_TARGETS],
    "specific.fatbin": ["-fatbin", "-arch=sm_90a", "-gencode=arch=compute_90a,code=compute_90a"],
    "stub.fatbin": ["-fatbin", TWO_TARGETS[1], "-gencode=arch=compute_90a,code=sm_90a"],
    "lz4.fatbin": ["-fatbin", "-lineinfo", "-Xfatbin=-compress-all", "-compress-mode=speed"],
    "zstd.o": ["-c", "-lineinfo", "-Xfatbin=-compress-all", "-compress-mode=size"],
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("binaries")
    second = REVERSE_CU[REVERSE_CU.index("extern") :].replace("reverse", "again")
    (folder / "reverse.cu").write_text("#define FIXED\n" + REVERSE_CU + second)

    def build(name):
        target = [] if "gencode" in BUILDS[name][-1] else ["-arch=sm_90"]
        if not (folder / name).exists():
            subprocess.run(["nvcc", *target, *BUILDS[name], "reverse.cu", "-o", name], cwd=folder, check=True)
        return folder / name

    return build


def places(path, kernel):
    body = parse(unrace.load_launch(path, kernel=kernel).ptx, "").functions[kernel].body
    return [(each.opcode, each.location) for each in body if {"shared", "bar"} & {*each.parts}]


@pytest.mark.parametrize("name", ["lines.cubin", "cubin-only.fatbin", "lz4.fatbin", "zstd.o"])
@pytest.mark.parametrize("kernel", ["reverse", "again"])
def test_a_binary_gives_the_source_lines_that_its_ptx_had(built, name, kernel):
    expected = places(built("plain.ptx"), kernel)
    assert len(expected) == 3 and expected[0][1].file.endswith("reverse.cu")
    assert places(built(name), kernel) == expected


def test_the_ptx_from_a_cubin_assembles_again(built, tmp_path):
    (tmp_path / "again.ptx").write_text(unrace.load_launch(built("lines.cubin"), kernel="again").ptx)
    command = ["nvcc", "-arch=sm_90", "-cubin", "-lineinfo", "again.ptx"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(("arch", "target"), [("sm_86", "sm_80"), ("sm_90", "sm_90"), ("sm_100", "sm_90")])
def test_the_newest_ptx_that_the_card_runs_is_chosen(built, arch, target):
    assert parse(unrace.load_launch(built("two.fatbin"), arch=arch, kernel="again").ptx, "").target == target


@pytest.mark.parametrize(("arch", "target"), [("sm_90", "sm_90a"), ("sm_100", "sm_90")])
def test_ptx_for_one_card_is_chosen_on_that_card_alone(built, arch, target):
    (module,) = embedded_ptx(built("specific.fatbin").read_bytes(), arch)
    assert parse(module, "").target == target


def test_portable_ptx_does_not_stand_in_for_the_specific_code_that_runs(built):
    assert embedded_ptx(built("stub.fatbin").read_bytes(), "sm_90") == []


def test_a_binary_without_ptx_says_how_to_build_one(built):
    with pytest.raises(InputError, match="carries no PTX: build it with -lineinfo"):
        unrace.load_launch(built("bare.cubin"))


def test_no_kernel_of_a_library_is_passed_over(built, tmp_path):
    def library(*parts):
        (tmp_path / "library").write_bytes(b"".join(part.read_bytes() for part in parts))
        return tmp_path / "library"

    (tmp_path / "old.cu").write_text('extern "C" __global__ void old() {}')
    for code in ("compute_80", "sm_80"):
        command = ["nvcc", "-fatbin", f"-gencode=arch=compute_80,code={code}", "old.cu", "-o", code]
        subprocess.run(command, cwd=tmp_path, check=True)
    launches = read_launches(library(built("two.fatbin"), tmp_path / "compute_80"), arch="sm_90")
    assert sorted(launch.kernel for launch in launches) == ["again", "old", "reverse"]
    with pytest.raises(InputError, match="carries no PTX for old"):
        read_launches(library(built("two.fatbin"), tmp_path / "sm_80"))


@pytest.mark.parametrize("name", ["lines.cubin", "lz4.fatbin"])
def test_a_truncated_binary_is_refused(built, name):
    with pytest.raises(InputError, match="cut short"):
        embedded_ptx(built(name).read_bytes()[:700])


@pytest.mark.parametrize("name", ["lines.cubin", "lz4.fatbin"])
@given(st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 255)), min_size=1, max_size=40))
def test_a_damaged_binary_is_read_or_refused_with_a_message(built, name, damage):
    image = bytearray(built(name).read_bytes())
    for where, byte in damage:
        image[4 + int(where * (len(image) - 4))] = byte
    with contextlib.suppress(InputError):
        assert all(isinstance(module, str) for module in embedded_ptx(bytes(image)))
