"""A seeded sample of the run that `python -m benchmarks.oracle` makes in full."""

import pytest

import unrace
from tests.oracle.comparison import compare, describe, launch_of, shrunk
from tests.oracle.generator import generate
from tests.oracle.search import first_fault

BATCH = 40


@pytest.mark.parametrize("first", range(0, 200, BATCH))
def test_unrace_agrees_with_the_oracle(first):
    truths = set()
    for seed in range(first, first + BATCH):
        kernel = generate(seed)
        comparison = compare(kernel)
        assert comparison.outcome in ("agreed", "tolerated"), (
            f"{seed}, {comparison}: {describe(shrunk(kernel))}"
        )
        truths.add(comparison.truth)
    assert truths == {"correct", "faulty"}


def test_the_oracle_finds_no_fault_in_a_repaired_kernel():
    """Kernels with flags are left out: each try at their repair runs every order."""
    kernels = [
        each for each in map(generate, range(300)) if "%seen," not in "".join(s.text for s in each.body)
    ]
    fixes = [(kernel, unrace.fix(launch_of(kernel))) for kernel in kernels]
    repaired = [(kernel, fix.ptx) for kernel, fix in fixes if fix.ptx and fix.changes]

    assert len(repaired) >= 10
    for kernel, ptx in repaired:
        assert not first_fault(
            ptx, ctas=kernel.ctas, threads=kernel.threads, cluster=kernel.cluster, lenient=True
        ), ptx


@pytest.mark.parametrize("seed", [10192, 12685])
def test_a_race_past_a_fault_that_the_flags_rule_out_is_found(seed):
    assert unrace.check(launch_of(generate(seed))).verdict == "hazard"
