"""The chunk recurrence, with four warps and a two-stage pipeline. One program keeps 64 columns of a state.

The state is held transposed, so that what the loop computes is always the left operand of a product. That
reaches the tensor core through registers or tensor memory. A right operand would go through shared memory,
where Triton 3.6.0 and 3.7.0 leave out the proxy fence on Blackwell.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl

from unrace.kernels.portable import launch
from unrace.kernels.portable.ordering import after_copy_fence, lacks_copy_fence
from unrace.kernels.recurrence import Recurrence
from unrace.kernels.target import Target

COLUMNS = tl.constexpr(64)


def run(p: Recurrence, target: Target, k: torch.Tensor, *tensors: torch.Tensor | None) -> None:
    block_k = max(64, triton.next_power_of_2(p.key_dim))
    grid = (p.sequences * p.heads * triton.cdiv(p.value_dim, COLUMNS.value),)
    launch(
        portable_delta_rule,
        grid,
        *(k, *tensors, p.length, p.batch * p.chunks, p.heads, p.heads // p.key_heads),
        K=p.key_dim,
        V=p.value_dim,
        BLOCK_K=block_k,
        CHUNK=p.chunk_size,
        V_FIRST=p.state_v_first,
        FENCES=lacks_copy_fence(target),
        num_warps=4,
        num_stages=2 if block_k <= 128 else 1,
    )


@triton.jit
def _bound(bounds, index, tokens):
    return tl.minimum(tl.maximum(tl.load(bounds + index).to(tl.int32), 0), tokens)


@triton.jit
def _locate(bounds, sequence, tokens, CHUNK: tl.constexpr):
    """A sequence's first token, first chunk and length. Wrong bounds never lead outside the tensors."""
    first_token, first_chunk = _bound(bounds, 0, tokens), 0
    for index in range(sequence):
        end = _bound(bounds, index + 1, tokens)
        first_chunk += tl.cdiv(tl.maximum(end - first_token, 0), CHUNK)
        first_token = end
    return first_token, first_chunk, _bound(bounds, sequence + 1, tokens) - first_token


@triton.jit(do_not_specialize=["length", "all_chunks", "heads", "heads_per_key"])
def portable_delta_rule(
    k, w, u, g, gk, initial_state, bounds, h, v_new, final_state, length, all_chunks, heads, heads_per_key,
    K: tl.constexpr, V: tl.constexpr, BLOCK_K: tl.constexpr, CHUNK: tl.constexpr, V_FIRST: tl.constexpr,
    FENCES: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0) // tl.cdiv(V, COLUMNS)
    sequence, head = index // heads, index % heads
    if bounds is None:
        first_token, first_chunk = sequence * length, sequence * tl.cdiv(length, CHUNK)
    else:
        first_token, first_chunk, length = _locate(bounds, sequence, length, CHUNK)
    features = tl.arange(0, BLOCK_K)
    columns = tl.program_id(0) % tl.cdiv(V, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    cells = columns[:, None] * K + features[None, :] if V_FIRST else columns[:, None] + features[None, :] * V
    in_state = (columns[:, None] < V) & (features[None, :] < K)
    state = tl.zeros((COLUMNS, BLOCK_K), tl.float32)
    if initial_state is not None:
        state = tl.load(initial_state + index.to(tl.int64) * (K * V) + cells, in_state, 0.0)

    for chunk in range(tl.minimum(tl.cdiv(length, CHUNK), all_chunks - first_chunk)):
        tokens = chunk * CHUNK + tl.arange(0, CHUNK)
        live = tokens < length
        slots = (first_token + tokens).to(tl.int64) * heads + head
        last_slot = (first_token + tl.minimum((chunk + 1) * CHUNK, length) - 1).to(tl.int64) * heads + head
        rounded = state.to(k.dtype.element_ty)
        tl.store(
            h + (tl.cast(first_chunk + chunk, tl.int64) * heads + head) * (K * V) + cells, rounded, in_state
        )

        weights = tl.load(
            w + slots[None, :] * K + features[:, None], live[None, :] & (features[:, None] < K), 0.0
        )
        values, in_values = slots[None, :] * V + columns[:, None], live[None, :] & (columns[:, None] < V)
        if FENCES:
            rounded = after_copy_fence(rounded, chunk)
        update = tl.load(u + values, in_values, 0.0).to(tl.float32) - tl.dot(rounded, weights)
        if v_new is not None:
            tl.store(v_new + values, update.to(k.dtype.element_ty), in_values)
        if g is not None:
            last_gate = tl.load(g + last_slot).to(tl.float32)
            update *= tl.where(live, tl.exp2(last_gate - tl.load(g + slots, live, 0.0).to(tl.float32)), 0.0)[
                None, :
            ]
            state *= tl.exp2(last_gate)
        if gk is not None:
            state *= tl.exp2(tl.load(gk + last_slot * K + features, features < K, 0.0).to(tl.float32))[
                None, :
            ]
        key_slots = (first_token + tokens).to(tl.int64) * (heads // heads_per_key) + head // heads_per_key
        keys = tl.load(
            k + key_slots[:, None] * K + features[None, :], live[:, None] & (features[None, :] < K), 0.0
        )
        state = tl.dot(update.to(k.dtype.element_ty), keys, state)

    if final_state is not None:
        tl.store(final_state + index.to(tl.int64) * (K * V) + cells, state, in_state)
