// FP16 and BF16 GEMM: `matmul` if there is an outbox, or else the BF16 k-grouped GEMM.
#include "persistent/loads.cuh"
#if OUTBOX_BYTES
#include "persistent/rounded.cuh"
using Output = RoundedOutput;
#else
#include "persistent/accumulated.cuh"
using Output = AccumulatedOutput;
#endif

using Block = float[WARPGROUP_N / 2];

// One stage's wgmmas stay in flight while the next stage's are issued, so a stage is released one step late.
// `meanwhile` is called with each K block's number while that block is in flight.
template <class Task>
DEVICE void multiply_tile(Accumulator& sums, Ring& ring, int k_blocks, int warp, Task meanwhile) {
    k_blocks = uniform(k_blocks);  // Or else ptxas may work it out again in every pass.
    Ring previous = ring;
    pin(sums);
#pragma unroll 1
    for (int k_block = 0; k_block < k_blocks; ++k_block) {
        const StagedA a(ring.a() + (IS_SIDE_BY_SIDE ? 0 : warp / 4 * 64 * ROW_BYTES));
        const StagedB b(ring.b() + (IS_SIDE_BY_SIDE ? warp / 4 * WARPGROUP_N * ROW_BYTES : 0));
        ring.wait_until_full();
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < STEPS * ROW_BLOCKS; ++i) {
            const int step = i / ROW_BLOCKS, block = i % ROW_BLOCKS;
            Block& own = reinterpret_cast<Block*>(sums)[block];
            wgmma_half<A_LAYOUT == MN_MAJOR, B_LAYOUT == MN_MAJOR>(own, a.at(step, 64 * block), b.at(step),
                                                                   k_block + step > 0);
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (k_block > 0) previous.release();
        previous = ring;
        ring.advance();
        meanwhile(k_block);
    }
    wgmma_wait<0>();
    pin(sums);
    if (k_blocks > 0) previous.release();
}

#if OUTBOX_BYTES

// A tile is sent during the next one, a part every few K blocks.
DEVICE bool is_time_to_send(int part, int k_block, int k_blocks) { return k_block == min(1 + 4 * part, k_blocks - 1); }

#if BLOCK_M * BLOCK_N <= 128 * 192

// There are registers for a second accumulator, which adds up the segments of K as swapped_gemm.cu's clusters do.
DEVICE void multiply_tiles(TileWalk walk, Ring ring, const Output& output, int warp) {
    Outbox outbox{ring, warp, output.is_transposed()};
    Accumulator sums = {}, totals = {};
    const auto send = [&](int part) {
        RoundedPart rounded;
        rounded.take(totals, part);
        outbox.send(rounded, part);
#pragma unroll
        for (int i = 0; i < PART_N / 2; ++i)
            if (2 * i < columns_of(part)) totals[part * PART_N / 2 + i] = 0;
    };
    bool is_holding = false;
    for (Tile tile; walk.advance(tile); is_holding = true) {
#pragma unroll 1
        for (int left = tile.k_blocks; left > 0; left -= output.segment_blocks, is_holding = false) {
            const int k_blocks = min(left, output.segment_blocks);
            multiply_tile(sums, ring, k_blocks, warp, [&](int k_block) {
#pragma unroll
                for (int part = 0; part < PARTS; ++part)
                    if (is_holding && is_time_to_send(part, k_block, k_blocks)) send(part);
            });
#pragma unroll
            for (int i = 0; i < SUMMED_N / 2; ++i) totals[i] += sums[i];
        }
    }
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
        RoundedPart rounded;
        rounded.take(totals, part);
        outbox.send_last(rounded, part);
    }
}

#else

// K must be one segment. The largest tile has no registers to hold all of its parts, and sends the first at once.
DEVICE void multiply_tiles(TileWalk walk, Ring ring, const Output& output, int warp) {
    Outbox outbox{ring, warp, output.is_transposed()};
    Accumulator sums = {};
    constexpr int FIRST_HELD = SUMMED_N > 264;
    RoundedPart parts[PARTS];
    bool is_holding = false;
    for (Tile tile; walk.advance(tile); is_holding = true) {
        multiply_tile(sums, ring, tile.k_blocks, warp, [&](int k_block) {
#pragma unroll
            for (int part = FIRST_HELD; part < PARTS; ++part)
                if (is_holding && is_time_to_send(part, k_block, tile.k_blocks)) outbox.send(parts[part], part);
        });
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            parts[part].take(sums, part);
            if (part < FIRST_HELD) outbox.send(parts[part], part);
        }
    }
#pragma unroll
    for (int part = FIRST_HELD; part < PARTS; ++part) outbox.send_last(parts[part], part);
}

#endif

// Each tile is one segment of K. Its sums are stored as they lie in the registers.
DEVICE void multiply_segments(TileWalk walk, Ring ring, const Output& output, int warp) {
    const Schedule& schedule = walk.schedule;
    const int down = schedule.rows << schedule.shares_b, across = schedule.columns << schedule.shares_a;
    Accumulator sums = {};
    for (Tile tile; walk.advance(tile);) {
        multiply_tile(sums, ring, tile.k_blocks, warp, [](int) {});
        const u32 index = (tile.group * down + u32(tile.row) / BLOCK_M) * across + u32(tile.column) / BLOCK_N;
        float4* const quads = output.segments + index * (BLOCK_M * BLOCK_N / 4) + threadIdx.x;
#pragma unroll
        for (int i = 0; i < SUMMED_N / 8; ++i)
            quads[32 * MATH_WARPS * i] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
    }
}

#else

DEVICE void multiply_tiles(TileWalk walk, Ring ring, const Output& output, int warp) {
    for (Tile tile; walk.advance(tile);) {
        Accumulator sums = {};
        multiply_tile(sums, ring, tile.k_blocks, warp, [](int) {});
        output.add(sums, ring, warp);
    }
}

#endif

// The grid has no more clusters than there are tiles.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    half_gemm(const __grid_constant__ Operands operands, const __grid_constant__ Output output,
              const __grid_constant__ Schedule schedule) {
    const auto multiply = [&](TileWalk walk, Ring ring, int warp) {
#if OUTBOX_BYTES
        if (output.segments) return multiply_segments(walk, ring, output, warp);
#endif
        multiply_tiles(walk, ring, output, warp);
    };
    run_warps(operands, output, schedule, multiply, [](TileWalk, Ring) {});
}
