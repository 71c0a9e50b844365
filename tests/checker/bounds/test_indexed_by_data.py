from pathlib import Path

import pytest

from tests.checker.cuda_files import check_cuda, kernels_in

SOURCE = Path(__file__).with_name("indexed_by_data.cu")


@pytest.mark.nvcc
@pytest.mark.parametrize("name", kernels_in(SOURCE))
def test_each_kernel_gets_the_verdict_in_its_name(name):
    result = check_cuda(SOURCE, name, threads=256)
    assert result.verdict == name.partition("_")[0], (result.findings, result.gaps)
    assert result.verdict == "hazard" or not result.findings


@pytest.mark.nvcc
def test_a_gap_names_the_index_that_some_data_reaches():
    (gap,) = check_cuda(SOURCE, "incomplete_histogram_too_short", threads=256).gaps
    assert "index 255 of `bins`, which has 128 elements" in gap.reason
