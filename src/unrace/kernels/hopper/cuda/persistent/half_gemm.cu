// FP16 and BF16 GEMM: `matmul` if there is an outbox, or else the BF16 k-grouped GEMM.
#if OUTBOX_BYTES
#include "persistent/rounded.cuh"
using Output = RoundedOutput;
#else
#include "persistent/accumulated.cuh"
using Output = AccumulatedOutput;
#endif

// One stage's wgmmas stay in flight while the next stage's are issued, so a stage is released one step late.
// `meanwhile` is called with each K block's number while that block is in flight.
template <class Task>
DEVICE void multiply_tile(Accumulator& sums, Ring& ring, int k_blocks, int warp, Task meanwhile) {
    Ring previous = ring;
    pin(sums);
#pragma unroll 1
    for (int k_block = 0; k_block < k_blocks; ++k_block) {
        const StagedA a(ring.a() + warp / 4 * 64 * ROW_BYTES);
        const StagedB b(ring.b());
        ring.wait_until_full();
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < STEPS; ++step)
            wgmma_half<A_LAYOUT == MN_MAJOR, B_LAYOUT == MN_MAJOR>(sums, a.at(step), b.at(step), k_block + step > 0);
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

#if BLOCK_N <= 192

// There are registers for a second accumulator, which adds up the segments of K as swapped_gemm.cu's clusters do.
DEVICE void multiply_tiles(TileWalk walk, Ring ring, const Output& output, int warp) {
    Outbox outbox{ring, warp};
    Accumulator sums = {}, totals = {};
    const auto send = [&](int part) {
        RoundedPart rounded;
        rounded.take(totals, part);
        outbox.send(rounded);
#pragma unroll
        for (int i = 0; i < PART_N / 2; ++i) totals[part * PART_N / 2 + i] = 0;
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
            for (int i = 0; i < BLOCK_N / 2; ++i) totals[i] += sums[i];
        }
    }
#pragma unroll
    for (int part = 0; part < PARTS; ++part) send(part);
}

#else

// K must be one segment.
DEVICE void multiply_tiles(TileWalk walk, Ring ring, const Output&, int warp) {
    Outbox outbox{ring, warp};
    Accumulator sums = {};
    RoundedPart parts[PARTS];
    bool is_holding = false;
    for (Tile tile; walk.advance(tile); is_holding = true) {
        multiply_tile(sums, ring, tile.k_blocks, warp, [&](int k_block) {
#pragma unroll
            for (int part = 0; part < PARTS; ++part)
                if (is_holding && is_time_to_send(part, k_block, tile.k_blocks)) outbox.send(parts[part]);
        });
#pragma unroll
        for (int part = 0; part < PARTS; ++part) parts[part].take(sums, part);
    }
#pragma unroll
    for (int part = 0; part < PARTS; ++part) outbox.send(parts[part]);
}

#endif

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
    const int warp = warp_index();
    const Ring ring = Ring::set_up(operands, schedule, warp, 1 + Output::extra_arrivals(schedule));
    const TileWalk walk(schedule);
    if (warp < MATH_WARPS) {
        grow_registers<MATH_REGISTERS>();
        clear_missing_rows<Output>(walk, ring, operands);
        multiply_tiles(walk, ring, output, warp);
    } else {
        shrink_registers<MOVER_REGISTERS>();
        if (warp == LOADING_WARP && elect_one()) load_tiles<2, false>(walk, ring, operands, output);
        if (warp == STORING_WARP && elect_one()) output.store_tiles(walk, ring);
    }
}
