import json
import os
import pty
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from tests.programs.support import project, script, shared_cache  # noqa: F401
from unrace.cli.progress import progress_bar

pytestmark = pytest.mark.usefixtures("project", "shared_cache")
RUN = [sys.executable, "-m", "unrace", "run", "--arch", "sm_90", "-j", "1"]


def test_output_arguments_and_exceptions_come_through():
    script(
        """
        import sys
        print(__name__, sys.argv[1:], input())
        square[1,](a, out, False)
        raise KeyError("its own")
        """,
        "café run.py",
    )
    command = [*RUN, "--format", "json", "-m", "café run", "--arch", "-h"]
    done = subprocess.run(command, input="typed\n", capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert done.returncode == 2
    assert [result["verdict"] for result in report["results"]] == ["hazard"]
    assert report["failures"] == ["the program exited with status 1"]
    assert "__main__ ['--arch', '-h'] typed\n" in done.stderr and "KeyError: 'its own'" in done.stderr


def test_ctrl_c_still_reports():
    unrun = script("square[1,](a, out, False)\nprint('ready', flush=True)\nimport time\ntime.sleep(60)")
    process = subprocess.Popen(
        [*RUN, "-o", "report.json", unrun],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert process.stdout.readline() == "ready\n"
    os.killpg(process.pid, signal.SIGINT)
    _, errors = process.communicate(timeout=30)
    assert process.returncode == 2
    assert "interrupted" in errors and "the program was ended by signal 2" in errors
    (result,) = json.loads(Path("report.json").read_text())["results"]
    assert result["kernel"] == "square" and result["verdict"] != "clean"


def test_a_baseline_lets_known_findings_pass(cli):
    known = script("square[1,](a, out, False)")
    Path("pyproject.toml").write_text('[tool.unrace]\narch = "sm_90"\njobs = 1\nbaseline = "known.json"\n')
    assert "cannot read" in cli("run", known).stderr
    assert cli("run", "--write-baseline", "known.json", known).code == 0
    again = cli("run", known)
    assert again.code == 0 and "1 finding suppressed" in again.stdout


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["missing.py"], "cannot run missing.py: no such file"),
        (["--arch", "hopper", "main.py"], "unknown architecture 'hopper'"),
        (["--vary", "num_warps", "main.py"], "expected NAME=VALUE"),
        (["--vary", "num_warps=3", "main.py"], "powers of two"),
        (["--arch", "sm_90", "--halt", "main.py"], "this run uses none"),
        (["--save", "main.py", "main.py"], "cannot save launches in main.py"),
        (["-o", "main.py", "main.py"], "is an input"),
        (["--write-baseline", "main.py", "main.py"], "is an input"),
        (["--baseline", "main.py", "main.py"], "not valid JSON"),
    ],
)
def test_bad_options_are_refused_before_the_program_starts(cli, options, cause):
    Path("main.py").write_text("open('ran', 'w')")
    outcome = cli("run", *options)
    assert outcome.code == 2 and cause in outcome.stderr
    assert not Path("ran").exists()


def test_the_progress_bar_keeps_to_the_last_row_and_gives_it_back(monkeypatch):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with open(terminal, "w") as stream, open(screen, "rb", buffering=0) as shown:
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setenv("TERM", "xterm")
        with progress_bar() as draw:
            draw(1, 3)
        drawn = b""
        while b"\033[r" not in drawn:
            drawn += shown.read(1000)
    assert b"\033[1;23r\033[24;1H\033[2Kunrace [" + b"#" * 10 + b"-" * 20 + b"] 1/3 launches" in drawn
