"""The engine against what a GPU answered. `benchmarks/hardware/record.py` asks again."""

import pytest

from benchmarks.hardware import compare, footprints, integers


@pytest.mark.parametrize("instruction", integers.INSTRUCTIONS)
def test_integer_results_are_the_gpus(instruction):
    assert compare.integer_verdicts(instruction) == ("clean", "hazard")


@pytest.mark.nvcc
@pytest.mark.parametrize("layout", footprints.LAYOUTS, ids=str)
def test_wgmma_reads_the_chunks_that_the_gpu_read(layout):
    assert compare.footprint_agrees(layout, sampled=1)
