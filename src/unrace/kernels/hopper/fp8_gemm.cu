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

using Ring = StageRing<Writer::STAGING_BYTES + STAGES * SCALE_BYTES>;
using Partial = float[CHUNK_N / 2];

DEVICE u32 a_scales_of(const Ring& ring) { return ring.extra() + Writer::STAGING_BYTES + ring.stage * SCALE_BYTES; }
DEVICE u32 b_scales_of(const Ring& ring) { return a_scales_of(ring) + 4 * BLOCK_M; }

DEVICE void load_operands(TileWalk walk, Ring ring, const Operands& operands, const Output& output) {
#if STAGGER
    __nanosleep(blockIdx.x / CLUSTER_SIZE % 8 * STAGGER);
#endif
    for (Tile tile; walk.advance(tile);) {
        const Corner corner = walk.corner_of(tile);
#pragma unroll 1
        for (int k_block = 0; k_block < tile.k_blocks; ++k_block, ring.advance()) {
            ring.wait_until_empty();
            // The math warps read A with ldmatrix, and TMA overwrites it through the other proxy.
            if (PRODUCER_FENCE) fence_async_proxy();
            fill_stage<1>(ring, operands, tile.group, corner, k_block);
            output.prefetch(tile, corner, k_block);
        }
    }
    ring.drain();
}

// One warp copies one operand's scales with cp.async, which unlike TMA takes any strides.
template <int SCALE_ROWS, int COUNT, bool IS_B>
DEVICE void load_scales(TileWalk walk, Ring ring, const Scales& scales, int rows) {
    const int lane = lane_index();
    // Of each 16 columns, the four that one thread holds are put side by side.
    const int place = IS_B && SCALE_ROWS == 1 ? lane / 16 * 16 + lane % 8 / 2 * 4 + lane % 16 / 8 * 2 + lane % 2 : lane;
    for (Tile tile; walk.advance(tile);) {
        const Corner corner = walk.corner_of(tile);
        const int first = (IS_B ? corner.column : corner.row) / SCALE_ROWS + lane;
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

// The scales of this thread's two rows. Where a chunk has a single scale of B, that is multiplied in.
struct RowScales {
    float2 of_chunk[CHUNKS];

    // Waits for the stage.
    DEVICE RowScales(const Ring& ring, int warp) {
        ring.wait_until_full();
        const u32 first = a_scales_of(ring) + 4 * (16 * warp + lane_index() / 4);
        const float upper = load_shared(first), lower = load_shared(first + 4 * 8);
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk) {
            const float shared = B_SCALE_ROWS == 1 ? 1 : load_shared(b_scales_of(ring) + 4 * (chunk * CHUNK_N / B_SCALE_ROWS));
            of_chunk[chunk] = {upper * shared, lower * shared};
        }
    }
};

// B's scales for the columns of one chunk that this thread holds.
struct ColumnScales {
    static constexpr int COUNT = B_SCALE_ROWS == 1 ? CHUNK_N / 16 : 0;
    uint4 quads[CHUNK_N / 16];

    DEVICE void load(const Ring& ring, int chunk, int begin, int end) {
#pragma unroll
        for (int i = begin; i < min(end, COUNT); ++i) {
#if DIAG & 2
            if (i > 0) { quads[i] = quads[0]; continue; }
#endif
            quads[i] = load_shared_chunk(b_scales_of(ring) + 4 * chunk * CHUNK_N + 64 * i + lane_index() % 4 * 16);
        }
    }

    DEVICE float of(int i) const { return __uint_as_float((&quads[i / 8].x)[i / 4 % 2 * 2 + i % 2]); }
};

DEVICE void add_scaled(float* sums, const Partial& partial, float2 row_scales, const ColumnScales& column_scales) {
#pragma unroll
    for (int j = 0; j < CHUNK_N / 2; ++j) {
        constexpr int HALF = CHUNK_N / 4;
        const int i = ORDER == 0 ? j : ORDER == 1 ? j % HALF / 2 * 4 + j % 2 + j / HALF * 2 : ORDER == 2 ? j / 4 * 4 + j % 2 * 2 + j % 4 / 2 : j / 8 * 8 + j % 2 + j % 4 / 2 * 4 + j % 8 / 4 * 2;
        const float row_scale = i % 4 < 2 ? row_scales.x : row_scales.y;
        if constexpr (B_SCALE_ROWS == 1)
            sums[i] = FORM == 0 ? fmaf(partial[i] * row_scale, column_scales.of(i), sums[i]) : FORM == 1 ? fmaf(partial[i] * column_scales.of(i), row_scale, sums[i]) : fmaf(partial[i], row_scale * column_scales.of(i), sums[i]);
        else
            sums[i] = fmaf(partial[i], row_scale, sums[i]);
    }
}

// While the last chunk is in flight, waits for the next stage and reads its scales, if the tile goes on.
template <bool SENDS>
DEVICE void multiply_stage(Accumulator& sums, Partial (&partials)[SCRATCH], RowScales& scales, Ring& next, bool goes_on, Writer& writer, int warp) {
    const int lane = lane_index(), warpgroup = warp / 4;
    const Ring ring = next;
    next.advance();
    const StagedA a(ring.a() + warpgroup * 64 * ROW_BYTES);
    const StagedB b(ring.b());
    if (!AHEAD) scales = RowScales(ring, warp);
    const RowScales row_scales = scales;
    Fragment a_fragments[StagedA::STEPS];
    if (A_IN_REGISTERS) {
#pragma unroll
        for (int step = 0; step < StagedA::STEPS; ++step)
            load_fragment(a_fragments[step], ring.a() + 16 * warp * ROW_BYTES + swizzled(lane % 16, 2 * step + lane / 16));
    }
    const auto start = [&](int chunk) {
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
    };
    start(0);
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        const bool is_last = chunk == CHUNKS - 1;
        constexpr bool IS_LATE = EARLY < ColumnScales::COUNT;
        if (SCRATCH == 2 && !is_last) start(chunk + 1);
        ColumnScales column_scales;
        column_scales.load(ring, chunk, 0, EARLY);
        if (SENDS && chunk * CHUNK_N % 128 == 0) writer.send(chunk * CHUNK_N / 128);
        if (AHEAD && is_last && goes_on) scales = RowScales(next, warp);
        if (SCRATCH == 2 && !is_last) wgmma_wait<1>(); else wgmma_wait<0>();
        pin(partials[chunk % SCRATCH]);
        column_scales.load(ring, chunk, EARLY, ColumnScales::COUNT);
        if (is_last && !IS_LATE) __syncwarp(), ring.release();
        add_scaled(sums + chunk * CHUNK_N / 2, partials[chunk % SCRATCH], row_scales.of_chunk[chunk], column_scales);
        pin(reinterpret_cast<Partial&>(sums[chunk * CHUNK_N / 2]));
        if (is_last && IS_LATE) __syncwarp(), ring.release();
        if (SCRATCH == 1 && !is_last) start(chunk + 1);
    }
}

DEVICE void multiply_tile(Accumulator& sums, Ring& ring, int k_blocks, Writer& writer, int warp) {
    constexpr bool SENDS = Writer::PARTS > 0;
    if (!SENDS && k_blocks == 0) return;
    Partial partials[SCRATCH] = {};
    RowScales scales(ring, warp);
    if constexpr (SENDS) multiply_stage<true>(sums, partials, scales, ring, k_blocks > 1, writer, warp);
#pragma unroll 1
    for (int left = k_blocks - SENDS; left > 0; --left) multiply_stage<false>(sums, partials, scales, ring, left > 1, writer, warp);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    fp8_gemm(const __grid_constant__ Operands operands, const __grid_constant__ Output output,
             const __grid_constant__ Schedule schedule, int m, int n, const Scales a_scales,
             const Scales b_scales) {
    const int warp = warp_index();
    if (warp == MATH_WARPS) prefetch_tensor_map(operands.of_group[0].a), prefetch_tensor_map(operands.of_group[0].b);
    Ring ring = Ring::set_up(1 + 2 * 32);
    TileWalk walk(schedule);
    if (warp >= MATH_WARPS) {
        shrink_registers<MATH_REGISTERS == 240 ? 24 : 40>();
        if (warp == MATH_WARPS + 1) load_scales<1, BLOCK_M, false>(walk, ring, a_scales, m);
        else if (warp == MATH_WARPS + 2) load_scales<B_SCALE_ROWS, B_SCALES, true>(walk, ring, b_scales, n);
        else if (warp == MATH_WARPS && elect_one()) load_operands(walk, ring, operands, output);
    } else {
        grow_registers<MATH_REGISTERS>();
        Writer writer(output, walk, m, n, warp, ring.extra());
        for (Tile tile; walk.advance(tile);) {
            Accumulator sums = {};
            multiply_tile(sums, ring, tile.k_blocks, writer, warp);
            writer.take(sums, tile);
        }
        writer.finish();
    }
}
