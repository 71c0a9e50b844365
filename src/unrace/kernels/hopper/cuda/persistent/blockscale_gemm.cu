// The block-scale FP8 GEMM. The tensor core multiplies one part of the output at a time, and the two warpgroups take
// turns: one scales and adds while the tensor core works for the other.
#include "persistent/loads.cuh"
#include "persistent/rounded.cuh"
#include "persistent/scales.cuh"

using Output = RoundedOutput;
using Partial = float[PART_N / 2];

// B has one scale for each 128 rows. Wherever a tile begins, each strip of STRIP_N columns lies under one scale.
constexpr int STRIP_N = BLOCK_N % 128 == 0 ? 128 : BLOCK_N & -BLOCK_N, STRIPS = BLOCK_N / STRIP_N;
static_assert(PARTS <= 2 && PARTS * PART_N == BLOCK_N);

// For each strip, B's scale times those of this thread's two rows.
struct Factors {
    float2 of_strip[STRIPS];

    DEVICE Factors(const Ring& ring, int warp) {
        ring.wait_until_full();
        const float2 rows = read_row_scales(ring, warp);
#pragma unroll
        for (int strip = 0; strip < STRIPS; ++strip) {
            const float columns = load_shared(b_scales_of(ring) + 4 * strip);
            of_strip[strip] = {rows.x * columns, rows.y * columns};
        }
    }
};

// Row by row, so that the factor stays in the operand cache.
DEVICE void add_scaled(Accumulator& all_sums, const Partial& partial, const Factors& factors, int part) {
    Partial& sums = reinterpret_cast<Partial&>(all_sums[part * PART_N / 2]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
        for (int column = 0; column < PART_N / 4; ++column) {
            const int i = column / 2 * 4 + 2 * row + column % 2;
            const float2 factor = factors.of_strip[(part * PART_N + column / 2 * 8) / STRIP_N];
            sums[i] = fmaf(partial[i], row ? factor.y : factor.x, sums[i]);
        }
    }
    pin(sums);
}

// A tile's first part is sent during its own last product. Its last part is held until the next tile's first step,
// which has the registers to spare, since it has no sums for that part yet.
struct Multiplier {
    Ring next;
    int warp;
    Outbox outbox{next, warp};
    RoundedPart held;
    bool is_holding = false;

    template <bool IS_FIRST, bool IS_LAST>
    DEVICE void step(Accumulator& sums, Partial& partial, Factors& next_factors) {
        const Ring ring = next;
        const Factors factors = next_factors;
        const StagedA a(ring.a() + warp / 4 * 64 * ROW_BYTES);
        const StagedB b(ring.b());
        next.advance();
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            pin(partial);
            wgmma_fence();
#pragma unroll
            for (int i = 0; i < STEPS; ++i) wgmma_fp8(partial, a.at(i), b.at(i, part * PART_N), i > 0);
            wgmma_commit();
            if (IS_FIRST && part == PARTS - 1 && is_holding) outbox.send(held, PARTS - 1);
            if (IS_LAST && part > 0) held.take(sums, part - 1), outbox.send(held, part - 1);
            if (!IS_LAST && part == PARTS - 1) next_factors = Factors(next, warp);
            wgmma_wait<0>();
            pin(partial);
            if (part == PARTS - 1) __syncwarp(), ring.release();
            add_scaled(sums, partial, factors, part);
        }
    }

    DEVICE void multiply_tile(int k_blocks) {
        Accumulator sums = {};
        Partial partial = {};
        Factors factors(next, warp);
        if (k_blocks == 1) {
            step<true, true>(sums, partial, factors);
        } else {
            step<true, false>(sums, partial, factors);
#pragma unroll 1
            for (int left = k_blocks - 2; left > 0; --left) step<false, false>(sums, partial, factors);
            step<false, true>(sums, partial, factors);
        }
        held.take(sums, PARTS - 1);
        is_holding = true;
    }
};

// The grid has no more clusters than there are tiles.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    blockscale_gemm(const __grid_constant__ Operands operands, const __grid_constant__ Output output,
                    const __grid_constant__ Schedule schedule, const Scales a_scales, const Scales b_scales) {
    const auto multiply = [](TileWalk walk, Ring ring, int warp) {
        Multiplier multiplier{ring, warp};
        for (Tile tile; walk.advance(tile);) multiplier.multiply_tile(tile.k_blocks);
        multiplier.outbox.send(multiplier.held, PARTS - 1);
    };
    run_warps(operands, output, schedule, multiply, [&](TileWalk walk, Ring ring) {
        load_scales<Output, 128, STRIP_N>(walk, ring, a_scales, b_scales, lane_index());
    });
}
