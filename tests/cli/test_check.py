import json
import subprocess
import sys

import pytest

from tests.samples import CASE_OPTIONS, RACY, REVERSE_CU, SHIFT_PTX, SOUND


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {
        "shift.ptx": SHIFT_PTX.encode(),
        "strange.ptx": SHIFT_PTX.replace("ret;", "frobnicate.shared [%r4];\n ret;").encode(),
        "empty.ptx": b" \n",
        "cut.ptx": SHIFT_PTX[:300].encode(),
        "binary.ptx": bytes(range(256)),
        "prose.ptx": b"Dear reader, this is no kernel.",
        "script.py": b"import triton",
        "listing.sass": b"HGMMA",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("shift.ptx --arg distance=0", 0),
        ("shift.ptx --arg 1=32", 1),
        ("strange.ptx --arg 1=0", 3),
        ("shift.ptx strange.ptx --arg 1=0", 3),
        ("shift.ptx strange.ptx --arg 1=32", 1),
        ("shift.ptx empty.ptx --arg 1=32", 2),
    ],
)
def test_the_exit_code_is_the_worst_outcome(cli, inputs, arguments, code):
    assert cli("check", *arguments.split()).code == code


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("gone.ptx", "cannot read gone.ptx: No such file"),
        (".", "Is a directory"),
        ("empty.ptx", "empty.ptx is empty"),
        ("cut.ptx", "cut.ptx"),
        ("binary.ptx", "is a binary file"),
        ("prose.ptx", "prose.ptx"),
        ("script.py", "unrace run script.py"),
        ("listing.sass", "unrace scan listing.sass"),
        ("shift.ptx", "--arg"),
        ("shift.ptx --arg 1", "expected KEY=VALUE"),
        ("shift.ptx --arg 1=many", "expected a number"),
        ("shift.ptx --arg 1=0 --arg 1=32", "given twice"),
        ("shift.ptx --arg 1=0 --arg distanse=1", "distanse"),
        ("shift.ptx --arg 1=0 --arg 7=1", "7"),
        ("shift.ptx --arg 1=0 --kernel other", "has no kernel 'other'; it has shift"),
        ("shift.ptx --arg 1=0 --grid 0", "grid: expected a whole number of at least 1"),
        ("shift.ptx --arg 1=0 --block 2048", "2048"),
        ("shift.ptx --arg 1=0 --grid 3 --cluster 2", "cluster"),
        ("shift.ptx --arg 1=0 --smem 9999999", "shared memory"),
        ("shift.ptx --arg 1=0 --arch hopper", "an architecture such as sm_90"),
        ("shift.ptx --arg 1=0 -o shift.ptx", "is an input"),
    ],
)
def test_bad_input_exits_2_with_the_cause(cli, inputs, arguments, cause):
    outcome = cli("check", *arguments.split())
    assert (outcome.code, outcome.stdout) == (2, "")
    assert outcome.stderr.startswith("error: ") and cause in outcome.stderr
    assert "itself failed" not in outcome.stderr
    assert (inputs / "shift.ptx").read_text() == SHIFT_PTX


def test_a_bad_file_does_not_hide_the_others_findings(cli, inputs):
    outcome = cli("check", "empty.ptx", "shift.ptx", "--arg", "1=32", "--format", "json")
    document = json.loads(outcome.stdout)
    assert document["failures"] == ["empty.ptx is empty"]
    assert [access["line"] for access in document["results"][0]["findings"][0]["accesses"]] == [15, 17]


@pytest.mark.parametrize(
    ("name", "mark"),
    [("r.json", '"schema": 1'), ("r.SARIF", '"2.1.0"'), ("new é/r.html", "<svg"), ("r.txt", "error[")],
)
def test_the_suffix_chooses_the_format_and_the_text_is_still_shown(cli, inputs, name, mark):
    outcome = cli("check", RACY, *CASE_OPTIONS, "-o", name)
    assert outcome.code == 1 and "kernels.py:77  pending = hopper.warpgroup_mma(" in outcome.stdout
    assert mark in (inputs / name).read_text()


@pytest.mark.nvcc
def test_cuda_source_is_checked_with_its_macros(cli, inputs):
    (inputs / "reverse.cu").write_text(REVERSE_CU)
    broken = cli("check", "reverse.cu", "--block", "64")
    assert broken.code == 1 and "reverse.cu:10  out[threadIdx.x] = tile[63 - threadIdx.x];" in broken.stdout
    assert cli("check", "reverse.cu", "--block", "64", "-DFIXED").code == 0


@pytest.mark.parametrize(
    ("fault", "code"), [(ZeroDivisionError, 2), (EOFError, 2), (MemoryError, 2), (KeyboardInterrupt, 2)]
)
def test_a_crash_or_an_interrupt_never_reads_as_a_verdict(cli, inputs, monkeypatch, fault, code):
    def broken(*_, **__):
        raise fault

    monkeypatch.setattr("unrace.engine.result_cache.judge", broken)
    outcome = cli("check", "shift.ptx")
    assert outcome.code == code and "Traceback" not in outcome.stderr


def test_a_warning_fails_under_strict_and_is_then_not_called_clean(cli, inputs):
    (inputs / "pyproject.toml").write_text('[tool.unrace.severity]\nread-write-race = "warning"\n')
    assert cli("check", "shift.ptx", "--arg", "1=32").code == 0
    outcome = cli("check", "shift.ptx", "--arg", "1=32", "--strict")
    assert (
        outcome.code == 1 and "hazard: shift" in outcome.stdout and "failing under --strict" in outcome.stdout
    )


def test_jobs_change_nothing_and_a_closed_pipe_keeps_the_verdict(cli):
    arguments = ["check", RACY, SOUND, *CASE_OPTIONS]
    command = [sys.executable, "-m", "unrace", *arguments]
    assert (
        subprocess.run([*command, "-j", "2"], capture_output=True, text=True).stdout == cli(*arguments).stdout
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)


def test_a_baseline_and_the_projects_settings_apply(cli, inputs):
    assert cli("check", "shift.ptx", "--arg", "1=32", "--write-baseline", "known.json").code == 0
    assert cli("check", "shift.ptx", "--arg", "1=32").code == 1
    (inputs / "pyproject.toml").write_text('[tool.unrace]\nbaseline = "known.json"\n')
    outcome = cli("check", "shift.ptx", "--arg", "1=32")
    assert outcome.code == 0 and "1 finding suppressed" in outcome.stdout
