"""One kernel of each kind in Triton's tutorials, with its inputs and its torch reference."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


@triton.jit
def softmax_kernel(x, out, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + columns
    row = tl.load(x + at, columns < n, -float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(out + at, weights / tl.sum(weights), columns < n)


@triton.jit
def layer_norm_kernel(x, weight, bias, out, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * n + columns, columns < n
    row = tl.load(x + at, inside, 0).to(tl.float32)
    centred = tl.where(inside, row - tl.sum(row) / n, 0)
    normal = centred / tl.sqrt(tl.sum(centred * centred) / n + 1e-5)
    tl.store(out + at, normal * tl.load(weight + columns, inside) + tl.load(bias + columns, inside), inside)


@triton.jit
def matmul_kernel(
    a, b, out, m, n, k, a_row, a_column, b_row, b_column, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr
):
    rows, columns = tl.program_id(0) * M + tl.arange(0, M), tl.program_id(1) * N + tl.arange(0, N)
    along = tl.arange(0, K)
    a += rows[:, None] % m * a_row + along[None, :] * a_column
    b += along[:, None] * b_row + columns[None, :] % n * b_column
    total = tl.zeros((M, N), tl.int32 if out.dtype.element_ty == tl.int32 else tl.float32)
    for start in range(0, k, K):
        left, right = tl.load(a, along[None, :] < k - start, 0.0), tl.load(b, along[:, None] < k - start, 0.0)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
        a += K * a_column
        b += K * b_row
    tl.store(out + rows[:, None] * n + columns[None, :], total, (rows[:, None] < m) & (columns[None, :] < n))


@triton.jit
def attention_kernel(q, k, v, out, length, scale, M: tl.constexpr, N: tl.constexpr, D: tl.constexpr):
    head = tl.program_id(1) * length * D
    rows, features = tl.program_id(0) * M + tl.arange(0, M), tl.arange(0, D)
    query = tl.load(q + head + rows[:, None] * D + features[None, :])
    highest, total = tl.full((M,), -float("inf"), tl.float32), tl.zeros((M,), tl.float32)
    mixed = tl.zeros((M, D), tl.float32)
    for start in range(0, length, N):
        at = head + (start + tl.arange(0, N))[:, None] * D + features[None, :]
        scores = tl.dot(query, tl.load(k + at).T) * (scale * 1.44269504)
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
        total, highest = total * decay + tl.sum(weights, 1), higher
        mixed = tl.dot(weights.to(query.dtype), tl.load(v + at), mixed * decay[:, None])
    tl.store(out + head + rows[:, None] * D + features[None, :], mixed / total[:, None])


class Case(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    meta: dict[str, Any]
    out: torch.Tensor
    reference: Callable[[], torch.Tensor]
    tolerance: float


def random(*shape, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape) + next(_SEEDS))).to(dtype)


_SEEDS = iter(range(1 << 30))


def add(n=1 << 20):
    x, y, out = random(n), random(n), torch.zeros(n)
    return Case(add_kernel, (triton.cdiv(n, 1024),), (x, y, out, n), {"BLOCK": 1024}, out, lambda: x + y, 0)


def softmax(rows=1024, n=1024):
    x, out, meta = random(rows, n), torch.zeros(rows, n), {"BLOCK": triton.next_power_of_2(n)}
    return Case(softmax_kernel, (rows,), (x, out, n), meta, out, lambda: x.softmax(1), 1e-5)


def layer_norm(rows=1024, n=1024):
    x, weight, bias = (random(*shape, dtype=torch.half) for shape in ((rows, n), (n,), (n,)))
    out, meta = torch.zeros_like(x), {"BLOCK": triton.next_power_of_2(n)}

    def reference():
        return torch.layer_norm(x.float(), (n,), weight.float(), bias.float())

    return Case(layer_norm_kernel, (rows,), (x, weight, bias, out, n), meta, out, reference, 2e-3)


def matmul(m=1024, n=1024, k=1024, dtype=torch.half, tile=(128, 128, 64), flipped=(False, False), **options):
    shapes = zip(((m, k), (k, n)), flipped, strict=True)
    a, b = (random(*shape[::-1]).T if flip else random(*shape) for shape, flip in shapes)
    a, b = ((each if dtype.is_floating_point else 20 * each).to(dtype) for each in (a, b))
    out = torch.zeros(m, n, dtype={torch.half: torch.half, torch.int8: torch.int32}.get(dtype, torch.float32))
    grid, meta = (
        (triton.cdiv(m, tile[0]), triton.cdiv(n, tile[1])),
        dict(zip("MNK", tile, strict=True)) | options,
    )
    args = a, b, out, m, n, k, *a.stride(), *b.stride()
    return Case(matmul_kernel, grid, args, meta, out, lambda: a.float() @ b.float(), 2e-3)


def attention(heads=8, length=1024, features=64, tile=(128, 64), **options):
    q, k, v = (random(heads, length, features, dtype=torch.half) for _ in range(3))
    out, meta = torch.zeros_like(q), {"M": tile[0], "N": tile[1], "D": features} | options

    def reference():
        return torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float())

    args = q, k, v, out, length, features**-0.5
    return Case(attention_kernel, (length // tile[0], heads), args, meta, out, reference, 3e-3)


def error_of(case):
    """The largest difference from the reference, as a share of the reference's largest value."""
    expected = case.reference()
    return float((case.out.float() - expected).abs().max() / expected.abs().max())
