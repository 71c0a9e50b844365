import ast
from pathlib import Path

import pytest

from tests.oracle.comparison import fault_of
from tests.oracle.generator import generate
from unrace.card.replay.assembling import assemble


def test_the_oracle_shares_no_code_with_unrace():
    for path in Path(__file__).parent.glob("*.py"):
        if not path.stem.endswith("comparison") and not path.stem.startswith("test_"):
            imports = (
                each
                for each in ast.parse(path.read_text()).body
                if isinstance(each, ast.Import | ast.ImportFrom)
            )
            assert not any("unrace" in ast.unparse(each) for each in imports), path


def test_a_protocol_with_no_slip_is_correct():
    assert [seed for seed in range(60) if fault_of(generate(seed, slips=0))] == []


@pytest.mark.nvcc
def test_generated_kernels_are_valid_ptx():
    assert all(assemble(generate(seed).ptx, "generated", "sm_90a") for seed in range(20))
