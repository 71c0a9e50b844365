// FP16 and BF16 GEMM: `matmul` if there is an outbox, or else the BF16 k-grouped GEMM.
#if OUTBOX_BYTES
#include "gemm_rounded.cuh"
using Output = RoundedOutput;
#else
#include "gemm_accumulated.cuh"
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
DEVICE void multiply_tiles(TileWalk walk, Ring ring, const Output&, int warp) {
    Outbox outbox{ring, warp};
    Accumulator sums = {};
    RoundedPart parts[PARTS];
    bool is_holding = false;
    for (Tile tile; walk.advance(tile); is_holding = true) {
        multiply_tile(sums, ring, tile.k_blocks, warp, [&](int k_block) {
#pragma unroll
            for (int part = 0; part < PARTS; ++part)
                if (is_holding && k_block == min(1 + 4 * part, tile.k_blocks - 1)) outbox.send(parts[part]);
        });
#pragma unroll
        for (int part = 0; part < PARTS; ++part) parts[part].take(sums, part);
    }
#pragma unroll
    for (int part = 0; part < PARTS; ++part) outbox.send(parts[part]);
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
    const int warp = warp_index();
    const Ring ring = Ring::set_up(operands, 1 + Output::EXTRA_ARRIVALS);
    const TileWalk walk(schedule);
    if (warp < MATH_WARPS) {
        grow_registers<MATH_REGISTERS>();
        multiply_tiles(walk, ring, output, warp);
    } else {
        shrink_registers<MOVER_REGISTERS>();
        if (warp == LOADING_WARP && elect_one()) load_tiles<2, false>(walk, ring, operands, output);
        if (warp == STORING_WARP && elect_one()) output.store_tiles(walk, ring);
    }
}
