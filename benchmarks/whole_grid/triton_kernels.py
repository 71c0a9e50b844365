"""Three large launches of ordinary Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def matmul(a, b, c, size, BLOCK: tl.constexpr, STEP: tl.constexpr, GROUP: tl.constexpr):
    tile, across = tl.program_id(0), tl.cdiv(size, BLOCK)
    band, within = tile // (GROUP * across), tile % (GROUP * across)
    rows = (band * GROUP + within % GROUP) * BLOCK + tl.arange(0, BLOCK)
    columns = within // GROUP * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, size, STEP):
        depths = start + tl.arange(0, STEP)
        left = tl.load(a + rows[:, None] * size + depths[None, :], mask=depths[None, :] < size, other=0)
        right = tl.load(b + depths[:, None] * size + columns[None, :], mask=depths[:, None] < size, other=0)
        total = tl.dot(left, right, total)
    inside = (rows[:, None] < size) & (columns[None, :] < size)
    tl.store(c + rows[:, None] * size + columns[None, :], total.to(tl.float16), mask=inside)


@triton.jit
def add(a, b, out, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    tl.store(out + at, tl.load(a + at, mask=inside) + tl.load(b + at, mask=inside), mask=inside)


@triton.jit
def causal_attention(q, k, v, out, size, QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr):
    rows = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    head = tl.program_id(1) * size * WIDTH + tl.arange(0, WIDTH)[None, :]
    queries = tl.load(q + head + rows[:, None] * WIDTH)
    peak, weight = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, WIDTH), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * QUERIES, KEYS):
        columns = start + tl.arange(0, KEYS)
        scores = tl.dot(queries, tl.trans(tl.load(k + head + columns[:, None] * WIDTH)))
        scores = tl.where(rows[:, None] >= columns[None, :], scores, -1e30)
        higher = tl.maximum(peak, tl.max(scores, 1))
        shares, fading = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        values = tl.load(v + head + columns[:, None] * WIDTH)
        total = tl.dot(shares.to(tl.float16), values, total * fading[:, None])
        peak, weight = higher, weight * fading + tl.sum(shares, 1)
    tl.store(out + head + rows[:, None] * WIDTH, (total / weight[:, None]).to(tl.float16))
