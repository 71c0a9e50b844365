"""A small ragged problem for every variant that the planners can choose, drawn from the planners' own tables.

What is compiled in is covered in every combination, except that FP16 and BF16 take turns: they differ only in
arithmetic on registers. What is set at launch, such as a cluster's shape, takes turns too.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.kernels.problems import FP8, blockscale, k_grouped, matmul, prenorm, recurrence
from unrace.kernels.delta_rule import CHUNK_SIZES, MAX_KEY_DIM
from unrace.kernels.hopper import delta_rule
from unrace.kernels.hopper import prenorm as prenorm_plans
from unrace.kernels.hopper.gemm import choice, persistent, swapped

HALVES = torch.bfloat16, torch.float16
# The layouts of a and b, by their names in `problems`.
LAYOUTS = {
    False: {
        "nn": ("K_MAJOR", "MN_MAJOR"),
        "nt": ("K_MAJOR", "K_MAJOR"),
        "tn": ("MN_MAJOR", "MN_MAJOR"),
        "tt": ("MN_MAJOR", "K_MAJOR"),
    },
    True: {"plain": ("K_MAJOR", "K_MAJOR"), "shuffled": ("K_MAJOR", "SHUFFLED")},
}


@dataclass(frozen=True)
class Variant:
    """`choices` replaces planners' functions by what they are to return."""

    name: str
    make: Callable
    choices: Mapping[str, object]
    absent_device: str = "meta"

    @property
    def sm_count(self):
        """So few that each CTA takes several tiles, and its ring goes round."""
        cluster = getattr(self.choices.get("gemm.choice.choose"), "cluster", 2)
        return 5 if cluster == 4 else cluster

    def __str__(self):
        return self.name

    def force(self, monkeypatch):
        for function, chosen in self.choices.items():
            monkeypatch.setattr(f"unrace.kernels.hopper.{function}", lambda *_, chosen=chosen: chosen)


def _gemm(name, plan, layout, m, n, k_blocks, segment_blocks, dtype):
    if layout in LAYOUTS[True]:
        make = partial(blockscale, m, n, 128 * k_blocks - 32, dtype, layout == "shuffled")
    else:
        make = partial(matmul, m, n, 64 * k_blocks - 8, dtype, layout)
    choices = {"gemm.choice.choose": plan, "gemm.choice.segment_blocks": segment_blocks}
    return Variant(f"{name}-{layout}", make, choices)


def _tiles(is_fp8) -> Iterator[tuple[str, int, int]]:
    for layout, layouts in LAYOUTS[is_fp8].items():
        for height, widths in choice.shapes(is_fp8, *layouts).items():
            yield from ((layout, height, width) for width in widths)


def _persistent() -> Iterator[Variant]:
    """Two tiles by two or three, and a ragged end to each of the three dimensions."""
    for is_fp8 in (False, True):
        for turn, (layout, height, width) in enumerate(_tiles(is_fp8)):
            cluster = [(1, 1), (2, 1), (1, 2), (2, 1), (1, 1) if is_fp8 else (2, 2)][turn % 5]
            swaps, k_blocks = not is_fp8 and turn % 2 == 1, (5, 5, 1, 5, 2, 3, 5)[turn % 7]
            splits = 2 if not is_fp8 and k_blocks > 4 and turn % 3 == 0 else 1
            is_segmented = not is_fp8 and (splits > 1 or height * width <= persistent.MAX_SEGMENTED_AREA)
            tiling = persistent.Tiling(width, *cluster, swaps, height, splits, streams=turn % 4 < 2)
            sizes = [height * (1 + (turn % 15 == 1)) + 24, width + (16 if turn % 4 else width - 16)]
            if swaps:
                sizes, layout = sizes[::-1], layout[::-1].translate(str.maketrans("nt", "tn"))
            name, dtype = f"persistent-{height}x{width}" + "-swaps" * swaps, HALVES[turn // 2 % 2]
            yield _gemm(name, tiling, layout, *sizes, k_blocks, 4 if is_segmented else 8, dtype)


def _copies() -> Iterator[Variant]:
    """Of both operands and of the result."""
    choices = {"gemm.choice.choose": persistent.Tiling(96, 1)}
    yield Variant("copies-bf16", partial(matmul, 5, 67, 131, HALVES[0], "nt"), choices)
    yield Variant("copies-fp8", partial(blockscale, 5, 67, 131, HALVES[0], False), choices)


def _swapped() -> Iterator[Variant]:
    turns = itertools.count()
    for is_fp8, layouts in LAYOUTS.items():
        for layout, (a_layout, b_layout) in layouts.items():
            for tile in choice.tiles(is_fp8, a_layout):
                turn, counts = next(turns), choice.row_counts(tile, is_fp8, b_layout)
                choices = [each for each in choice.SHARERS if each <= (1 if is_fp8 else tile.stage_blocks)]
                sharers, rows = choices[turn % len(choices)], counts[turn // 2 % len(counts)]
                splits = 2 if turn % 4 in (0, 3) and not is_fp8 else 1
                plan = swapped.Plan(tile, rows, 2, sharers, splits, streams=turn % 5 < 3)
                sizes = (
                    tile.tokens - (8 if a_layout == "MN_MAJOR" else 5),
                    sharers * rows - 16,
                    11,
                    12 if is_fp8 else 8,
                )
                # The layout of FP8 weights is set at launch.
                dtype = HALVES[(tile.tokens // 16 if is_fp8 else turn) % 2]
                yield _gemm("swapped-{}x{}x{}".format(*tile), plan, layout, *sizes, dtype)
    tile = choice.tiles(False, "K_MAJOR")[0]
    for splits in range(3, choice.MAX_CLUSTER + 1):
        yield _gemm(
            f"split-{splits}",
            swapped.Plan(tile, 64, 2, splits=splits),
            "nn",
            3,
            40,
            4 * splits - 1,
            4,
            HALVES[0],
        )


def _k_grouped() -> Iterator[Variant]:
    """An odd number of tiles, and unequal and empty groups."""
    for is_fp8, tilings in choice.GROUPED_TILINGS.items():
        for tiling, c in zip(tilings, itertools.cycle(["apart", "d", "none"])):
            make = partial(k_grouped, 120, 200, [128, 0, 384], FP8 if is_fp8 else torch.bfloat16, c)
            name = "k-grouped-{}-{}x{}".format("fp8" if is_fp8 else "bf16", *tiling)
            yield Variant(name, make, {"gemm.choice.choose_grouped": tiling})


def _prenorm() -> Iterator[Variant]:
    for index, tiling in enumerate(prenorm_plans.TILINGS):
        for cluster, m, n, k_blocks in [(1, tiling.rows + 5, 8, 19), (2 << index % 3, 13, 7, 11)]:
            choices = {"prenorm.choose_plan": (tiling, cluster)}
            yield Variant(f"prenorm-{index}-{cluster}", partial(prenorm, m, n, 64 * k_blocks), choices)


def _recurrence() -> Iterator[Variant]:
    chunks = [
        delta_rule.Chunk(*each) for each in itertools.product(CHUNK_SIZES, range(64, MAX_KEY_DIM + 1, 64))
    ]
    plans = [(chunk, delta_rule.Plan(1, chunk.most_stages(1), prefetches=True)) for chunk in chunks]
    plans += [(chunk, delta_rule.Plan(2, 2)) for chunk in delta_rule.DOUBLED_CHUNKS]
    plans += [
        (chunk, delta_rule.Plan(1, chunk.most_stages(1), is_paired=True))
        for chunk in delta_rule.PAIRED_CHUNKS
    ]
    for turn, (chunk, plan) in enumerate(plans):
        tokens = chunk.tokens * (plan.stages + 1)
        value_dim = 120 if plan.is_paired or plan.warpgroups == 2 else 56
        sizes = (
            1,
            [tokens - 3, 0] if turn % 3 else tokens,
            1,
            chunk.key_dim - 8,
            value_dim,
            HALVES[turn // 2 % 2],
        )
        gates = [("g",), ("gk",), ("g", "gk"), (), ("g",)][turn % 5]
        make = partial(recurrence, *sizes, gates=gates, chunk_size=chunk.tokens, v_first=bool(turn % 2))
        name = "recurrence-{}x{}-{}".format(*chunk, "paired" if plan.is_paired else plan.warpgroups)
        yield Variant(name, make, {"delta_rule.choose_plan": plan}, absent_device="cpu")


ALL = [*_persistent(), *_swapped(), *_copies(), *_k_grouped(), *_prenorm(), *_recurrence()]
