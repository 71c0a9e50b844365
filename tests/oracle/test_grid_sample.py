"""A seeded sample of the run that `python -m benchmarks.oracle.grids` makes in full."""

from tests.oracle.grid_comparison import verdicts
from tests.oracle.grid_generator import generate


def test_unrace_agrees_with_a_list_of_every_access():
    assert {verdicts(generate(seed)) for seed in range(24)} == {("clean", "clean"), ("hazard", "hazard")}
