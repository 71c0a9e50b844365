"""Plans calls of delta_rule.cu."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from unrace.kernels.arguments import ceil_div
from unrace.kernels.hopper.build import Variant
from unrace.kernels.hopper.launching import starter
from unrace.kernels.hopper.parameters import (
    BARRIER_BYTES,
    MAX_SHARED_BYTES,
    Field,
    Int64,
    KernelCall,
    Pointer,
    Tiles,
)
from unrace.kernels.recurrence import Recurrence

COLUMNS = 64  # of the state, for each warpgroup
SHORT_SEQUENCE, LONG_SEQUENCE = 400, 8192  # tokens
_PROGRESS_STRIDE = 64
_GATE_TYPES = {None: 0, torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
K, W, U, G, GK, INITIAL_STATE, BOUNDS, H, V_NEW, FINAL_STATE, PROGRESS = range(11)


class Plan(NamedTuple):
    """The CTAs of a pair share k and w. One that `prefetches` brings the next chunk into L2."""

    warpgroups: int
    stages: int
    is_paired: bool = False
    prefetches: bool = False


class Chunk(NamedTuple):
    """What is compiled in: a chunk's tokens, and its keys' features, rounded up to whole slabs of 64."""

    tokens: int
    key_dim: int

    @classmethod
    def of(cls, problem: Recurrence) -> "Chunk":
        return cls(problem.chunk_size, ceil_div(problem.key_dim, 64) * 64)

    def shared_bytes(self, warpgroups: int, stages: int) -> int:
        """Mirrors `Stage` in recurrence/ring.cuh."""
        outboxes = 2 * warpgroups * (self.key_dim + self.tokens) * 128
        operands = 2 * self.tokens * (2 * self.key_dim + COLUMNS * warpgroups)
        return outboxes + stages * (operands + 4 * (self.tokens + self.key_dim) + 3 * BARRIER_BYTES)

    def most_stages(self, warpgroups: int) -> int:
        """Each has a warp, so registers set a limit too."""
        return max(each for each in range(5) if self.shared_bytes(warpgroups, each) <= MAX_SHARED_BYTES)


PAIRED_CHUNKS = (Chunk(64, 128),)
DOUBLED_CHUNKS = Chunk(64, 64), Chunk(64, 128)


def choose_plan(p: Recurrence, sm_count: int) -> Plan:
    """With SMs to spare, a step's latency sets the pace: one warpgroup, and loads as far ahead as can be.

    With none, DRAM does. Two warpgroups then share k and w. As a pair of CTAs they are the more costly to
    start, but get more out of DRAM over a long sequence. Among joined sequences the longest may be left
    running alone, so they are treated as if there were SMs to spare, unless they are short.
    """
    chunk, blocks = Chunk.of(p), ceil_div(p.value_dim, COLUMNS)
    ctas, stages = p.sequences * p.heads * blocks, chunk.most_stages(1)
    is_crowded, is_long = 4 * ctas > 3 * sm_count, p.tokens >= p.sequences * LONG_SEQUENCE
    may_be_uneven = p.bounds_dtype and p.sequences > 1 and p.tokens > SHORT_SEQUENCE * p.sequences
    if chunk in PAIRED_CHUNKS and is_crowded and is_long and blocks % 2 == 0 and p.heads * blocks <= sm_count:
        return Plan(1, stages, is_paired=True)
    if chunk in DOUBLED_CHUNKS and blocks > 1 and ctas > sm_count and not may_be_uneven:
        return Plan(2, min(3, chunk.most_stages(2)))
    if stages == 2:
        has_thin_wave = ctas < 2 * sm_count and 0 < 5 * (ctas % sm_count) <= 3 * sm_count
        return Plan(1, stages, prefetches=bool(p.bounds_dtype) or has_thin_wave)
    return Plan(1, 3 if is_crowded and chunk == (64, 128) else stages)


def plan(p: Recurrence, device: torch.device, sm_count: int) -> Callable[..., None]:
    """A function of the ten tensors that `Recurrence` lists. Both head sizes are multiples of 8."""
    chunk, chosen = Chunk.of(p), choose_plan(p, sm_count)
    variant = Variant.of(
        "delta_rule",
        CHUNK=chunk.tokens,
        KEY_DIM=chunk.key_dim,
        WARPGROUPS=chosen.warpgroups,
        PAIRED=chosen.is_paired,
        MAX_STAGES=chunk.most_stages(chosen.warpgroups),
        IS_FP16=p.dtype == torch.float16,
    )
    call = KernelCall(
        variant,
        (p.sequences * p.heads * ceil_div(p.value_dim, COLUMNS * chosen.warpgroups), 1, 1),
        128 * chosen.warpgroups + 32 * chosen.stages,
        chunk.shared_bytes(chosen.warpgroups, chosen.stages),
        {"maps": _maps(p, chunk), "problem": _problem(p, chosen)},
        (2 if chosen.is_paired else 1, 1, 1),
    )
    start = starter([call], device)
    if not chosen.is_paired:
        return start
    counters = torch.empty(0, dtype=torch.int32, device=device)
    return lambda *tensors: start(*tensors, counters.new_zeros(p.sequences, _PROGRESS_STRIDE))


def _maps(p: Recurrence, chunk: Chunk) -> list[Field]:
    def of_tokens(tensor: int, heads: int, features: int) -> Tiles:
        shape, box = (features, heads, p.tokens), (64, 1, chunk.tokens)
        return Tiles(Pointer(tensor), 2, shape, (features, heads * features), box)

    outer, inner = p.state_shape[2:]
    box = (64, COLUMNS if p.state_v_first else chunk.key_dim, 1)
    return [
        of_tokens(K, p.key_heads, p.key_dim),
        of_tokens(W, p.heads, p.key_dim),
        of_tokens(U, p.heads, p.value_dim),
        of_tokens(V_NEW if p.saves_values else U, p.heads, p.value_dim),
        Tiles(Pointer(H), 2, (inner, outer, p.batch * p.chunks * p.heads), (inner, inner * outer), box),
    ]


def _problem(p: Recurrence, chosen: Plan) -> list[Field]:
    def given(tensor: int, is_given: object) -> Pointer | None:
        return Pointer(tensor) if is_given else None

    return [
        given(INITIAL_STATE, p.has_initial_state),
        given(FINAL_STATE, p.saves_state),
        given(V_NEW, p.saves_values),
        given(PROGRESS, chosen.is_paired),
        given(BOUNDS, p.bounds_dtype),
        *(given(G, p.g_dtype), Int64(_GATE_TYPES[p.g_dtype])),
        *(given(GK, p.gk_dtype), Int64(_GATE_TYPES[p.gk_dtype])),
        p.bounds_dtype.itemsize // 4 if p.bounds_dtype else 0,
        *(p.sequences, p.length, p.heads, p.heads // p.key_heads, p.key_dim, p.value_dim, p.state_v_first),
        *(chosen.stages, chosen.prefetches),
    ]
