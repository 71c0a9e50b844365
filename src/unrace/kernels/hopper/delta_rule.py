"""Plans and launches delta_rule.cu."""

from typing import NamedTuple

import torch

from unrace.card.driver import Shape
from unrace.kernels.arguments import ceil_div
from unrace.kernels.hopper.build import Variant
from unrace.kernels.hopper.launching import BARRIER_BYTES, MAX_SHARED_BYTES, launch
from unrace.kernels.hopper.parameters import Tiles, is_aligned
from unrace.kernels.recurrence import Recurrence

CHUNK = 64
KEY_DIM = 128  # TMA pads shorter keys with zeros.
COLUMNS = 64  # of the state, for each warpgroup
LONG_SEQUENCE = 8192  # tokens
_PROGRESS_STRIDE = 64
_SLAB_BYTES = CHUNK * 128
_DECAY_BYTES = 4 * (CHUNK + 4)


def can_run(problem: Recurrence) -> bool:
    is_plain = problem.chunk_size == CHUNK and problem.gk is None and not problem.state_v_first
    fits = problem.key_dim <= KEY_DIM and problem.key_dim % 8 == problem.value_dim % 8 == 0
    return is_plain and fits and problem.h.numel() > 0 and is_aligned(problem.k, problem.w, problem.u)


class Plan(NamedTuple):
    warpgroups: int
    paired: bool = False


PLANS = SINGLE, DOUBLE, PAIRED = Plan(1), Plan(2), Plan(1, paired=True)


def choose_plan(sequences: int, heads: int, value_dim: int, tokens: int, sm_count: int) -> Plan:
    """One warpgroup alone steps fastest, if there are SMs enough. If not, two should share k and w.

    As a pair of CTAs they are the more costly to start, but get more out of DRAM over a long sequence.
    """
    blocks = ceil_div(value_dim, COLUMNS)
    if blocks == 1 or sequences * heads * blocks <= sm_count:
        return SINGLE
    is_long = tokens >= sequences * LONG_SEQUENCE
    return PAIRED if is_long and blocks % 2 == 0 and heads * blocks <= sm_count else DOUBLE


def run(problem: Recurrence, sm_count: int) -> None:
    p, h, bounds = problem, problem.h, problem.cu_seqlens
    warpgroups, paired = choose_plan(p.sequences, p.heads, p.value_dim, len(p.k) * p.length, sm_count)
    stages, shared_bytes = _shared_memory(warpgroups)
    variant = Variant.of(
        "delta_rule", WARPGROUPS=warpgroups, PAIRED=paired, STAGES=stages, IS_FP16=h.dtype == torch.float16
    )
    maps = [_token_tiles(tensor) for tensor in (p.k, p.w, p.u, p.u if p.v_new is None else p.v_new)]
    cells = p.key_dim * p.value_dim
    maps.append(
        Tiles(h, (p.value_dim, p.key_dim, h.numel() // cells), (p.value_dim, cells), (COLUMNS, KEY_DIM, 1))
    )
    progress = h.new_zeros((p.sequences, _PROGRESS_STRIDE), dtype=torch.int32) if paired else None
    pointers = p.g, p.initial_state, p.final_state, p.v_new, progress, bounds
    bound_words = 0 if bounds is None else bounds.element_size() // 4
    sizes = bound_words, p.length, p.heads, p.heads_per_key, p.key_dim, p.value_dim
    grid = (p.sequences * p.heads * ceil_div(p.value_dim, COLUMNS * warpgroups), 1, 1)
    shape = Shape(grid, (128 * warpgroups + 32 * stages, 1, 1), shared_bytes, (2 if paired else 1, 1, 1))
    outputs = [each for each in (h, p.v_new, p.final_state) if each is not None]
    launch(variant, shape, outputs, maps=maps, problem=[*pointers, *sizes])


def _shared_memory(warpgroups: int) -> tuple[int, int]:
    """How many stages fit, and the bytes then needed. Mirrors `Stage` in delta_rule.cu."""
    key_slabs = KEY_DIM // 64
    outboxes = 2 * warpgroups * (key_slabs + 1) * _SLAB_BYTES
    stage = (2 * key_slabs + warpgroups) * _SLAB_BYTES + _DECAY_BYTES + 2 * BARRIER_BYTES
    stages = (MAX_SHARED_BYTES - outboxes) // stage
    return stages, outboxes + stages * stage


def _token_tiles(tensor: torch.Tensor) -> Tiles:
    batch, length, heads, features = tensor.shape
    return Tiles(tensor, (features, heads, batch * length), (features, heads * features), (64, 1, CHUNK))
