import sys

import pytest

import unrace
from tests.isa.amd.listings import listing
from tests.scanner import samples
from tests.scanner.samples import needs_objdump

RACY = listing("v_xor_b32_e32 v2, 0x100, v1|ds_write_b32 v1, v0|ds_read_b32 v3, v2")
SIZES = {3: 128, 4: 256}


def lines(report):
    (result,) = report
    return [(each.code, *(one.line for one in each.accesses)) for each in result.errors]


@pytest.mark.parametrize("saved", [str.encode, lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode()])
def test_a_listing_is_checked_however_it_was_saved(tmp_path, saved):
    (path := tmp_path / "mon noyau é.s").write_bytes(saved(RACY))
    assert lines(unrace.check(path, block=128)) == [("read-write-race", 8, 9)]
    assert unrace.check(path, block=64, args={"out": unrace.Buffer()}).verdict == "clean"


def test_a_saved_launch_keeps_amd_code(tmp_path):
    unrace.save_launch(unrace.Launch(RACY, block=(128, 1, 1)), tmp_path / "launch.json")
    assert lines(unrace.check(tmp_path / "launch.json")) == [("read-write-race", 8, 9)]


@pytest.mark.parametrize(
    ("text", "options", "complaint"),
    [
        (RACY, {}, "does not state its block size"),
        (RACY, {"block": 2048}, "takes 1 to 1024 threads"),
        (RACY, {"block": 64, "arch": "gfx942"}, "compiled for gfx950"),
        (RACY, {"block": 64, "arch": "sm_90"}, "compiled for gfx950"),
        (RACY, {"block": 64, "grid": 2, "cluster": 2}, "no clusters"),
        (RACY, {"block": 64, "smem": 200_000}, "gfx950 gives a CTA 163840"),
        (RACY, {"block": 64, "kernel": "other"}, "no kernel 'other'"),
        (RACY.partition(".amdhsa_kernel")[0], {"block": 64}, "no .amdhsa_kernel block"),
        (RACY.partition(".amdgpu_metadata")[0], {"block": 64}, "no .amdgpu_metadata"),
        (RACY.replace(".offset: 8", ".offset: [8"), {"block": 64}, "is damaged"),
        (RACY.replace("v1, v0\n  ds_read", "v1\n  ds_read"), {"block": 64}, "malformed"),
    ],
    ids=lambda value: "" if isinstance(value, dict) or len(value) > 40 else value,
)
def test_bad_input_is_named(tmp_path, text, options, complaint):
    (path := tmp_path / "kernel.s").write_text(text)
    with pytest.raises(unrace.InputError, match=complaint):
        unrace.check(path, **options)


def test_a_target_with_no_rules_is_incomplete():
    launch = unrace.Launch(listing("s_nop 0", arch="gfx1100"), block=(64, 1, 1))
    assert unrace.check(launch).verdict == "incomplete"


@needs_objdump
@pytest.mark.parametrize(
    "pack",
    [bytes, samples.bundle, lambda code: samples.library(hip_fatbin=samples.bundle(code))],
    ids=["code object", "bundle", "library"],
)
def test_a_binary_gives_the_source_lines_of_its_listing(tmp_path, pack):
    built = samples.triton_matmul("gfx950")
    (tmp_path / "code").write_bytes(pack(built["hsaco"]))
    (tmp_path / "code.amdgcn").write_text(built["amdgcn"])
    assert unrace.check(tmp_path / "code", grid=(2, 4), args=SIZES).verdict == "clean"
    overlapping = {"grid": (2, 8), "args": SIZES}  # The columns run past the end of each row.
    found = lines(unrace.check(tmp_path / "code", **overlapping))
    assert found == lines(unrace.check(tmp_path / "code.amdgcn", **overlapping)) != []


def test_hip_source_goes_to_the_compiler_with_its_options(tmp_path, monkeypatch):
    (compiler := tmp_path / "hipcc").write_text(
        f"""#!{sys.executable}
import sys
flags = sys.argv[1:]
assert {{"--offload-arch=gfx950", "-DNAME=a b;$c"}} <= set(flags), flags
open(flags[flags.index("-o") + 1], "w").write(open(flags[flags.index("-o") - 1]).read())
"""
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("UNRACE_HIPCC", str(compiler))
    (source := tmp_path / "my kernel.hip").write_text(RACY)
    report = unrace.check(source, arch="gfx950", block=128, define=["NAME=a b;$c"])
    assert lines(report) == [("read-write-race", 8, 9)]
    with pytest.raises(unrace.ToolError, match="cannot compile"):
        unrace.check(source, arch="gfx942", block=128)
