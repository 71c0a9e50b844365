"""The chunk recurrence of the gated delta rule, with the name and layouts of flash-linear-attention."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch.nn.functional import pad

from unrace.kernels import portable
from unrace.kernels.arguments import HALVES, MAX_EXTENT, ceil_div, require_one_device, require_tensor
from unrace.kernels.hook import current_diversion
from unrace.kernels.hopper import delta_rule as tuned
from unrace.kernels.hopper.parameters import TMA_ALIGNMENT
from unrace.kernels.hopper.results import allocator
from unrace.kernels.operators import operation
from unrace.kernels.recurrence import Recurrence
from unrace.kernels.target import Target, target_of
from unrace.model.errors import InputError

CHUNK_SIZES = (16, 32, 64)
MAX_KEY_DIM = 256
_FLOATS = (torch.float32, *HALVES)
_INTEGERS = (torch.int32, torch.int64)

Results = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]


def chunk_gated_delta_rule_fwd_h(
    k: torch.Tensor,
    w: torch.Tensor,
    u: torch.Tensor,
    g: torch.Tensor | None = None,
    gk: torch.Tensor | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    chunk_size: int = 64,
    save_new_value: bool = True,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    cu_seqlens_cpu: torch.Tensor | None = None,
    chunk_indices: torch.Tensor | None = None,
    chunk_offsets: torch.Tensor | None = None,
) -> Results:
    """The state before each chunk, the corrected values, and the final state. `reference` spells it out.

    k is [B, T, H, K], w [B, T, HV, K] and u [B, T, HV, V]. The gates g [B, T, HV] and gk [B, T, HV, K] are
    base-2 logarithms, summed within each chunk. With `cu_seqlens`, the number of chunks comes from the length
    of `chunk_indices`, or else from `cu_seqlens_cpu`, or else from waiting for the GPU. `chunk_offsets` is
    never read.
    """
    h, v_new, final_state = _recurrence(
        (k, w, u, g, gk, initial_state, cu_seqlens, cu_seqlens_cpu, chunk_indices),
        (chunk_size, bool(state_v_first), bool(save_new_value), bool(output_final_state)),
    )
    return h, v_new if save_new_value else None, final_state if output_final_state else None


def reference(
    k: torch.Tensor,
    w: torch.Tensor,
    u: torch.Tensor,
    g: torch.Tensor | None = None,
    gk: torch.Tensor | None = None,
    initial_state: torch.Tensor | None = None,
    chunk_size: int = 64,
    cu_seqlens: torch.Tensor | None = None,
) -> Results:
    """h, v_new and the final state in FP64, with states indexed [K, V]."""
    spans = [(0, k.shape[1])] if cu_seqlens is None else list(itertools.pairwise(cu_seqlens.tolist()))
    states = u.new_zeros(_state_shape(k, u, cu_seqlens, False)) if initial_state is None else initial_state
    h, v_new, finals = [], torch.zeros_like(u, dtype=torch.float64), []
    for state, (start, end) in zip(states.double().split(len(k)), spans, strict=True):
        for first in range(start, end, chunk_size):
            chunk = slice(first, min(first + chunk_size, end))
            h.append(state)
            update = u[:, chunk] - torch.einsum("bthk,bhkv->bthv", w[:, chunk].double(), state)
            v_new[:, chunk] = update
            if g is not None:
                gate = g[:, chunk, :, None].double()
                update, state = update * (gate[:, -1:] - gate).exp2(), state * gate[:, -1, ..., None].exp2()
            if gk is not None:
                state = state * gk[:, chunk.stop - 1, ..., None].double().exp2()
            keys = k[:, chunk].double().repeat_interleave(u.shape[2] // k.shape[2], 2)
            state = state + torch.einsum("bthk,bthv->bhkv", keys, update)
        finals.append(state)
    return torch.stack(h, 1), v_new, torch.cat(finals)


def _require_arguments(*arguments: Any) -> None:
    k, w, u, g, gk, initial_state, bounds, bounds_on_host, chunk_indices, chunk_size, v_first, _, _ = (
        arguments
    )
    _require_tokens(k, w, u, g, gk, chunk_size)
    if bounds is not None:
        _require_bounds(k, bounds, bounds_on_host, chunk_indices)
    if initial_state is not None:
        require_tensor(
            "initial_state", initial_state, _FLOATS, _state_shape(k, u, bounds, v_first), contiguous=True
        )
    require_one_device(k=k, w=w, u=u, g=g, gk=gk, initial_state=initial_state, cu_seqlens=bounds)


def _require_tokens(
    k: torch.Tensor,
    w: torch.Tensor,
    u: torch.Tensor,
    g: torch.Tensor | None,
    gk: torch.Tensor | None,
    chunk_size: int,
) -> None:
    require_tensor("k", k, HALVES, ("B", "T", "H", "K"), contiguous=True)
    batch, length, key_heads, key_dim = k.shape
    require_tensor("u", u, k.dtype, (batch, length, "HV", "V"), contiguous=True)
    heads = u.shape[2]
    require_tensor("w", w, k.dtype, (batch, length, heads, key_dim), contiguous=True)
    if g is not None:
        require_tensor("g", g, _FLOATS, (batch, length, heads), contiguous=True)
    if gk is not None:
        require_tensor("gk", gk, _FLOATS, w.shape, contiguous=True)
    if key_heads == 0 or heads % key_heads:
        raise InputError(f"u's {heads} heads must be a multiple of k's {key_heads}")
    if not 1 <= key_dim <= MAX_KEY_DIM:
        raise InputError(f"k's last dimension must be from 1 to {MAX_KEY_DIM}, not {key_dim}")
    if batch * length > MAX_EXTENT:
        raise InputError(f"k has {batch * length} tokens, which exceeds {MAX_EXTENT}")
    if not isinstance(chunk_size, int) or chunk_size not in CHUNK_SIZES:
        raise InputError(f"chunk_size must be one of {CHUNK_SIZES}, not {chunk_size!r}")


def _require_bounds(
    k: torch.Tensor, bounds: torch.Tensor, on_host: torch.Tensor | None, chunk_indices: torch.Tensor | None
) -> None:
    require_tensor("cu_seqlens", bounds, _INTEGERS, ("N + 1",), contiguous=True)
    if k.shape[0] != 1:
        raise InputError(f"with cu_seqlens the sequences are joined in a batch of 1, not {k.shape[0]}")
    if bounds.shape[0] == 0:
        raise InputError("cu_seqlens is empty; it must hold each sequence's start, and then the end")
    if on_host is not None:
        require_tensor("cu_seqlens_cpu", on_host, _INTEGERS, bounds.shape)
    if chunk_indices is not None:
        require_tensor("chunk_indices", chunk_indices, _INTEGERS, ("chunks", 2))


def _state_shape(
    k: torch.Tensor, u: torch.Tensor, bounds: torch.Tensor | None, v_first: bool
) -> tuple[int, ...]:
    sequences = k.shape[0] if bounds is None else bounds.shape[0] - 1
    return (sequences, u.shape[2], *((u.shape[3], k.shape[3]) if v_first else (k.shape[3], u.shape[3])))


def _count_chunks(bounds: torch.Tensor, length: int, chunk_size: int) -> int:
    if bounds.is_cuda and not current_diversion() and torch.cuda.is_current_stream_capturing():
        raise InputError(
            "a CUDA graph cannot wait to read cu_seqlens: pass chunk_indices or cu_seqlens_cpu too"
        )
    if bounds.is_meta:
        raise InputError("cu_seqlens has no contents on the meta device: use CPU tensors")
    return _chunks_between(tuple(bounds.tolist()), length, chunk_size)


@lru_cache(maxsize=16)  # Every layer of a model passes the same bounds.
def _chunks_between(starts: tuple[int, ...], length: int, chunk_size: int) -> int:
    if any(start > end for start, end in itertools.pairwise([0, *starts, length])):
        raise InputError(f"cu_seqlens must never decrease, and must lie between 0 and k's {length} tokens")
    return sum(ceil_div(end - start, chunk_size) for start, end in itertools.pairwise(starts))


def _empty_results(
    k: torch.Tensor,
    w: torch.Tensor,
    u: torch.Tensor,
    g: torch.Tensor | None,
    gk: torch.Tensor | None,
    initial_state: torch.Tensor | None,
    bounds: torch.Tensor | None,
    bounds_on_host: torch.Tensor | None,
    chunk_indices: torch.Tensor | None,
    chunk_size: int,
    v_first: bool,
    saves_values: bool,
    saves_state: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    if bounds is None:
        chunks = ceil_div(k.shape[1], chunk_size)
    else:
        chunks = (
            torch.library.get_ctx().new_dynamic_size() if chunk_indices is None else chunk_indices.shape[0]
        )
    states = _state_shape(k, u, bounds, v_first)
    h, v_new = k.new_empty((k.shape[0], chunks, *states[1:])), u.new_empty(u.shape if saves_values else 0)
    return h, v_new, k.new_empty(states, dtype=torch.float32) if saves_state else k.new_empty(0)


@operation("chunk_gated_delta_rule_fwd_h", require=_require_arguments, fake=_empty_results)
def _recurrence(*arguments: Any) -> Callable[..., Results]:
    k, w, u, _, _, initial_state, bounds, bounds_on_host, chunk_indices, chunk_size, *flags = arguments
    target, options = target_of(k.device), (chunk_size, *flags)
    if initial_state is not None and initial_state.dtype != torch.float32:
        return lambda *given: _recurrence((*given[:5], given[5].detach().float(), *given[6:]), options)
    if target.is_tuned and (k.shape[3] % 8 or u.shape[3] % 8):
        return partial(_run_padded, options)
    if target.is_tuned and any(map(_is_misaligned, (k, w, u, initial_state))):
        return lambda *given: _recurrence([t.clone() if _is_misaligned(t) else t for t in given], options)
    problem = _problem(*arguments)
    plan = partial(_plan, problem, target, k.device)
    if bounds is None or chunk_indices is not None:
        return plan(problem.chunks if bounds is None else len(chunk_indices))
    planned, counted = lru_cache(maxsize=16)(plan), 6 if bounds_on_host is None else 7
    return lambda *given: planned(_count_chunks(given[counted], problem.length, chunk_size))(*given)


def _problem(*arguments: Any) -> Recurrence:
    k, _, u, g, gk, initial_state, bounds, _, _, chunk_size, v_first, saves_values, saves_state = arguments
    batch, length, key_heads, key_dim = k.shape
    return Recurrence(
        dtype=k.dtype,
        batch=batch,
        length=length,
        sequences=batch if bounds is None else len(bounds) - 1,
        chunks=ceil_div(length, chunk_size),
        chunk_size=chunk_size,
        heads=u.shape[2],
        key_heads=key_heads,
        key_dim=key_dim,
        value_dim=u.shape[3],
        g_dtype=None if g is None else g.dtype,
        gk_dtype=None if gk is None else gk.dtype,
        bounds_dtype=None if bounds is None else bounds.dtype,
        has_initial_state=initial_state is not None,
        state_v_first=v_first,
        saves_values=saves_values,
        saves_state=saves_state,
    )


def _is_misaligned(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.data_ptr() % TMA_ALIGNMENT != 0


def _plan(problem: Recurrence, target: Target, device: torch.device, chunks: int) -> Callable[..., Results]:
    p = replace(problem, chunks=chunks)
    new_h = allocator((p.batch, chunks, *p.state_shape[1:]), p.dtype, device)
    new_values = allocator((p.batch, p.length, p.heads, p.value_dim), p.dtype, device)
    new_state = allocator(p.state_shape, torch.float32, device)
    if p.sequences * p.heads * p.value_dim == 0:
        start = None
    elif target.is_tuned and chunks * p.length > 0:
        start = tuned.plan(p, device, target.sm_count)
    else:
        start = partial(portable.load("delta_rule").run, p, target)

    def run(*given: Any) -> Results:
        h = new_h()
        v_new = new_values() if p.saves_values else None
        final_state = new_state() if p.saves_state else None
        if start:
            start(*given[:7], h, v_new, final_state)
        return h, v_new, final_state

    return run


def _run_padded(options: tuple[Any, ...], *given: Any) -> Results:
    """TMA needs rows of a multiple of 16 bytes. Features that are zero change nothing."""
    k, w, u, g, gk, initial_state, *bounds = given
    keys, values, v_first = -k.shape[3] % 8, -u.shape[3] % 8, options[1]
    of_state = (0, keys, 0, values) if v_first else (0, values, 0, keys)

    def grown(tensor: torch.Tensor | None, sizes: tuple[int, ...]) -> torch.Tensor | None:
        return tensor if tensor is None or not any(sizes) else pad(tensor.detach(), sizes)

    def shrunk(tensor: torch.Tensor | None, sizes: tuple[int, ...]) -> Any:
        return grown(tensor, tuple(-size for size in sizes))

    k, w, gk = (grown(each, (0, keys)) for each in (k, w, gk))
    h, v_new, final_state = _recurrence(
        (k, w, grown(u, (0, values)), g, gk, grown(initial_state, of_state), *bounds), options
    )
    return shrunk(h, of_state), shrunk(v_new, (0, values)), shrunk(final_state, of_state)
