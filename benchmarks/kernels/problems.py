"""Seeded random calls of each operation, with their references. The tests use them too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from unrace import kernels
from unrace.kernels import blockscale_gemm, delta_rule, dense_gemm, k_grouped_gemm, prenorm_gemm
from unrace.kernels.arguments import FP8, ceil_div

Outputs = Sequence[torch.Tensor | None]

# The most that |result - reference| / |reference| may be, in the 2-norm.
ROUNDED = {torch.float16: 5e-4, torch.bfloat16: 3e-3}
FP32_SUMS, TF32_PRODUCTS, FP8_PRODUCTS = 5e-5, 5e-4, 1e-3
RECURRENCE = {torch.float16: 1e-3, torch.bfloat16: 8e-3}


@dataclass(frozen=True)
class Problem:
    """`function` returns every output, those that it writes in place too."""

    function: Callable[..., Outputs]
    arguments: tuple[Any, ...]
    expected: Callable[[], Outputs]
    tolerances: tuple[float, ...]

    def __call__(self) -> Outputs:
        return self.function(*self.arguments)


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    return float((result - expected).norm() / expected.norm().clamp(min=1e-30))


class Source:
    def __init__(self, device: str) -> None:
        self.device = device
        self.generator = None if device == "meta" else torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32, scale: float = 1.0) -> torch.Tensor:
        if self.generator is None:
            return torch.empty(shape, dtype=dtype, device=self.device)
        drawn = torch.empty(shape, dtype=torch.float16 if dtype == FP8 else dtype, device=self.device)
        return drawn.normal_(std=scale, generator=self.generator).to(dtype)

    def uniform(self, *shape: int, low: float = 0.5, high: float = 1.5) -> torch.Tensor:
        drawn = torch.empty(shape, device=self.device)
        return drawn if self.generator is None else drawn.uniform_(low, high, generator=self.generator)

    def poison(self, *shape: int) -> torch.Tensor:
        return torch.full(shape, torch.nan, device=self.device)


def matmul(m: int, n: int, k: int, dtype=torch.float16, layout: str = "nn", device: str = "cuda") -> Problem:
    """A `t` in `layout` makes that operand a transposed view."""
    draw = Source(device)
    a = draw.normal(m, k, dtype=dtype) if layout[0] == "n" else draw.normal(k, m, dtype=dtype).T
    b = draw.normal(k, n, dtype=dtype) if layout[1] == "n" else draw.normal(n, k, dtype=dtype).T
    operation = kernels.matmul
    return Problem(
        lambda *given: (operation(*given),), (a, b), lambda: (dense_gemm.reference(a, b),), (ROUNDED[dtype],)
    )


def blockscale(
    m: int, n: int, k: int, dtype=torch.bfloat16, shuffled: bool = True, device: str = "cuda"
) -> Problem:
    draw = Source(device)
    x, w = draw.normal(m, k, dtype=FP8), draw.normal(n, k, dtype=FP8)
    x_scale, w_scale = draw.uniform(m, ceil_div(k, 128)), draw.uniform(ceil_div(n, 128), ceil_div(k, 128))
    operation, arguments = kernels.gemm_a8w8_blockscale, (x, w, x_scale, w_scale, dtype)
    if shuffled:
        operation = kernels.gemm_a8w8_blockscale_bpreshuffle
        arguments = (x, kernels.shuffle_weight(w), x_scale.T.contiguous().view(x_scale.shape), w_scale, dtype)
    return Problem(
        lambda *given: (operation(*given),),
        arguments,
        lambda: (blockscale_gemm.reference(x, w, x_scale, w_scale),),
        (max(ROUNDED[dtype], FP8_PRODUCTS),),
    )


def k_grouped(
    m: int, n: int, ks: Sequence[int], dtype=torch.bfloat16, c: str = "apart", device: str = "cuda"
) -> Problem:
    """`c` is "apart", "none", or "d" to accumulate in place."""
    draw, k = Source(device), sum(ks)
    if dtype == FP8:
        a, b = ((draw.normal(rows * k, dtype=FP8), draw.uniform(k // 128, rows).T) for rows in (m, n))
        operation, reference = kernels.k_grouped_fp8_gemm_nt_contiguous, k_grouped_gemm.reference_fp8
    else:
        a, b = (draw.normal(k, rows, dtype=dtype) for rows in (m, n))
        operation, reference = kernels.k_grouped_bf16_gemm_tn_contiguous, k_grouped_gemm.reference_bf16
    start = draw.normal(len(ks), m, n, scale=0.0 if c == "none" else 32.0)
    d = start.clone() if c == "d" else draw.poison(len(ks), m, n)

    def function(a, b, d, *rest):
        operation(a, b, d, *rest)
        return (d,)

    layout = torch.tensor(ks, dtype=torch.int32, device=device)
    arguments = (a, b, d, list(ks), layout, {"apart": start, "none": None, "d": d}[c])
    return Problem(
        function,
        arguments,
        lambda: (reference(a, b, ks, start),),
        (FP8_PRODUCTS if dtype == FP8 else FP32_SUMS,),
    )


def prenorm(m: int, n: int, k: int, splits: int | None = None, device: str = "cuda") -> Problem:
    draw, leading = Source(device), () if splits is None else (splits,)
    a, b = draw.normal(m, k, dtype=torch.bfloat16), draw.normal(n, k)
    operation = kernels.tf32_hc_prenorm_gemm

    def function(a, b, d, sqr_sum, splits):
        operation(a, b, d, sqr_sum, splits)
        return d, sqr_sum

    arguments = (a, b, draw.poison(*leading, m, n), draw.poison(*leading, m), splits)
    return Problem(
        function, arguments, lambda: prenorm_gemm.reference(a, b, splits), (TF32_PRODUCTS, FP32_SUMS)
    )


def recurrence(
    batch: int,
    length: int | Sequence[int],
    heads: int,
    key_dim: int = 128,
    value_dim: int = 128,
    dtype=torch.bfloat16,
    *,
    key_heads: int | None = None,
    gates: Sequence[str] = ("g",),
    states: bool = True,
    chunk_size: int = 64,
    v_first: bool = False,
    gate_dtype=torch.float32,
    device: str = "cuda",
) -> Problem:
    """A list of lengths is joined into one batch, with `cu_seqlens`."""
    draw, is_joined = Source(device), not isinstance(length, int)
    on_host = torch.tensor([0, *accumulate(length)]) if is_joined else None
    bounds, tokens = (on_host.to(device), sum(length)) if is_joined else (None, length)
    k = draw.normal(batch, tokens, key_heads or heads, key_dim, dtype=dtype, scale=key_dim**-0.5)
    w = draw.normal(batch, tokens, heads, key_dim, dtype=dtype, scale=0.05)
    u = draw.normal(batch, tokens, heads, value_dim, dtype=dtype)
    g = draw.uniform(batch, tokens, heads, low=-1.5, high=-0.5).to(gate_dtype) if "g" in gates else None
    gk = draw.uniform(*w.shape, low=-1.5, high=-0.5).to(gate_dtype) if "gk" in gates else None
    initial = draw.normal(len(length) if is_joined else batch, heads, key_dim, value_dim) if states else None

    def stored(state):
        return state.mT.contiguous() if v_first and state is not None else state

    def expected():
        h, v_new, final = delta_rule.reference(k, w, u, g, gk, initial, chunk_size, bounds)
        return stored(h), v_new, stored(final) if states else None

    arguments = (k, w, u, g, gk, stored(initial), states, chunk_size, True, v_first, bounds, on_host)
    return Problem(kernels.chunk_gated_delta_rule_fwd_h, arguments, expected, (RECURRENCE[dtype],) * 3)
