from pathlib import Path

import pytest

from tests.checker.cuda_files import check_cuda, kernels_in

SOURCE = Path(__file__).with_name("unwritten.cu")


def check(name):
    return check_cuda(SOURCE, name, threads=128 if "warpgroup" in name else 64, args={3: 48})


@pytest.mark.nvcc
@pytest.mark.parametrize("name", kernels_in(SOURCE))
def test_each_kernel_gets_the_verdict_in_its_name(name):
    result = check(name)
    assert result.verdict == name.partition("_")[0], (result.findings, result.gaps)
    assert (
        {finding.code for finding in result.findings} == {"uninitialized-read"}
        if result.errors
        else not result.findings
    )


@pytest.mark.nvcc
def test_the_finding_names_the_read_and_then_the_use():
    (finding,) = check("hazard_passed_on").findings
    assert [access.opcode for access in finding.accesses] == ["ld.shared.f32", "st.global.f32"]
    assert finding.accesses[0].warps == (1,)
