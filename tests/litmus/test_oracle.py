"""The oracle itself, against the manual."""

import pytest

from tests.litmus.cases import CASES
from tests.oracle.comparison import fault_of


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_oracle_finds_what_the_manual_says(case):
    assert fault_of(case.kernel) == case.fault
