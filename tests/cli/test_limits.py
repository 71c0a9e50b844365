"""A run loses none of the user's files, and reports what it has when it is stopped."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.programs.support import project, script, shared_cache  # noqa: F401
from tests.samples import CASE_OPTIONS, RACY, REVERSE_CU, SHIFT_PTX, SOUND
from unrace.engine import judge

pytestmark = pytest.mark.usefixtures("project", "shared_cache")


@pytest.mark.parametrize("command", ["check", "fix"])
@pytest.mark.parametrize("output", ["k.ptx", "out.bin", "link.ptx"])
def test_a_file_that_a_saved_launch_names_is_kept(cli, command, output):
    Path("k.ptx").write_text(SHIFT_PTX)
    Path("out.bin").write_bytes(b"data")
    os.link("k.ptx", "link.ptx")
    Path("l.json").write_text('{"schema": 1, "file": "k.ptx", "args": ["@out.bin", 32]}')
    outcome = cli(command, "l.json", "-o", output)
    assert outcome.code == 2 and "never overwritten" in outcome.stderr
    assert (Path("k.ptx").read_text(), Path("out.bin").read_bytes()) == (SHIFT_PTX, b"data")


@pytest.mark.nvcc
def test_a_header_is_kept(cli):
    Path("my sizes.inc").write_text("#define FIXED\n")
    Path("k.cu").write_text('#include "my sizes.inc"\n' + REVERSE_CU)
    assert cli("check", "k.cu", "--block", 64, "-o", "my sizes.inc").code == 2
    assert Path("my sizes.inc").read_text() == "#define FIXED\n"


def test_what_the_program_reads_is_kept_and_an_old_report_is_replaced(cli):
    for name in ("sizes.json", "report.json"):
        Path(name).write_text("[64]")
    Path("main.py").write_text("open('sizes.json').read()")
    assert "never overwritten" in cli("run", "--arch", "sm_90", "-j", 1, "-o", "sizes.json", "main.py").stderr
    assert cli("run", "--arch", "sm_90", "-j", 1, "-o", "report.json", "main.py").code == 3
    assert Path("sizes.json").read_text() == "[64]" != Path("report.json").read_text()


def test_the_baseline_is_kept_and_can_be_written_again(cli):
    check = ("check", RACY, *CASE_OPTIONS)
    assert [cli(*check, "--write-baseline", "known.json").code for _ in range(2)] == [0, 0]
    assert cli(*check, "--baseline", "known.json", "-o", "known.json").code == 2
    assert "two outputs" in cli(*check, "--write-baseline", "new.json", "-o", "./new.json").stderr
    assert cli(*check, "--baseline", "known.json").stdout.startswith("accepted: ")


def test_a_scanned_folder_keeps_its_code_and_may_hold_the_report(cli):
    Path("lib").mkdir()
    Path("lib/k.s").write_text(listing := '.amdgcn_target "amdgcn-amd-amdhsa--gfx950"\nk:\n s_endpgm\n')
    assert cli("scan", "lib", "-o", "lib/k.s").code == 2 and Path("lib/k.s").read_text() == listing
    assert ["overwritten" in cli("scan", "lib", "-o", "lib/r.json").stderr for _ in range(2)] == [False] * 2


def test_fix_keeps_a_saved_launchs_comments_and_shapes(cli):
    launches = [{"grid": 1, "comment": "one wave"}, {"grid": 528}]
    given = {"schema": 1, "file": str(RACY), "smem": "24K", "args": {"3": 8}, "comment": "mine"}
    Path("l.json").write_text(json.dumps(given | {"launches": launches}))
    assert cli("fix", "l.json", "-o", "out.json").code == 0
    assert json.loads(Path("out.json").read_text())["launches"] == [
        {"grid": [1, 1, 1], "comment": "one wave"},
        {"grid": [528, 1, 1], "comment": "mine"},
    ]


def test_fix_is_offered_only_where_it_works(cli):
    Path("k.ptx").write_text(SHIFT_PTX)
    assert "`unrace fix`" in cli("check", "k.ptx", "--arg", "1=32").stdout
    Path("k.ptx").write_text(SHIFT_PTX.replace("%r2, 4, %r3", "%r2, 0, %r3"))  # One store, to one word.
    outcome = cli("check", "k.ptx", "--arg", "1=32")
    assert outcome.code == 1 and "unrace fix" not in outcome.stdout


@pytest.mark.parametrize(("options", "code"), [((), 2), (("--time-budget", 2), 3)])
def test_a_check_that_is_stopped_writes_what_it_has(cli, monkeypatch, options, code):
    def endless(launch, **given):
        if launch.ptx_name == str(RACY):
            if not options:
                signal.raise_signal(signal.SIGTERM)
            time.sleep(60)
        return judge(launch, **given)

    monkeypatch.setattr("unrace.engine.result_cache.judge", endless)
    assert cli("check", SOUND, RACY, *CASE_OPTIONS, *options, "-o", "r.json").code == code
    report = json.loads(Path("r.json").read_text())
    assert report["partial"] and report["verdict"] == report["results"][1]["verdict"] == "incomplete"
    assert options or report["results"][0]["verdict"] == "clean"


def test_a_program_is_stopped_at_its_time_budget(cli):
    Path("main.py").write_text("import time\ntime.sleep(60)")
    outcome = cli(
        "run", "--arch", "sm_90", "-j", 1, "--time-budget", 1, "--write-baseline", "b.json", "main.py"
    )
    assert outcome.code == 3 and "time budget of 1 s ran out" in outcome.stdout
    assert not Path("b.json").exists()


@pytest.mark.parametrize("numpy", ["raise MemoryError", "import ctypes; ctypes.CDLL(None).exit(1)"])
def test_a_library_that_fails_does_not_read_as_a_hazard(numpy):
    Path("numpy.py").write_text(numpy)
    done = subprocess.run([sys.executable, "-m", "unrace", "check", RACY], capture_output=True, text=True)
    assert done.returncode == 2 and "Traceback" not in done.stderr


def test_a_constant_read_through_a_module_is_part_of_the_caches_key(cli):
    script(
        """
        import sizes, triton, triton.language as tl

        @triton.jit
        def clear(out):
            tl.store(out + tl.program_id(0) * sizes.STRIDE + tl.arange(0, 128), tl.program_id(0))

        clear[2,](out)
        """
    )
    for stride, code in (("128", 0), ("64", 1)):
        Path("sizes.py").write_text(f"import triton.language as tl\nSTRIDE = tl.constexpr({stride})\n")
        assert cli("run", "--arch", "sm_90", "-j", 1, "main.py").code == code
