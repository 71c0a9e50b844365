from pathlib import Path

import pytest

from tests.checker.cuda_files import check_cuda, kernels_in
from tests.checker.support import errors

SOURCE = Path(__file__).with_name("convergence.cu")
CODES = {"hang", "barrier-misuse", "divergent-warp", "divergent-barrier", "undefined-lane"}
pytestmark = pytest.mark.nvcc


@pytest.mark.parametrize("name", kernels_in(SOURCE))
def test_each_kernel_gets_the_outcome_in_its_name(name):
    result = check_cuda(SOURCE, name, threads=128, ctas=2, args={2: 200})
    outcome = result.verdict if result.verdict != "clean" else "warning" if result.findings else "silent"
    assert outcome == name.partition("_")[0], (result.findings, result.gaps)
    assert {finding.code for finding in result.findings} <= CODES


def test_an_increase_may_not_name_fewer_registers_than_the_bounds_allow():
    assert errors(check_cuda(SOURCE, "grows_to_fewer", threads=384)) == {"register-misuse"}
