// The FP32 scales of an FP8 GEMM, one for every 128 values of K, on their way into the ring.
//
// The tensor core multiplies one K block, a chunk of columns at a time, into a scratch accumulator. That is scaled
// and added to the sums. A stage's scales are A's, one for each row, and then B's.
#pragma once

#include "persistent/ring.cuh"

DEVICE u32 b_scales_of(const Ring& ring) { return ring.scales() + 4 * BLOCK_M; }

// The scales of this thread's two rows.
DEVICE float2 read_row_scales(const Ring& ring, int warp) {
    const u32 upper = ring.scales() + 4 * (16 * warp + lane_index() / 4);
    return {load_shared(upper), load_shared(upper + 4 * 8)};
}

// One lane's scales of a tile of ROWS rows. Each scale spans SPAN rows, and one is copied for every PITCH rows.
template <int ROWS, int SPAN, int PITCH>
class ScaleSource {
    static constexpr int COUNT = ROWS / PITCH;
    static_assert(COUNT % 32 == 0 ? SPAN == 1 : COUNT < 32);
    const Scales& scales;
    const float* source;
    int room;
    bool is_dense;

public:
    DEVICE ScaleSource(const Scales& scales, int row, int first_k) : scales(scales) {
        const int first = u32(row + lane_index() * PITCH) / SPAN;
        source = scales.values + first * scales.row_stride + u32(first_k) / ROW_BYTES * scales.k_block_stride;
        room = scales.rows - first, is_dense = SPAN == 1 && scales.row_stride == 1 && row + ROWS <= scales.rows;
    }

    DEVICE void copy_next(u32 target) {
        if (is_dense) {
#pragma unroll
            for (int i = 0; i < COUNT; i += 32) copy_float_async(target + 4 * i, source + i);
        } else if (lane_index() < COUNT) {
#pragma unroll
            for (int i = 0; i < COUNT; i += 32)  // Rows past the end, whose results are never stored, get the first.
                copy_float_async(target + 4 * i, i < room ? source + i * scales.row_stride : scales.values);
        }
        source += scales.k_block_stride;
    }
};

// One warp copies with cp.async, which unlike TMA takes any strides. A lane's scales of B land in places `b_place`,
// `b_place` + 32 and so on.
template <class Output, int B_SPAN, int B_PITCH>
DEVICE void load_scales(TileWalk walk, Ring ring, const Scales& a_scales, const Scales& b_scales, int b_place) {
    static_assert(4 * (BLOCK_M + BLOCK_N / B_PITCH) <= SCALE_BYTES);
    for (Tile tile; walk.advance(tile);) {
        ScaleSource<BLOCK_M, 1, 1> a(a_scales, tile.row, tile.first_k);
        ScaleSource<BLOCK_N, B_SPAN, B_PITCH> b(b_scales, tile.column, tile.first_k);
#pragma unroll 1
        for (int left = tile.k_blocks; left > 0; --left, ring.advance()) {
            ring.wait_until_empty();
            a.copy_next(ring.scales() + 4 * lane_index());
            b.copy_next(b_scales_of(ring) + 4 * b_place);
            mbarrier_arrive_after_copies(ring.full());
        }
        for (int i = 0; i < Output::STAGES_PER_TILE; ++i, ring.advance()) {
            ring.wait_until_empty();
            mbarrier_arrive(ring.full());
        }
    }
    wait_for_copies();
}
