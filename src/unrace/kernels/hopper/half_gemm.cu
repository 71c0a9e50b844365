// FP16 and BF16 GEMM for Hopper: `matmul`, and the BF16 k-grouped GEMM.
#include "gemm_output.cuh"

using Ring = StageRing<Writer::STAGING_BYTES>;

DEVICE void load_operands(TileWalk walk, Ring ring, const Operands& operands, const Output& output) {
#if STAGGER
    __nanosleep(blockIdx.x / CLUSTER_SIZE % 8 * STAGGER);
#endif
    for (Tile tile; walk.advance(tile);) {
        const Corner corner = walk.corner_of(tile);
        for (int k_block = 0; k_block < tile.k_blocks; ++k_block, ring.advance()) {
            ring.wait_until_empty();
            fill_stage<2>(ring, operands, tile.group, corner, k_block);
            output.prefetch(tile, corner, k_block);
        }
    }
    ring.drain();
}

// One stage's wgmmas stay in flight while the next stage's are issued; a stage is released one step late.
DEVICE void multiply_tile(Accumulator& sums, Ring& ring, Writer& writer, int k_blocks, int warpgroup) {
    Ring previous = ring;
    pin(sums);
#pragma unroll 1
    for (int k_block = 0; k_block < k_blocks; ++k_block) {
        const StagedA a(ring.a() + warpgroup * 64 * ROW_BYTES);
        const StagedB b(ring.b());
        ring.wait_until_full();
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < StagedA::STEPS; ++step)
            wgmma_half<A_LAYOUT == MN_MAJOR, B_LAYOUT == MN_MAJOR>(sums, a.at(step), b.at(step), k_block > 0 || step > 0);
        wgmma_commit();
        wgmma_wait<1>();
        if (k_block > 0) previous.release();
        previous = ring;
        ring.advance();
        if (Writer::PARTS > 0 && k_block == min(SEND0, k_blocks - 1)) writer.send(0);
        if (Writer::PARTS > 1 && k_block == min(SEND1, k_blocks - 1)) writer.send(1);
    }
    wgmma_wait<0>();
    pin(sums);
    if (k_blocks > 0) previous.release();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    half_gemm(const __grid_constant__ Operands operands, const __grid_constant__ Output output,
              const __grid_constant__ Schedule schedule, int m, int n) {
    const int warp = warp_index();
    if (warp == MATH_WARPS) prefetch_tensor_map(operands.of_group[0].a), prefetch_tensor_map(operands.of_group[0].b);
    Ring ring = Ring::set_up(1);
    TileWalk walk(schedule);
    if (warp >= MATH_WARPS) {
        shrink_registers<40>();
        if (warp == MATH_WARPS && elect_one()) load_operands(walk, ring, operands, output);
    } else {
        grow_registers<232>();
        Writer writer(output, walk, m, n, warp, ring.extra());
        Accumulator sums = {};
        for (Tile tile; walk.advance(tile);) {
            if constexpr (OUTPUT_IS_FP32) {
#pragma unroll
                for (float& sum : sums) sum = 0;  // For an empty group.
            }
            multiply_tile(sums, ring, writer, tile.k_blocks, warp / 4);
            writer.take(sums, tile);
        }
        writer.finish();
    }
}
