"""Programs with a known fault in some Triton release, compiled by the installed one."""

from collections.abc import Iterator
from functools import partial

import triton
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from benchmarks.scorecard import fault_programs as programs
from benchmarks.scorecard.corpus import Recipe, direct
from tests.cases import kernels
from unrace import TensorSpec
from unrace.sources.triton.compile import launches

OMISSIONS = ("nothing", "copy-wait", "load-wait", "mma-wait", "store-wait", "fence")


def halves(*shape: int, dtype: str = "float16") -> TensorSpec:
    return TensorSpec(shape, dtype)


def calls() -> dict[str, tuple]:
    """By name: the kernel, its arguments, its keywords and the architecture. Each runs as one CTA."""
    floats = partial(TensorSpec, 1 << 20, "float32")
    states = [TensorSpec(1 << 24, "bfloat16") for _ in range(4)]
    tiles = TensorDescriptor(halves(64, 64), [64, 64], [64, 1], [64, 64], gl.NVMMASharedLayout(128, 16))
    rows = [TensorDescriptor(halves(512, 64), [512, 64], [64, 1], [64, 64], tiles.layout) for _ in range(2)]
    return {
        "recurrence": (
            kernels.recurrence,
            [*states, floats(), TensorSpec(1 << 24, "bfloat16"), 512],
            {"HEADS": 4, "BV": 32, "num_warps": 4, "num_stages": 2},
            "sm_103",
        ),
        "shared-operand": (kernels.shared_operand, [*states[:2], floats(), 8], {"num_warps": 8}, "sm_90"),
        "matmul": (
            kernels.matmul,
            [halves(128, 512), halves(512, 128), halves(128, 128), 128, 512],
            {"BM": 128, "BN": 128, "BK": 64},
            "sm_100",
        ),
        "ring": (programs.ring, [8], {}, "sm_90"),
        "store-tile": (programs.store_tile, [halves(64, 64), tiles], {}, "sm_90"),
        "reuse-columns": (programs.reuse_columns, [floats()], {"num_warps": 8}, "sm_100"),
        "sum-and-product": (
            programs.sum_and_product,
            [halves(5000, 128), halves(5000, 128), floats(), floats(), 5000],
            {},
            "sm_90",
        ),
        **{
            f"omit-{step}": (
                programs.staged_product,
                [rows[0], halves(512, 64), rows[1], 8],
                {"OMIT": step},
                "sm_90",
            )
            for step in OMISSIONS
        },
    }


def recipes() -> Iterator[Recipe]:
    for name, (kernel, args, meta, arch) in calls().items():
        yield direct(f"{name}-{triton.__version__}", partial(launches, kernel, 1, args, meta, arch))
