from pathlib import Path

import pytest

import unrace
from tests.programs.support import shared_cache  # noqa: F401

PROGRAM = Path(__file__).with_name("stream_twins.py")
CODES = {
    **dict.fromkeys(
        ("launches", "overlapping_halves", "operator", "columns", "host_read", "graph"), "stream-race"
    ),
    **dict.fromkeys(("early_residual", "chain"), "early-dependent-access"),
    "reuse": "reused-in-flight",
}
pytestmark = [
    pytest.mark.usefixtures("shared_cache"),
    pytest.mark.parametrize("arch", ["sm_90", pytest.param(None, marks=pytest.mark.gpu)]),
]


def marked(twin):
    lines = enumerate(PROGRAM.read_text().splitlines(), 1)
    return frozenset(number for number, line in lines if twin in line.partition("# @")[2].split())


def twin_at(line):
    above = PROGRAM.read_text().splitlines()[:line]
    return next(each[4:].partition("(")[0] for each in reversed(above) if each.startswith("def "))


def test_each_race_is_reported_with_its_lines_and_its_calls(arch):
    report = unrace.run(PROGRAM, arch=arch, ptx_only=True, jobs=1)

    found = {
        (
            twin_at(max(each.line for each in finding.accesses)),
            finding.code,
            frozenset(each.line for each in finding.accesses[:2]),
        )
        for finding in report.findings
    }
    # On a card, memory that is handed out again whole looks like the same tensor.
    codes = CODES if arch else CODES | {"reuse": "stream-race"}
    assert found == {(twin, code, marked(twin)) for twin, code in codes.items()}
    assert not report.failures and not any(result.gaps for result in report)
    assert any("make stream 1 wait for the default stream" in finding.help for finding in report.findings)


def test_the_fixed_twins_are_clean_with_no_warning(arch):
    report = unrace.run(PROGRAM, ["fixed"], arch=arch, ptx_only=True, jobs=1)

    assert (report.verdict, report.findings) == ("clean", ())
