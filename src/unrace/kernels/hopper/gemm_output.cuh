// How a math warp writes its 16 rows of a tile. OUTPUT_IS_FP32 picks one of two kinds of `Output`.
#pragma once

#include "gemm_pipeline.cuh"

using Accumulator = float[BLOCK_N / 2];

#if OUTPUT_IS_FP32

// d = c + tile, by plain loads and stores: no atomics, and c may be d, another tensor, or null.
struct Output {
    static constexpr int STAGING_BYTES = 0;
    static constexpr int PREFETCH_ROWS = 8;

    TensorMap c_rows;
    const float* c;
    float* d;

    // Brings c into L2 during a tile's last K blocks.
    DEVICE void prefetch(const Tile& tile, int k_block) const {
        const int row = (tile.k_blocks - 1 - k_block) * PREFETCH_ROWS;
        if (PREFETCH_C && c != nullptr && row < BLOCK_M) tma_prefetch(c_rows, tile.column, tile.row + row, tile.group);
    }

    // Neighbouring lanes trade pairs, so that each holds four adjacent columns of the 16 that begin at `values`.
    static DEVICE float4 gather_four(const float* values) {
        const bool is_odd = lane_index() % 2;
        const float x = __shfl_xor_sync(~0u, is_odd ? values[0] : values[4], 1);
        const float y = __shfl_xor_sync(~0u, is_odd ? values[1] : values[5], 1);
        return is_odd ? float4{x, y, values[4], values[5]} : float4{values[0], values[1], x, y};
    }

    DEVICE void write(const Accumulator& sums, const Tile& tile, int m, int n, int warp, u32) const {
        constexpr int PIECES = BLOCK_N / 16;
        if (tile.k_blocks == 0 && c == d) return;
        const int lane = lane_index(), column = tile.column + lane % 2 * 8 + lane % 4 / 2 * 4;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int row = tile.row + 16 * warp + 8 * half + lane / 4;
            const int room = row < m ? n - column : 0;
            const i64 offset = (i64(tile.group) * m + row) * n + column;
            float4 addends[PIECES];
#pragma unroll
            for (int i = 0; i < PIECES; ++i) {
                addends[i] = {};
                if (c != nullptr && 16 * i < room) addends[i] = __ldcs(reinterpret_cast<const float4*>(c + offset + 16 * i));
            }
#pragma unroll
            for (int i = 0; i < PIECES; ++i) {
                const float4 sum = gather_four(sums + 8 * i + 2 * half), addend = addends[i];
                const float4 total = {sum.x + addend.x, sum.y + addend.y, sum.z + addend.z, sum.w + addend.w};
                if (16 * i < room) __stcs(reinterpret_cast<float4*>(d + offset + 16 * i), total);
            }
        }
    }

    DEVICE void finish() const {}
};

#else

// d = tile, rounded to 16 bits. Each warp sends slabs of 64 columns through two buffers of its own, so no warp
// waits for another.
struct Output {
    static constexpr int SLAB_BYTES = 16 * ROW_BYTES;
    static constexpr int BUFFERS = BLOCK_N > 64 ? 2 : 1;
    static constexpr int STAGING_BYTES = MATH_WARPS * BUFFERS * SLAB_BYTES;

    TensorMap d;

    DEVICE void prefetch(const Tile&, int) const {}

    DEVICE void write(const Accumulator& sums, const Tile& tile, int, int, int warp, u32 staging) const {
        const int lane = lane_index();
#pragma unroll
        for (int slab = 0; slab < BLOCK_N / 64; ++slab) {
            const u32 buffer = staging + (warp * BUFFERS + slab % BUFFERS) * SLAB_BYTES;
            if (lane == 0) tma_wait_for_sources<BUFFERS - 1>();
            __syncwarp();
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                Fragment fragment;
                pack_fragment(fragment, sums + 32 * slab + 8 * i);
                store_fragment(buffer + swizzled(lane % 16, 2 * i + lane / 16), fragment);
            }
            fence_async_proxy();
            __syncwarp();
            if (lane == 0) {
                tma_store(d, tile.column + 64 * slab, tile.row + 16 * warp, 0, buffer);
                tma_commit_stores();
            }
        }
    }

    // Shared memory must outlive the stores that read it.
    DEVICE void finish() const {
        if (lane_index() == 0) tma_wait_for_sources<0>();
    }
};

#endif
