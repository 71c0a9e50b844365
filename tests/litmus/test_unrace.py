"""unrace against the manual."""

import pytest

import unrace
from tests.litmus.cases import CASES
from tests.oracle.comparison import launch_of

# What a load that misses an earlier store would go on to do is not followed.
UNDECIDED = {"store-buffering-with-weak-fences"}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_verdict_is_what_the_manual_says(case):
    (result,) = unrace.check(launch_of(case.kernel)).results

    if case.name in UNDECIDED:
        assert result.verdict == "incomplete"
    elif case.fault:
        assert ("hang" if case.fault == "hang" else "race") in {each.kind for each in result.errors}
    else:
        assert (result.findings, result.gaps) == ((), ())
