// How a math warp writes its 16 rows of a tile. OUTPUT_IS_FP32 picks one of two kinds of `Output`.
#pragma once

#include "gemm_pipeline.cuh"

using Accumulator = float[BLOCK_N / 2];

#if OUTPUT_IS_FP32

struct Output {
    TensorMap c_rows;
    const float* c;
    float* d;

    // Brings c into L2 during a tile's last K blocks.
    DEVICE void prefetch(const Tile& tile, Corner corner, int k_block) const {
        const int left = tile.k_blocks - 1 - k_block, row = left / max(PREFETCH_C, 1) * 8;
        if (PREFETCH_C && c != nullptr && row < BLOCK_M && left % max(PREFETCH_C, 1) == 0) tma_prefetch(c_rows, corner.column, corner.row + row, tile.group);
    }
};

// d = c + tile, by plain loads and stores: no atomics, and c may be d, another tensor, or null.
class Writer {
    const Output& output;
    const TileWalk& walk;
    int m, n, warp;

    // Neighbouring lanes trade pairs, so that each holds four adjacent columns of the 16 that begin at `values`.
    static DEVICE float4 gather_four(const float* values) {
        const bool is_odd = lane_index() % 2;
        const float x = __shfl_xor_sync(~0u, is_odd ? values[0] : values[4], 1);
        const float y = __shfl_xor_sync(~0u, is_odd ? values[1] : values[5], 1);
        return is_odd ? float4{x, y, values[4], values[5]} : float4{values[0], values[1], x, y};
    }

public:
    static constexpr int STAGING_BYTES = 0, PARTS = 0;

    DEVICE Writer(const Output& output, const TileWalk& walk, int m, int n, int warp, u32) : output(output), walk(walk), m(m), n(n), warp(warp) {}

    DEVICE void take(const Accumulator& sums, const Tile& tile) {
        constexpr int PIECES = BLOCK_N / 16;
        const float* c = output.c;
        if (tile.k_blocks == 0 && c == output.d) return;
#if DIAG & 1
        if (m > 0) return;
#endif
        const Corner corner = walk.corner_of(tile);
        const int lane = lane_index(), column = corner.column + lane % 2 * 8 + lane % 4 / 2 * 4;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int row = corner.row + 16 * warp + 8 * half + lane / 4;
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
                if (16 * i < room) __stcs(reinterpret_cast<float4*>(output.d + offset + 16 * i), total);
            }
        }
    }

    DEVICE void send(int) {}
    DEVICE void finish() {}
};

#else

struct Output {
    TensorMap d;

    DEVICE void prefetch(const Tile&, Corner, int) const {}
};

// d = tile, rounded to 16 bits. The rounded tile waits in registers, and is sent 128 columns at a time while the
// tensor core works on the next one. Each warp has a buffer of its own, so no warp waits for another.
class Writer {
    static constexpr int SLAB_BYTES = 16 * ROW_BYTES;  // 64 columns
#if FULL
    static constexpr int SLABS = BLOCK_N / 64;
#else
    static constexpr int SLABS = 2;
#endif

    const Output& output;
    const TileWalk& walk;
    int warp;
    u32 buffer;
    Fragment rounded[BLOCK_N / 16] = {};
    Tile tile = {.index = -1};

public:
    static constexpr int STAGING_BYTES = MATH_WARPS * SLABS * SLAB_BYTES, PARTS = BLOCK_N / 128;

    DEVICE Writer(const Output& output, const TileWalk& walk, int, int, int warp, u32 staging)
        : output(output), walk(walk), warp(warp), buffer(staging + warp * SLABS * SLAB_BYTES) {}

    // Every part of the previous tile must have been sent.
    DEVICE void take(const Accumulator& sums, const Tile& finished) {
        tile = finished;
#pragma unroll
        for (int i = 0; i < BLOCK_N / 16; ++i) pack_fragment(rounded[i], sums + 8 * i);
        pin(rounded);
    }

    DEVICE void send(int part) {
        if (tile.index < 0) return;
#if DIAG & 1
        if (tile.index < 1000000) return;
#endif
        const int lane = lane_index();
        const Corner corner = walk.corner_of(tile);
#if FULL
        if (FULL == 2 && part > 0) return;
        if (part == 0) { if (lane == 0) tma_wait_for_sources<0>(); __syncwarp(); }
#pragma unroll
        for (int j = 0; j < (FULL == 2 ? 16 : 8); ++j) { const int i = 8 * part + j;
            store_fragment(buffer + i / 4 * SLAB_BYTES + swizzled(lane % 16, i % 4 * 2 + lane / 16), rounded[i]); }
        if (FULL == 1 && part == 0) return;
        fence_async_proxy();
        __syncwarp();
        if (lane == 0) {
            for (int slab = 0; slab < 4; ++slab)
                tma_store(output.d, corner.column + 64 * slab, corner.row + 16 * warp, 0, buffer + slab * SLAB_BYTES);
            tma_commit_stores();
        }
        __syncwarp();
        return;
#endif
        if (lane == 0) tma_wait_for_sources<0>();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 8; ++i)
            store_fragment(buffer + i / 4 * SLAB_BYTES + swizzled(lane % 16, i % 4 * 2 + lane / 16), rounded[8 * part + i]);
        fence_async_proxy();
        __syncwarp();
        if (lane == 0) {
            for (int slab = 0; slab < 2; ++slab)
                tma_store(output.d, corner.column + 128 * part + 64 * slab, corner.row + 16 * warp, 0, buffer + slab * SLAB_BYTES);
            tma_commit_stores();
        }
        __syncwarp();
    }

    // Shared memory must outlive the stores that read it.
    DEVICE void finish() {
#pragma unroll
        for (int part = 0; part < PARTS; ++part) send(part);
        if (lane_index() == 0) tma_wait_for_sources<0>();
    }
};

#endif
