from pathlib import Path

import pytest

from tests.checker.cuda_files import check_cuda, kernels_in
from unrace.checker.judging.equality import stores
from unrace.checker.judging.equality.from_runs import Budget

SOURCE = Path(__file__).with_name("racing_stores.cu")


@pytest.mark.nvcc
@pytest.mark.parametrize("name", kernels_in(SOURCE))
def test_each_kernel_gets_the_verdict_in_its_name(name):
    result = check_cuda(SOURCE, name, threads=64, ctas=8 if "ctas" in name else 1)
    assert result.verdict == name.partition("_")[0], (result.findings, result.gaps)
    assert {finding.code for finding in result.errors} <= {
        "write-write-race",
        "global-race",
        "unfinished-write",
    }
    assert result.verdict != "clean" or not result.findings


@pytest.mark.nvcc
def test_a_comparison_that_runs_out_of_steps_is_incomplete(monkeypatch):
    monkeypatch.setattr(stores, "Budget", lambda: Budget(steps=1))
    result = check_cuda(SOURCE, "clean_copies_in_shared_memory", threads=64)
    assert result.verdict == "incomplete"
    assert "could not be compared" in result.gaps[0].reason
