// The FP32 scales of an FP8 GEMM, one for every 128 values of K, on their way into the ring.
//
// The tensor core multiplies one K block, a chunk of columns at a time, into a scratch accumulator. That is scaled
// and added to the sums. A stage's scales are A's, one for each row, and then B's.
#pragma once

#include "persistent/ring.cuh"

constexpr int SCALE_ARRIVALS = 2 * 32;

DEVICE u32 b_scales_of(const Ring& ring) { return ring.scales() + 4 * BLOCK_M; }

// The scales of this thread's two rows.
DEVICE float2 read_row_scales(const Ring& ring, int warp) {
    const u32 upper = ring.scales() + 4 * (16 * warp + lane_index() / 4);
    return {load_shared(upper), load_shared(upper + 4 * 8)};
}

// One warp copies one operand's scales with cp.async, which unlike TMA takes any strides. Each scale spans SPAN
// rows, and one is copied for every PITCH rows. Lane l's land in places `place`, `place` + 32 and so on.
template <class Output, bool IS_B, int SPAN = 1, int PITCH = 1>
DEVICE void load_scales(TileWalk walk, Ring ring, const Scales& scales, int place) {
    constexpr int COUNT = (IS_B ? BLOCK_N : BLOCK_M) / PITCH;
    static_assert(SPAN == 1 || COUNT <= 32);
    static_assert(4 * (IS_B * BLOCK_M + COUNT) <= SCALE_BYTES);
    const int lane = lane_index();
    for (Tile tile; walk.advance(tile);) {
        const int first = u32((IS_B ? tile.column : tile.row) + lane * PITCH) / SPAN, room = scales.rows - first;
        const float* source = scales.values + first * scales.row_stride + tile.first_k_block * scales.k_block_stride;
#pragma unroll 1
        for (int k_block = 0; k_block < tile.k_blocks; ++k_block, ring.advance(), source += scales.k_block_stride) {
            const u32 target = (IS_B ? b_scales_of(ring) : ring.scales()) + 4 * place;
            ring.wait_until_empty();
#pragma unroll
            for (int i = 0; i < COUNT; i += 32) {
                // Rows past the end, whose results are never stored, get the very first scale.
                const float* scale = i < room ? source + i * scales.row_stride : scales.values;
                if (lane + i < COUNT) copy_float_async(target + 4 * i, scale);
            }
            mbarrier_arrive_after_copies(ring.full());
        }
        for (int i = 0; i < Output::STAGES_PER_TILE; ++i, ring.advance()) {
            ring.wait_until_empty();
            mbarrier_arrive(ring.full());
        }
    }
    wait_for_copies();
}
