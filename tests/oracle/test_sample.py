"""A seeded sample of the run that `python -m benchmarks.oracle` makes in full."""

from pathlib import Path

import pytest

import unrace
from benchmarks.oracle.put_back import FAULTS
from tests.oracle.comparison import WRONG, compare, describe, launch_of, shrunk
from tests.oracle.generator import generate
from tests.oracle.search import first_fault

BATCH = 40


@pytest.mark.parametrize("first", range(0, 200, BATCH))
def test_unrace_agrees_with_the_oracle(first):
    truths = set()
    for seed in range(first, first + BATCH):
        kernel = generate(seed)
        comparison = compare(kernel)
        is_stale = comparison.truth == "faulty" and "can miss an earlier write" in comparison.said
        assert is_stale or comparison.outcome in ("agreed", "tolerated"), (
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


HARD = {
    "a race past a fault that the flags rule out": 10192,
    "the same, in another protocol": 12685,
    "an atomic out of scope ends a chain of releases": 5127,
    "a poll in vain acquires nothing that counts": 11447,
    "a fence.sc after the flag promises nothing": 7007,
    "a read that only one order of a counter makes": 11222,
    "an mbarrier of one CTA's scope after a bulk store": 15501,
    "a warp arrives twice": 4499,
    "a flag after a bulk store that nothing reads": 6900,
    "a CTA exits once its peer has answered": 9902,
}


@pytest.mark.parametrize("seed", HARD.values(), ids=HARD)
def test_no_verdict_is_wrong_on_rare_kinds_of_kernel(seed):
    assert compare(generate(seed)).outcome not in WRONG


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_that_is_put_back_still_has_its_place(name):
    file, rule, _ = FAULTS[name]
    assert rule in Path(*unrace.__path__, file).read_text()
