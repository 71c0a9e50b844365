"""Races come out as wrong numbers under the schedules that their findings name. Nothing else does."""

import json
from dataclasses import replace

import numpy as np
import pytest

import unrace
from tests.twins.table import TWINS
from tests.twins.twin import BUFFER_FLOATS
from unrace.executor import DeviceMemory, allocate, execute, show_race
from unrace.executor.showing import delaying_everything

INPUT = (np.arange(BUFFER_FLOATS) * 7 % 11).astype(np.float32)
BY_NAME = {twin.name: twin for twin in TWINS}


def twin_memory():
    memory = DeviceMemory()
    memory.add("in", allocate(INPUT.nbytes, INPUT.tobytes()))
    memory.add("out", allocate(INPUT.nbytes))
    return memory


@pytest.mark.nvcc
@pytest.mark.parametrize("twin", [twin for twin in TWINS if twin.answer], ids=lambda twin: twin.name)
def test_a_fixed_twin_gives_its_answer_under_every_schedule(twin):
    launch, expected = twin.launch(fixed=True), np.ravel(twin.answer(INPUT))
    for schedule in (None, *(schedule for _, schedule in delaying_everything(launch))):
        execute(launch, memory := twin_memory(), schedule=schedule)
        assert (memory.arrays["out"].view(np.float32)[: expected.size] == expected).all()


@pytest.mark.nvcc
@pytest.mark.parametrize(
    "name",
    [
        "read_after_write",
        "one_cta_of_many",
        "copy_wait_count",
        "bulk_store_unfenced",
        "store_source_reused",
        "tile_load_not_awaited",
        "wgmma_wait_count",
        "stage_released_early",
        "multicast_over_peer_read",
        "tiles_overlap",
        "accumulator_read_early",
        "tensor_store_not_awaited",
        "pair_accumulator_read_early",
    ],
)
def test_a_broken_twin_gives_other_numbers(name):
    launch = BY_NAME[name].launch(fixed=False)
    finding = next(each for each in unrace.check(launch).findings if each.code == BY_NAME[name].code)
    assert list(show_race(launch, finding, twin_memory()).differences) == ["out"]


@pytest.mark.parametrize(
    ("file", "args", "words"),
    [
        (
            "recurrence-sm103-bv32-w4-s2-triton3.6.0.ptx",
            {6: 192},
            "the async proxy does not see what st.shared",
        ),
        ("shared-operand-triton3.6.0.ptx", {3: 3}, "takes effect as late as it can in warps"),
    ],
)
def test_a_reported_race_gives_wrong_numbers_and_right_ones_once_fixed(root, file, args, words):
    cases = root / "tests" / "cases"
    smem = next(
        case["smem"] for case in json.loads((cases / "cases.json").read_text()) if case["file"].endswith(file)
    )
    launch = unrace.Launch((cases / "ptx" / file).read_text(), grid=(1, 1, 1), smem=smem, args=args)
    repair = unrace.fix(launch)
    shown = show_race(launch, repair.before[0].errors[0])
    assert shown.differences and words in shown.schedule
    assert show_race(launch, None).differences
    after = show_race(replace(launch, ptx=repair.ptx), None)
    assert after.schedules_tried and not (after.differences or after.stop)
