import json
from dataclasses import replace
from pathlib import Path

import pytest

from unrace.checker.launch_check import check_launch
from unrace.model.launch import Launch

FOLDER = Path(__file__).parent.parent / "cases"
CASES = {Path(case["file"]).stem: case for case in json.loads((FOLDER / "cases.json").read_text())}


def launch_of(case):
    grid = (*map(int, case["grid"].split(",")), 1, 1)[:3]
    return Launch((FOLDER / case["file"]).read_text(), grid=grid, smem=case["smem"], args=case["args"])


def summary(result):
    return result.verdict, {
        (f.code, frozenset(access.line for access in f.accesses)) for f in result.findings
    }


@pytest.mark.parametrize("name", CASES)
def test_each_case_gets_its_verdict_and_lines(name):
    case = CASES[name]
    result = check_launch(launch_of(case))
    assert result.verdict == case["expect"]
    assert not result.gaps
    assert result.coverage.ctas_covered == result.coverage.ctas_total
    named = {frozenset(access.line for access in finding.accesses) for finding in result.errors}
    assert bool(named & {frozenset(pair) for pair in case.get("lines", ())}) == (case["expect"] == "hazard")


@pytest.mark.parametrize(
    "name",
    [
        "matmul-sm90-barrier-removed",
        "matmul-sm100-triton3.9.0",
        "recurrence-sm103-bv32-w4-s2-triton3.6.0",
        "shared-operand-triton3.9.0",
    ],
)
def test_shortcuts_change_nothing(name):
    launch = replace(launch_of(CASES[name]), grid=(2, 1, 1))
    fast, slow = (check_launch(launch, global_memory="off", shortcuts=on) for on in (True, False))
    assert summary(fast) == summary(slow)
    assert (fast.coverage.classes, slow.coverage.classes) == (1, 2)


def test_the_recurrence_is_checked_at_its_real_length():
    launch = launch_of(CASES["recurrence-sm103-bv32-w4-s2-triton3.7.1"])
    assert check_launch(replace(launch, args={6: 67856})).verdict == "clean"
