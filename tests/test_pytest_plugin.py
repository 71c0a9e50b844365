import json
import os
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

import _unrace_pytest
from tests.programs.support import FOLDER, PRELUDE, WITHOUT_TORCH, shared_cache  # noqa: F401

KERNEL_TESTS = (
    PRELUDE
    + """
import pytest

def test_fenced():
    square[1,](a, out, True)

@pytest.mark.parametrize("repeat", [1, 2])
def test_unfenced(repeat):
    square[1,](a, out, False)

@pytest.mark.xfail
def test_expected_to_fail():
    square[1,](a, out, False)
    assert False

def test_no_kernel():
    pass
"""
)
NUMERIC_TESTS = """
import pytest, torch
from tiles import double, square

def doubled(size=64):
    source = torch.rand(size, device="cuda")
    target = torch.empty_like(source)
    double[1,](source, target, 64)
    return source, target

@pytest.fixture(scope="module")
def total():
    return doubled(1 << 28)[1].sum().item()

def test_right_formula():
    source, target = doubled()
    torch.testing.assert_close(target, source * 2)

def test_wrong_formula():
    source, target = doubled()
    assert torch.allclose(target, source * source)

def test_hazard_with_right_numbers():
    tile, product = torch.ones(64, 64, device="cuda").bfloat16(), torch.empty(64, 64, device="cuda")
    square[1,](tile, product, False)
    assert product[0, 0] == 64

def test_launch_from_output():
    source, target = doubled()
    double[1,](target, source, int(target.max() * 10))

def test_too_large():
    assert doubled(1 << 28)[1][0] == 0

def test_too_large_but_unread():
    assert doubled(1 << 28)[1].shape == (1 << 28,)

def test_stop_is_swallowed():
    with pytest.raises(BaseException):
        doubled(1 << 28)[1][0].item()

@pytest.mark.parametrize("repeat", [1, 2])
def test_shared_fixture(total, repeat):
    assert total >= 0
"""


@pytest.fixture
def run_tests(pytester, monkeypatch, shared_cache):  # noqa: F811
    """Runs pytest with only the plugins that are named, and returns each test's outcome too."""
    monkeypatch.setenv("PYTHONPATH", str(FOLDER), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)

    def run(source, *options):
        pytester.makepyfile(test_them=source if "torch" in source else WITHOUT_TORCH + source)
        result = pytester.runpytest_subprocess("-p", "_unrace_pytest", "-v", "--tb=short", *options)
        words = (line.split() for line in result.outlines if "test_them.py::" in line)
        result.by_test = {
            next(word for word in line if "::" in word).partition("::")[2]: outcome
            for line in words
            for outcome in {"PASSED", "FAILED", "SKIPPED"}.intersection(line)
        }
        return result

    return run


def test_off_it_imports_nothing(run_tests):
    result = run_tests("import sys\ndef test_it():\n    assert not {'unrace', 'numpy'} & set(sys.modules)")
    result.assert_outcomes(passed=1)


def test_each_test_that_launches_a_hazard_fails_under_xdist(run_tests, pytester):
    result = run_tests(
        KERNEL_TESTS, "-p", "xdist.plugin", "-n", "2", "--unrace-arch=sm_90", "--unrace-output=report.json"
    )
    result.assert_outcomes(passed=2, failed=3)
    assert result.by_test["test_fenced"] == result.by_test["test_no_kernel"] == "PASSED"
    result.stdout.fnmatch_lines(["*missing-proxy-fence*", "*= unrace =*", "*never launched:", "  double (*"])
    report = json.loads((pytester.path / "report.json").read_text())
    assert sorted(each["verdict"] for each in report["results"]) == ["clean", "hazard"]


def test_tests_pass_or_fail_on_their_own_assertions(run_tests, pytester):
    pytester.makeconftest("import torch\nassert torch.cuda.get_device_capability() == (9, 0)")
    result = run_tests(NUMERIC_TESTS, "--unrace", "--unrace-arch=sm_90")
    assert result.by_test == {
        "test_right_formula": "PASSED",
        "test_wrong_formula": "FAILED",
        "test_hazard_with_right_numbers": "FAILED",
        "test_launch_from_output": "PASSED",
        "test_too_large": "SKIPPED",
        "test_too_large_but_unread": "PASSED",
        "test_stop_is_swallowed": "SKIPPED",
        "test_shared_fixture[1]": "SKIPPED",
        "test_shared_fixture[2]": "SKIPPED",
    }


def test_several_targets_make_one_report(run_tests, pytester):
    source = PRELUDE + "def test_it():\n    double[1,](a, out, 64)\n"
    source += "    import triton\n    assert triton.runtime.driver.active.get_current_target().arch != 80"
    result = run_tests(
        source, "--unrace-arch=sm_80,sm_103", "--unrace-output=report.json", "--junitxml=j.xml"
    )
    cases = ElementTree.parse(pytester.path / "j.xml").iter("testcase")
    assert {case.get("name"): len(case) for case in cases} == {"test_it[sm_80]": 1, "test_it[sm_103]": 0}
    report = json.loads((pytester.path / "report.json").read_text())
    assert result.ret == 1
    assert [(each["arch"], each["verdict"]) for each in report["results"]] == [
        ("sm_80", "clean"),
        ("sm_103", "clean"),
    ]


def test_a_launch_on_import_fails_the_session_and_a_baseline_records_findings(run_tests):
    source = PRELUDE + "square[1,](a, out, False)\ndef test_it():\n    pass"
    result = run_tests(source, "--unrace-arch=sm_90")
    assert result.ret == pytest.ExitCode.TESTS_FAILED and result.by_test == {"test_it": "PASSED"}
    assert run_tests(KERNEL_TESTS, "--unrace-arch=sm_90", "--unrace-write-baseline=known.json").ret == 0
    assert len(json.loads(Path("known.json").read_text())["findings"]) == 1


def test_a_terminated_session_writes_a_partial_report(run_tests, pytester):
    source = PRELUDE + "def test_it():\n    square[1,](a, out, True)\n"
    source += "def test_late():\n    import signal\n    signal.raise_signal(signal.SIGTERM)"
    assert run_tests(source, "--unrace-arch=sm_90", "--unrace-output=report.json").ret == 2
    report = json.loads((pytester.path / "report.json").read_text())
    assert (report["partial"], report["verdict"], report["results"][0]["verdict"]) == (
        True,
        "incomplete",
        "clean",
    )


def test_the_plugin_has_every_option_of_run(cli):
    names = set(re.findall(r"^  (?:-\w, )?--([\w-]+)", cli("run", "--help").stdout, re.MULTILINE))
    assert names - _unrace_pytest._OPTIONS.keys() == {"format", "halt", "help"}


def test_a_session_that_launches_nothing_does_not_pass(run_tests):
    result = run_tests("def test_it():\n    pass", "--unrace-arch=sm_90")
    assert result.ret == pytest.ExitCode.NO_TESTS_COLLECTED
    result.stdout.fnmatch_lines(["*no test launched a kernel*"])


def test_an_unknown_target_is_a_usage_error(run_tests):
    result = run_tests("", "--unrace-arch=sm_1")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*unknown architecture 'sm_1'*"])
