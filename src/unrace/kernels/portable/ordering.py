"""Ways around the ordering that some Triton releases leave out of a pipelined loop."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs

import re

import triton
import triton.language as tl

from unrace.kernels.target import Target

_RELEASE = tuple(map(int, re.findall(r"\d+", triton.__version__)[:3]))


def lacks_copy_fence(target: Target) -> bool:
    """Whether the tensor core would read what cp.async wrote with no proxy fence between."""
    return 90 <= target.capability < 120 and _RELEASE < (3, 7, 1)


def lacks_tensor_memory_barrier(target: Target) -> bool:
    """Whether a product that the loop scales could be overwritten while other warps still read it."""
    return 100 <= target.capability < 120 and _RELEASE < (3, 9)


@triton.jit
def after_copy_fence(operand, step):
    """`operand`, unchanged. The pipeliner refuses side effects, so only data ties the fence in place."""
    zero = tl.inline_asm_elementwise(
        "fence.proxy.async.shared::cta; mov.u32 $0, 0;", "=r,r", [step], tl.int32, is_pure=True, pack=1
    )
    return tl.where(zero == 0, operand, 0.0)
