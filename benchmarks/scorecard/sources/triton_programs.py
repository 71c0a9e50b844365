"""Tile-level Triton programs. Every barrier, wait and fence in their PTX is the compiler's."""

import triton
import triton.language as tl


@triton.jit
def zeros(tiles):
    ROWS: tl.constexpr = tiles.block_shape[0]
    COLUMNS: tl.constexpr = tiles.block_shape[1]
    return tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def product_tile(a, b, c, row, column, k, specialise: tl.constexpr):
    total = zeros(c)
    for depth in tl.range(0, k, a.block_shape[1], warp_specialize=specialise):
        total = tl.dot(a.load([row, depth]), b.load([column, depth]).T, total)
    return total.to(c.dtype)


@triton.jit
def tma_matmul(a, b, c, k, SPECIALISE: tl.constexpr):
    row, column = tl.program_id(0) * c.block_shape[0], tl.program_id(1) * c.block_shape[1]
    c.store([row, column], product_tile(a, b, c, row, column, k, SPECIALISE))


@triton.jit
def persistent_matmul(a, b, c, m, n, k, SPECIALISE: tl.constexpr, FLATTEN: tl.constexpr):
    rows = tl.cdiv(m, c.block_shape[0])
    tiles = rows * tl.cdiv(n, c.block_shape[1])
    for tile in tl.range(
        tl.program_id(0), tiles, tl.num_programs(0), flatten=FLATTEN, warp_specialize=SPECIALISE
    ):
        row, column = tile % rows * c.block_shape[0], tile // rows * c.block_shape[1]
        c.store([row, column], product_tile(a, b, c, row, column, k, False))


@triton.jit
def device_map_matmul(a, b, c, m, n, k, BLOCK: tl.constexpr, SPECIALISE: tl.constexpr, FLATTEN: tl.constexpr):
    a_map = tl.make_tensor_descriptor(a, [m, k], [k, 1], [BLOCK, 64])
    b_map = tl.make_tensor_descriptor(b, [n, k], [k, 1], [BLOCK, 64])
    c_map = tl.make_tensor_descriptor(c, [m, n], [n, 1], [BLOCK, BLOCK])
    persistent_matmul(a_map, b_map, c_map, m, n, k, SPECIALISE, FLATTEN)


@triton.jit
def grouped_matmul(a, b, c, ends, groups, n, k, BLOCK: tl.constexpr):
    """Each group has its own rows of A and its own B, so the maps are rebuilt in flight."""
    start = 0
    for group in range(groups):
        rows = tl.load(ends + group) - start
        a_map = tl.make_tensor_descriptor(a + start * k, [rows, k], [k, 1], [BLOCK, 64])
        b_map = tl.make_tensor_descriptor(b + group * n * k, [n, k], [k, 1], [BLOCK, 64])
        c_map = tl.make_tensor_descriptor(c + start * n, [rows, n], [n, 1], [BLOCK, BLOCK])
        persistent_matmul(a_map, b_map, c_map, rows, n, k, False, False)
        start += rows


@triton.jit
def split_k_matmul(a, b, c, k):
    row, column = tl.program_id(0) * c.block_shape[0], tl.program_id(1) * c.block_shape[1]
    share = k // tl.num_programs(2)
    total = zeros(c)
    for depth in range(tl.program_id(2) * share, (tl.program_id(2) + 1) * share, a.block_shape[1]):
        total = tl.dot(a.load([row, depth]), b.load([column, depth]).T, total)
    c.atomic_add([row, column], total)


@triton.jit
def attention(q, k, v, o, log_sums, length, CAUSAL: tl.constexpr, SPECIALISE: tl.constexpr):
    BLOCK_Q: tl.constexpr = q.block_shape[0]
    BLOCK_K: tl.constexpr = k.block_shape[0]
    head, first = tl.program_id(1) * length, tl.program_id(0) * BLOCK_Q
    queries = q.load([head + first, 0])
    peak = tl.full((BLOCK_Q,), float("-inf"), tl.float32)
    mass = tl.zeros((BLOCK_Q,), tl.float32)
    total = zeros(q)
    for key in tl.range(0, first + BLOCK_Q if CAUSAL else length, BLOCK_K, warp_specialize=SPECIALISE):
        scores = tl.dot(queries, k.load([head + key, 0]).T)
        if CAUSAL:
            seen = (first + tl.arange(0, BLOCK_Q))[:, None] >= (key + tl.arange(0, BLOCK_K))[None, :]
            scores = tl.where(seen, scores, -1e6)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = tl.dot(weights.to(v.dtype), v.load([head + key, 0]), total * decay[:, None])
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
    tl.store(log_sums + head + first + tl.arange(0, BLOCK_Q), peak + tl.log2(mass))
    o.store([head + first, 0], (total / mass[:, None]).to(o.dtype))


@triton.jit
def device_map_attention(q, k, v, o, log_sums, length, CAUSAL: tl.constexpr, SPECIALISE: tl.constexpr):
    rows = tl.num_programs(1) * length
    q_map = tl.make_tensor_descriptor(q, [rows, 128], [128, 1], [128, 128])
    k_map = tl.make_tensor_descriptor(k, [rows, 128], [128, 1], [64, 128])
    v_map = tl.make_tensor_descriptor(v, [rows, 128], [128, 1], [64, 128])
    o_map = tl.make_tensor_descriptor(o, [rows, 128], [128, 1], [128, 128])
    attention(q_map, k_map, v_map, o_map, log_sums, length, CAUSAL, SPECIALISE)


@triton.jit
def attention_backward(q, k, v, do, dk, dv, log_sums, deltas, length):
    """The gradients of one block of keys and values."""
    BLOCK_Q: tl.constexpr = q.block_shape[0]
    head = tl.program_id(1) * length
    first = head + tl.program_id(0) * k.block_shape[0]
    keys, values = k.load([first, 0]), v.load([first, 0])
    key_total, value_total = zeros(k), zeros(v)
    for query in range(head, head + length, BLOCK_Q):
        rows = query + tl.arange(0, BLOCK_Q)
        queries, upstream = q.load([query, 0]), do.load([query, 0])
        weights = tl.exp2(tl.dot(keys, queries.T) - tl.load(log_sums + rows)[None, :])
        value_total = tl.dot(weights.to(q.dtype), upstream, value_total)
        slopes = weights * (tl.dot(values, upstream.T) - tl.load(deltas + rows)[None, :])
        key_total = tl.dot(slopes.to(q.dtype), queries, key_total)
    dk.store([first, 0], key_total.to(dk.dtype))
    dv.store([first, 0], value_total.to(dv.dtype))
