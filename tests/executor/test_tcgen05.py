"""Where a sparse or a K = 96 product finds its metadata and scales. CUTLASS's kernels agree with these."""

import ml_dtypes
import numpy as np
import pytest

from tests.executor.running import bound
from unrace.executor import execute

RANDOM, ROWS, COLUMNS = np.random.default_rng(0), 128, 16
PAIRS = np.array([(0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3)])


def product(instruction, a, b, cells):
    """`cells` has 16 words for each lane, which go to column 32 and on."""
    tile = np.zeros((ROWS + COLUMNS, 64), np.uint8)
    tile[:ROWS, : a[0].nbytes], tile[ROWS:, : b[0].nbytes] = a.view(np.uint8), b.view(np.uint8)
    tile = tile.reshape(-1, 8, 4, 16).swapaxes(1, 2).copy()  # 8 rows of 16 bytes at a time
    words = "{" + ", ".join(f"r{at}" for at in range(16)) + "}"
    loads = "".join(f"ld.global.b32 r{at}, [own+{4 * at}];" for at in range(16))
    stores = "".join(f"st.global.b32 [own+{4 * at}], r{at};" for at in range(16))
    ptx = f""".version 9.0\n.target sm_103a\n.address_size 64
        .entry product(.param .u64 tile_at, .param .u64 cells) {{
        .shared .align 1024 .b8 tile[{tile.size}]; .shared .align 8 .b64 bars[2];
        ld.param.u64 from, [tile_at]; ld.param.u64 own, [cells]; mad.wide.u32 own, %tid.x, 64, own; {loads}
        setp.eq.u32 one, %tid.x, 0; setp.lt.u32 warp, %tid.x, 32; @one mbarrier.init.shared.b64 [bars], 1;
        @one cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [tile], [from],
            {tile.size}, [bars];
        @warp tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [bars+8], 64; bar.sync 0;
        tcgen05.st.sync.aligned.32x32b.x16.b32 [32], {words}; bar.sync 0;
        mov.u64 a, tile; shr.u64 a, a, 4; or.b64 a, a, 0x402000080000; add.u64 b, a, {ROWS * 4};
        @one tcgen05.mma{instruction}; bar.sync 0;
        tcgen05.ld.sync.aligned.32x32b.x16.b32 {words}, [0]; {stores} ret; }}"""
    launch, memory, (_, result) = bound(ptx, tile, cells, threads=ROWS)
    execute(launch, memory)
    return result.view(np.float32)


@pytest.mark.parametrize(
    ("kind", "dtype", "types"),
    [("f16", np.float16, 1), ("tf32", np.float32, 2 << 10 | 2 << 7), ("f8f6f4", ml_dtypes.float8_e4m3fn, 0)],
)
def test_a_sparse_product_puts_each_element_where_its_metadata_says(kind, dtype, types):
    k = 64 // np.dtype(dtype).itemsize
    a, b = (RANDOM.integers(-3, 4, shape).astype(dtype) for shape in ((ROWS, k // 2), (COLUMNS, k)))
    pairs = PAIRS[
        RANDOM.choice([0, 5], (ROWS, 8)) if kind == "tf32" else RANDOM.integers(0, 6, (ROWS, k // 4))
    ]
    cells, dense = np.zeros((ROWS, 16), np.uint32), np.zeros((ROWS, k), np.float32)
    for row, group in np.ndindex(pairs.shape[:2]):
        first, second = pairs[row, group].tolist()
        lane, bit = row, 4 * group
        if kind != "f8f6f4":
            lane, bit = row & ~8 | group // 4 * 8, 32 * (types & 1) + 2 * (row & 8) + 4 * (group % 4)
        cells[lane, bit // 32] |= (first | second << 2) << bit % 32
        if kind == "tf32":
            dense[row, 2 * group + first // 2] = a[row, group]
        else:
            dense[row, [4 * group + first, 4 * group + second]] = a[row, 2 * group : 2 * group + 2]
    descriptor = ROWS >> 4 << 24 | COLUMNS >> 3 << 17 | 1 << 4 | 4 | types
    found = product(f".sp.cta_group::1.kind::{kind} [0], a, b, [32], {descriptor}, 0", a, b, cells)
    assert (found == dense @ b.astype(np.float32).T).all()


@pytest.mark.parametrize(("block", "first_byte"), [(32, 0), (32, 3), (16, 2)])
def test_scales_for_k_96_run_on_into_a_second_word(block, first_byte):
    cells, operands = RANDOM.integers(125, 130, (ROWS, 16, 4), np.uint8), []
    codes = RANDOM.integers(0, 16, (ROWS + COLUMNS, 96), np.uint8)
    for values, column in ((codes[:ROWS], 0), (codes[ROWS:], 8)):
        rows = np.arange(len(values))
        scales = np.hstack([cells[rows % 32, column + word + rows // 32] for word in (0, 4)])
        factors = np.exp2(scales[:, first_byte:][:, : 96 // block] - 127.0).repeat(block, axis=1)
        operands.append(values.view(ml_dtypes.float4_e2m1fn).astype(float) * factors)
    packed = codes[:, ::2] | codes[:, 1::2] << 4
    descriptor = 1 << 31 | 1 << 27 | 1 << 23 | COLUMNS >> 3 << 17 | 1 << 10 | 1 << 7
    descriptor |= first_byte << 29 | first_byte << 4
    form = f".cta_group::1.kind::mxf4nvf4.block_scale.block{block} [0], a, b, {descriptor}, [32], [40], 0"
    assert (
        product(form, packed[:ROWS], packed[ROWS:], cells.reshape(ROWS, -1)) == operands[0] @ operands[1].T
    ).all()
