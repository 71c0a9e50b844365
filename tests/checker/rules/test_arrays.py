"""Bounds in shared and local memory, and pointers to them that pass through memory."""

from pathlib import Path

import pytest

from tests.checker.cuda_files import check_cuda, kernels_in

SOURCE = Path(__file__).with_name("arrays.cu")
pytestmark = pytest.mark.nvcc


def check(name):
    return check_cuda(SOURCE, name, threads=64, ctas=3, args={3: 64})


@pytest.mark.parametrize("name", kernels_in(SOURCE))
def test_each_kernel_gets_the_verdict_in_its_name(name):
    result = check(name)
    assert result.verdict == name.partition("_")[0], (result.findings, result.gaps)
    assert result.errors or not result.findings


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hazard_one_past_the_end", "index 64 of `first`, which has 64 elements of 4 bytes"),
        ("hazard_one_before_the_start", "index -1 of `second`"),
        ("hazard_copy_past_the_end", "byte 256 of `first`, which has 256"),
        ("hazard_past_the_stack_frame", "index 8 of the stack frame"),
        ("hazard_misaligned_on_the_stack", "a local address that is a multiple of 8"),
    ],
)
def test_the_finding_names_the_array_and_the_first_bad_index(name, message):
    assert [message in finding.message for finding in check(name).findings] == [True]
