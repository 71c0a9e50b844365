// FP8 GEMM for Hopper with a scale for every 128 values of K: the block-scale GEMM, and the FP8 k-grouped GEMM.
//
// The tensor core multiplies one K block, a chunk of columns at a time, into a scratch accumulator. That is
// scaled and added to the FP32 sums. A has a scale for each row; B has one for each B_SCALE_ROWS rows (1 or 128).
#include "gemm_output.cuh"

struct Scales {
    const float* values;
    i64 row_stride, k_block_stride;
};

constexpr int CHUNKS = BLOCK_N / CHUNK_N;
constexpr int B_SCALES = (BLOCK_N + B_SCALE_ROWS - 1) / B_SCALE_ROWS;
constexpr int SCALE_BYTES = (4 * (BLOCK_M + B_SCALES) + 15) / 16 * 16;

using Ring = StageRing<Output::STAGING_BYTES + STAGES * SCALE_BYTES>;
using Partial = float[CHUNK_N / 2];

DEVICE u32 a_scales_of(const Ring& ring) { return Ring::extra() + Output::STAGING_BYTES + ring.stage * SCALE_BYTES; }
DEVICE u32 b_scales_of(const Ring& ring) { return a_scales_of(ring) + 4 * BLOCK_M; }

DEVICE void load_operands(TileWalk walk, const Operands& operands, const Output& output) {
    Ring ring;
    for (Tile tile; walk.advance(tile);) {
#pragma unroll 1
        for (int k_block = 0; k_block < tile.k_blocks; ++k_block, ring.advance()) {
            ring.wait_until_empty();
            // The math warps read A with ldmatrix, and TMA overwrites it through the other proxy.
            if (PRODUCER_FENCE) fence_async_proxy();
            fill_stage<1>(ring, operands, tile, k_block);
            output.prefetch(tile, k_block);
        }
    }
    ring.drain();
}

// One warp copies one operand's scales with cp.async, which unlike TMA takes any strides.
template <int SCALE_ROWS, int COUNT, bool IS_B>
DEVICE void load_scales(TileWalk walk, const Scales& scales, int rows) {
    const int lane = lane_index();
    // Of each 16 columns, the four that one thread holds are put side by side.
    const int place = IS_B && SCALE_ROWS == 1 ? lane / 16 * 16 + lane % 8 / 2 * 4 + lane % 16 / 8 * 2 + lane % 2 : lane;
    Ring ring;
    for (Tile tile; walk.advance(tile);) {
        const int first = (IS_B ? tile.column : tile.row) / SCALE_ROWS + lane;
        const int room = min(ceil_div(rows, SCALE_ROWS) - first, COUNT - lane);
        const float* source = scales.values + first * scales.row_stride + tile.first_k_block * scales.k_block_stride;
#pragma unroll 1
        for (int k_block = 0; k_block < tile.k_blocks; ++k_block, ring.advance()) {
            const u32 target = (IS_B ? b_scales_of(ring) : a_scales_of(ring)) + 4 * place;
            ring.wait_until_empty();
#pragma unroll
            for (int i = 0; i < COUNT; i += 32)
                if (lane + i < COUNT) copy_float_async(target + 4 * i, i < room ? source + i * scales.row_stride : scales.values);
            mbarrier_arrive_after_copies(ring.full());
            source += scales.k_block_stride;
        }
    }
    wait_for_copies();
}

// B's scales for the columns of one chunk that this thread holds.
struct ColumnScales {
    static constexpr int COUNT = B_SCALE_ROWS == 1 ? CHUNK_N / 16 : 1;
    uint4 quads[COUNT];
    u32 first;

    DEVICE ColumnScales(const Ring& ring, int chunk) : first(b_scales_of(ring) + 4 * (chunk * CHUNK_N / B_SCALE_ROWS)) {
        if constexpr (B_SCALE_ROWS == 1) load(0, min(EARLY, COUNT));
        else quads[0].x = __float_as_uint(load_shared(first));
    }

    DEVICE void load(int begin, int end) {
#pragma unroll
        for (int i = begin; i < end; ++i) quads[i] = load_shared_chunk(first + 64 * i + lane_index() % 4 * 16);
    }

    DEVICE float of(int i) const { return __uint_as_float(B_SCALE_ROWS != 1 ? quads[0].x : (&quads[i / 8].x)[i / 4 % 2 * 2 + i % 2]); }
};

DEVICE void add_scaled(float* sums, const Partial& partial, float2 row_scales, const ColumnScales& column_scales) {
#pragma unroll
    for (int i = 0; i < CHUNK_N / 2; ++i) {
        const float row_scale = i % 4 < 2 ? row_scales.x : row_scales.y;
        if constexpr (B_SCALE_ROWS == 1)
            sums[i] = fmaf(partial[i] * row_scale, column_scales.of(i), sums[i]);
        else
            sums[i] = fmaf(partial[i], row_scale * column_scales.of(i), sums[i]);
    }
}

DEVICE void multiply_stage(Accumulator& sums, Partial (&partials)[SCRATCH], const Ring& ring, int warp) {
    const int lane = lane_index(), warpgroup = warp / 4;
    const StagedA a(ring.a() + warpgroup * 64 * ROW_BYTES);
    const StagedB b(ring.b());
    Fragment a_fragments[StagedA::STEPS];
    ring.wait_until_full();
    if (A_IN_REGISTERS) {
#pragma unroll
        for (int step = 0; step < StagedA::STEPS; ++step)
            load_fragment(a_fragments[step], ring.a() + 16 * warp * ROW_BYTES + swizzled(lane % 16, 2 * step + lane / 16));
    }
    const auto start = [&](int chunk) {
        if (TURN && chunk % max(TURN, 1) == 0) named_barrier_sync(1 + warpgroup, 256);
        pin(partials[chunk % SCRATCH]);
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < StagedA::STEPS; ++step) {
            if (A_IN_REGISTERS)
                wgmma_fp8(partials[chunk % SCRATCH], a_fragments[step], b.at(step, chunk * CHUNK_N), step > 0);
            else
                wgmma_fp8(partials[chunk % SCRATCH], a.at(step), b.at(step, chunk * CHUNK_N), step > 0);
        }
        wgmma_commit();
        if (TURN && chunk % max(TURN, 1) == PASS) named_barrier_arrive(2 - warpgroup, 256);
    };
    start(0);
    const u32 row_scale = a_scales_of(ring) + 4 * (16 * warp + lane / 4);
    const float2 row_scales = {load_shared(row_scale), load_shared(row_scale + 4 * 8)};
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        const bool is_last = chunk == CHUNKS - 1;
        if (SCRATCH == 2 && !is_last) start(chunk + 1);
        ColumnScales column_scales(ring, chunk);
        if (SCRATCH == 2 && !is_last) wgmma_wait<1>(); else wgmma_wait<0>();
        pin(partials[chunk % SCRATCH]);
        constexpr bool IS_LATE = EARLY < ColumnScales::COUNT;
        if (IS_LATE) column_scales.load(EARLY, ColumnScales::COUNT);
        if (is_last && !IS_LATE) __syncwarp(), ring.release();
        add_scaled(sums + chunk * CHUNK_N / 2, partials[chunk % SCRATCH], row_scales, column_scales);
        pin(reinterpret_cast<Partial&>(sums[chunk * CHUNK_N / 2]));
        if (is_last && IS_LATE) __syncwarp(), ring.release();
        if (SCRATCH == 1 && !is_last) start(chunk + 1);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    fp8_gemm(const __grid_constant__ Operands operands, const __grid_constant__ Output output,
             const __grid_constant__ KBlocks k_blocks, int groups, int m, int n, const Scales a_scales,
             const Scales b_scales) {
    const int warp = warp_index();
    if (warp == MATH_WARPS) prefetch_tensor_map(operands.of_group[0].a), prefetch_tensor_map(operands.of_group[0].b);
    Ring::set_up(1 + 2 * 32);
    TileWalk walk(k_blocks, groups, m, n);
    if (warp >= MATH_WARPS) {
        shrink_registers<MATH_REGISTERS == 240 ? 24 : 40>();
        if (warp == MATH_WARPS + 1) load_scales<1, BLOCK_M, false>(walk, a_scales, m);
        else if (warp == MATH_WARPS + 2) load_scales<B_SCALE_ROWS, B_SCALES, true>(walk, b_scales, n);
        else if (warp == MATH_WARPS && elect_one()) load_operands(walk, operands, output);
    } else {
        grow_registers<MATH_REGISTERS>();
        Ring ring;
        if (TURN && warp >= 4) named_barrier_arrive(1, 256);
        for (Tile tile; walk.advance(tile);) {
            Accumulator sums = {};
            Partial partials[SCRATCH] = {};
#pragma unroll 1
            for (int k_block = 0; k_block < tile.k_blocks; ++k_block, ring.advance()) multiply_stage(sums, partials, ring, warp);
            output.write(sums, tile, m, n, warp, Ring::extra());
        }
        if (TURN && warp < 4) named_barrier_sync(1, 256);
        output.finish();
    }
}
