"""Plans and launches delta_rule.cu."""

import torch

from unrace.gpu.driver import Shape
from unrace.kernels.arguments import ceil_div
from unrace.kernels.hopper.build import Variant
from unrace.kernels.hopper.launching import BARRIER_BYTES, MAX_SHARED_BYTES, launch
from unrace.kernels.hopper.parameters import Tiles, is_aligned
from unrace.kernels.recurrence import Recurrence

CHUNK = 64
KEY_DIM = 128  # TMA pads shorter keys with zeros.
COLUMNS = 64  # of the state, for each warpgroup
_SLAB_BYTES = CHUNK * 128
_DECAY_BYTES = 4 * (CHUNK + 4)


def can_run(problem: Recurrence) -> bool:
    is_plain = problem.chunk_size == CHUNK and problem.gk is None and not problem.state_v_first
    fits = problem.key_dim <= KEY_DIM and problem.key_dim % 8 == problem.value_dim % 8 == 0
    return is_plain and fits and problem.h.numel() > 0 and is_aligned(problem.k, problem.w, problem.u)


def choose_warpgroups(states: int, value_dim: int, sm_count: int) -> int:
    """Two warpgroups load k and w once for both. One alone steps faster, if there are SMs enough."""
    return 1 if value_dim <= COLUMNS or states * ceil_div(value_dim, COLUMNS) <= sm_count else 2


def run(problem: Recurrence, sm_count: int) -> None:
    states, key_dim, value_dim = problem.sequences * problem.heads, problem.key_dim, problem.value_dim
    warpgroups = choose_warpgroups(states, value_dim, sm_count)
    stages, shared_bytes = _shared_memory(warpgroups)
    variant = Variant.of(
        "delta_rule", WARPGROUPS=warpgroups, STAGES=stages, IS_FP16=problem.k.dtype == torch.float16
    )
    grid = (states * ceil_div(value_dim, COLUMNS * warpgroups), 1, 1)
    h, bounds = problem.h, problem.cu_seqlens
    values = problem.u if problem.v_new is None else problem.v_new
    maps = [_token_tiles(tensor) for tensor in (problem.k, problem.w, problem.u, values)]
    matrices = h.numel() // (key_dim * value_dim)
    maps.append(
        Tiles(h, (value_dim, key_dim, matrices), (value_dim, key_dim * value_dim), (COLUMNS, KEY_DIM, 1))
    )
    pointers = problem.g, problem.initial_state, problem.final_state, problem.v_new, bounds
    bound_words = 0 if bounds is None else bounds.element_size() // 4
    sizes = bound_words, problem.length, problem.heads, problem.heads_per_key, key_dim, value_dim
    shape = Shape(grid, (128 * warpgroups + 32 * stages, 1, 1), shared_bytes)
    outputs = [each for each in (h, problem.v_new, problem.final_state) if each is not None]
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
