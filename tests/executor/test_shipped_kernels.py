"""Each operation of `unrace.kernels`, executed on the CPU and held to its reference."""

import os
from functools import partial

import pytest
import torch

from benchmarks.execution.launching import prepared
from benchmarks.kernels.problems import (
    FP8,
    blockscale,
    k_grouped,
    matmul,
    prenorm,
    recurrence,
    relative_error,
)
from unrace.executor import DeviceMemory, execute
from unrace.kernels.hook import diverting

# The shapes of tests/kernels/test_checked.py, so that the kernels are compiled once.
TUNED = {
    "matmul": partial(matmul, 300, 264, 392),
    "matmul_transposed": partial(matmul, 300, 264, 200, torch.bfloat16, "nt"),
    "blockscale": partial(blockscale, 300, 272, 384),
    "k_grouped_bf16": partial(k_grouped, 120, 200, [384, 0, 128], c="d"),
    "k_grouped_fp8": partial(k_grouped, 120, 200, [384, 0, 128], FP8, "d"),
    "prenorm": partial(prenorm, 13, 7, 64 * 19),
    "recurrence": partial(recurrence, 1, [330, 0], 1),
}
PORTABLE = {
    "matmul": partial(matmul, 128, 128, 320),
    "blockscale": partial(blockscale, 128, 128, 640),
    "k_grouped_bf16": partial(k_grouped, 128, 128, [320]),
    "k_grouped_fp8": partial(k_grouped, 128, 128, [640], FP8),
    "prenorm": partial(prenorm, 13, 24, 640, 2),
    "recurrence": partial(recurrence, 1, [200, 70], 1),
}


@pytest.fixture(autouse=True)
def _shared_kernel_builds(_own_result_cache, monkeypatch):
    monkeypatch.setenv("UNRACE_CACHE_DIR", os.path.join(os.environ["UNRACE_TEST_CACHE"], "kernels"))


def run_on_cpu(launch, tensors):
    memory = DeviceMemory()
    for name, tensor in tensors.items():
        memory.add(name, torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy())
    execute(launch, memory)


@pytest.mark.parametrize(
    ("arch", "make"),
    [pytest.param("sm_90", make, id=f"sm_90-{name}", marks=pytest.mark.nvcc) for name, make in TUNED.items()]
    + [pytest.param("sm_103", make, id=f"sm_103-{name}") for name, make in PORTABLE.items()]
    + [
        pytest.param("sm_80", PORTABLE[name], id=f"sm_80-{name}")
        for name in ("matmul", "prenorm", "recurrence")
    ],
)
def test_an_operation_gives_what_its_reference_does(arch, make, monkeypatch):
    monkeypatch.setattr(
        "unrace.sources.triton.compile.launches", lambda *call: execute(*prepared(*call)) or []
    )
    problem = make(device="cpu")
    expected = problem.expected()
    with diverting(run_on_cpu, arch, sm_count=2, takes_triton=True):
        results = problem()
    for result, wanted, tolerance in zip(results, expected, problem.tolerances, strict=True):
        assert relative_error(result, wanted) <= tolerance
