// The FP8 k-grouped GEMM. Both operands have a scale for each row, so every product takes two FP32 operations and
// these set the pace. Two scratch accumulators take turns: a warp scales one chunk while its next is in flight.
#include "persistent/accumulated.cuh"
#include "persistent/loads.cuh"
#include "persistent/scales.cuh"

using Output = AccumulatedOutput;

constexpr int CHUNK_N = 64, CHUNKS = BLOCK_N / CHUNK_N;
using Partial = float[CHUNK_N / 2];

// Of each 16 scales of B, the four that one thread needs are put side by side.
DEVICE int place_of_column(int column) {
    return column / 16 * 16 + column % 8 / 2 * 4 + column % 16 / 8 * 2 + column % 2;
}

// B's scales for the columns of one chunk that this thread holds. There are registers to read only a few ahead.
struct ColumnScales {
    static constexpr int QUADS = CHUNK_N / 16, QUADS_AHEAD = 1;
    uint4 quads[QUADS];

    DEVICE void read(const Ring& ring, int chunk, int begin, int end) {
#pragma unroll
        for (int i = begin; i < end; ++i)
            quads[i] = load_shared_chunk(b_scales_of(ring) + 4 * (chunk * CHUNK_N + 16 * i + lane_index() % 4 * 4));
    }

    DEVICE float of(int i) const { return __uint_as_float((&quads[i / 8].x)[i / 4 % 2 * 2 + i % 2]); }
};

DEVICE void add_scaled(Partial& sums, const Partial& partial, float2 rows, const ColumnScales& columns) {
#pragma unroll
    for (int i = 0; i < CHUNK_N / 2; ++i)
        sums[i] = fmaf(partial[i] * (i % 4 < 2 ? rows.x : rows.y), columns.of(i), sums[i]);
    pin(sums);
}

DEVICE void start_chunk(Partial& partial, const Fragment (&a)[STEPS], const StagedB& b, int chunk) {
    pin(partial);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < STEPS; ++step) wgmma_fp8(partial, a[step], b.at(step, chunk * CHUNK_N), step > 0);
    wgmma_commit();
}

// A is read into registers once for all chunks. The next stage is awaited while this one's last chunk is in flight.
DEVICE void multiply_tile(Accumulator& sums, Ring& next, int k_blocks, int warp) {
    const int lane = lane_index();
    Partial partials[2] = {};
    next.wait_until_full();
    float2 next_rows = read_row_scales(next, warp);
#pragma unroll 1
    for (int left = k_blocks; left > 0; --left) {
        const Ring ring = next;
        const float2 rows = next_rows;
        const StagedB b(ring.b());
        next.advance();
        Fragment a[STEPS];
#pragma unroll
        for (int step = 0; step < STEPS; ++step)
            load_fragment(a[step], ring.a() + 16 * warp * ROW_BYTES + swizzled(lane % 16, 2 * step + lane / 16));
        start_chunk(partials[0], a, b, 0);
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            const bool is_last = chunk == CHUNKS - 1;
            if (!is_last) start_chunk(partials[(chunk + 1) % 2], a, b, chunk + 1);
            ColumnScales columns;
            columns.read(ring, chunk, 0, ColumnScales::QUADS_AHEAD);
            if (is_last && left > 1) next.wait_until_full(), next_rows = read_row_scales(next, warp);
            is_last ? wgmma_wait<0>() : wgmma_wait<1>();
            pin(partials[chunk % 2]);
            columns.read(ring, chunk, ColumnScales::QUADS_AHEAD, ColumnScales::QUADS);
            add_scaled(reinterpret_cast<Partial&>(sums[chunk * CHUNK_N / 2]), partials[chunk % 2], rows, columns);
        }
        __syncwarp();
        ring.release();
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    k_grouped_fp8_gemm(const __grid_constant__ Operands operands, const __grid_constant__ Output output,
                       const __grid_constant__ Schedule schedule, const Scales a_scales, const Scales b_scales) {
    const auto multiply = [&](TileWalk walk, Ring ring, int warp) {
        for (Tile tile; walk.advance(tile);) {
            Accumulator sums = {};
            if (tile.k_blocks > 0) multiply_tile(sums, ring, tile.k_blocks, warp);
            output.add(sums, ring, warp);
        }
    };
    run_warps(operands, output, schedule, multiply, [&](TileWalk walk, Ring ring) {
        load_scales<Output, 1, 1>(walk, ring, a_scales, b_scales, place_of_column(lane_index()));
    });
}
