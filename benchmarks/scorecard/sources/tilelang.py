"""TileLang kernels from flash-qla and fla-core, through the TileLang adapter."""

from collections.abc import Iterator
from functools import partial

from benchmarks.scorecard.corpus import Recipe
from benchmarks.scorecard.recording import backward, recorded, tensor
from benchmarks.scorecard.sources import fla


def gated_delta_rule() -> None:
    from flash_qla import chunk_gated_delta_rule

    q, k, v = (tensor(4, 2048, 32, 128, grad=True) for _ in "qkv")
    g, beta = (tensor(4, 2048, 32, dtype="float32", grad=True) for _ in range(2))
    backward(chunk_gated_delta_rule(q, k, v, g, beta))


def _own_kernels(recipe: Recipe) -> Recipe:
    """These libraries launch Triton kernels too."""
    return Recipe(recipe.name, lambda: [each for each in recipe.build() if "tl_templates" in each[0].ptx])


def recipes() -> Iterator[Recipe]:
    attention = partial(fla.softmax_attention, tilelang=True)
    programs = [
        *(("attention", arch, attention, "tilelang") for arch in ("sm_80", "sm_90", "sm_100")),
        *(("gated-delta-rule", arch, gated_delta_rule, "flash_qla") for arch in ("sm_90", "sm_100")),
    ]
    return (_own_kernels(recorded(*program)) for program in programs)
