"""fla-core's Triton kernels for linear and softmax attention, forward and backward."""

import os
from collections.abc import Iterator
from functools import partial
from importlib import import_module

from benchmarks.scorecard.corpus import Recipe
from benchmarks.scorecard.recording import backward, offsets, recorded, tensor

SHAPE, WIDTH = (1, 4096, 16), 128


def step(module: str, function: str, *gates: str, packed: bool = False, tilelang: bool = False) -> None:
    """Each of `gates` is per `head` or per `key`."""
    os.environ.update(FLA_TILELANG=str(int(tilelang)), FLA_FLASH_QLA="0")
    operation = getattr(import_module(f"fla.ops.{module}"), function)
    inputs = [tensor(*SHAPE, WIDTH, grad=True) for _ in "qkv"]
    inputs += [tensor(*SHAPE, *([WIDTH] if gate == "key" else []), grad=True) for gate in gates]
    backward(operation(*inputs, cu_seqlens=offsets(0, 15, 1300, 4096) if packed else None))


gated_delta_rule = partial(step, "gated_delta_rule", "chunk_gated_delta_rule", "head", "head")
softmax_attention = partial(step, "attn", "parallel_attn")


def recipes() -> Iterator[Recipe]:
    gla = partial(step, "gla", "chunk_gla", "key")
    yield recorded("gated-delta-rule", "sm_80", gated_delta_rule)
    yield recorded("gated-delta-rule-packed", "sm_103", partial(gated_delta_rule, packed=True))
    # On sm_90, fla-core refuses the gated rule's backward under Triton 3.6.
    yield recorded("delta-rule", "sm_90", partial(step, "delta_rule", "chunk_delta_rule", "head"))
    yield from (recorded("gla", arch, gla) for arch in ("sm_90", "sm_100"))
    yield from (recorded("attention", arch, softmax_attention) for arch in ("sm_80", "sm_90", "sm_100"))
