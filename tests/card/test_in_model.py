from pathlib import Path

import pytest

import unrace

CASES = Path(__file__).parents[1] / "cases" / "ptx"


def test_the_eight_warp_matmul_gives_wrong_numbers_until_it_is_repaired(cli):
    outcome = cli(
        "confirm", CASES / "shared-operand-triton3.6.0.ptx", "--arch=sm_90", "--smem=24576", "--arg=3=8"
    )

    assert outcome.code == 1 and "reproduced in the model of sm_90" in outcome.stdout
    assert "bytes differ" in outcome.stdout and "under the same schedule: no byte differs" in outcome.stdout
    assert "the model's word" in outcome.stdout


def test_the_recurrence_gives_wrong_numbers_until_it_is_repaired():
    outcome = unrace.confirm(
        CASES / "recurrence-sm103-bv32-w4-s2-triton3.6.0.ptx", arch="sm_103", args={6: 192}
    )

    assert outcome.in_model and outcome.confirmations
    assert all(each.wrong_bytes and each.repaired_wrong == 0 for each in outcome.confirmations)


def test_plans_for_a_card_are_not_saved_from_the_model(tmp_path):
    with pytest.raises(unrace.InputError, match="with --arch none is used"):
        unrace.confirm(CASES / "shared-operand-triton3.6.0.ptx", arch="sm_90", save=tmp_path / "plan.json")
