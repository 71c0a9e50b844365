// `matmul` and the block-scale GEMM for few tokens (rows of a), or too few tiles to fill the GPU. A CTA has one tile.
//
// The operands swap roles. The weights are wgmma's left operand, which always has 64 rows, and the tokens its right,
// which can have as few as 8. The products, and the order in which they are added, are those of the persistent kernels.
//
// Set by the host: TOKENS, WARPGROUPS, STAGE_BLOCKS, CTAS_PER_SM, IS_FP8, IS_FP16, WEIGHT_LAYOUT and TOKEN_LAYOUT.
#include "swapped/loads.cuh"

using Sums = float[TOKENS / 2];

constexpr int MAX_SPLITS = 8;

// A warpgroup's way through a stage. Offsets are counted as descriptors count them, in 16 bytes.
class Operands {
    Descriptor weights;
    u32 weight_block, weight_step;

public:
    DEVICE Operands(const WeightLayout& layout, const Ring& ring, int warp)
        : weights(ring.base + warp / 4 * layout.warpgroup_bytes, layout.leading_bytes, layout.stride_bytes,
                  layout.swizzle),
          weight_block(ring.weight_block_bytes / 16),
          weight_step(IS_FP8 ? uniform(layout.step_bytes / 16) : WEIGHT_LAYOUT == MN_MAJOR ? ROW_BYTES : 2) {
        weights.low = uniform(weights.low), weights.high = uniform(weights.high);
    }

    DEVICE void start_block(Sums& sums, const Ring& ring, int block, bool accumulates) const {
        const StagedOperand<TOKEN_LAYOUT, TOKENS> tokens(ring.tokens());
        const u32 first = weights.low + ring.stage * (ring.stage_bytes / 16) + block * weight_block;
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            const u64 left = u64(weights.high) << 32 | (first + step * weight_step);
            const u64 right = tokens.at(step, block * TOKENS);
            const bool adds = accumulates || step > 0;
            if constexpr (IS_FP8)
                wgmma_fp8(sums, left, right, adds);
            else
                wgmma_half<WEIGHT_LAYOUT == MN_MAJOR, TOKEN_LAYOUT == MN_MAJOR>(sums, left, right, adds);
        }
    }
};

#if IS_FP8

// The weights' scale times that of each token that this thread holds.
struct Factors {
    float2 of_pair[TOKENS / 8];

    DEVICE void read(const Ring& ring, int block) {
        const float weights = load_shared(ring.weight_scales() + 4 * block);
#pragma unroll
        for (int i = 0; i < TOKENS / 8; ++i) {
            const float2 tokens = load_shared_pair(ring.scales() + 4 * (block * TOKENS + 8 * i + lane_index() % 4 * 2));
            of_pair[i] = {tokens.x * weights, tokens.y * weights};
        }
    }
};

// The products of half a stage. The halves take turns: one is scaled and added while the other is in flight.
struct Half {
    static constexpr int BLOCKS = STAGE_BLOCKS / 2;
    Sums partials[BLOCKS];

    DEVICE void start(const Operands& operands, const Ring& ring, int first_block) {
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < BLOCKS; ++i) operands.start_block(partials[i], ring, first_block + i, false);
        wgmma_commit();
    }

    // A block past the end of K has factors of zero. Its operands are zero, or an earlier block's of the same rows.
    template <int PENDING>
    DEVICE void finish(Sums& totals, const Ring& ring, int first_block) {
        Factors factors[BLOCKS];
#pragma unroll
        for (int i = 0; i < BLOCKS; ++i) factors[i].read(ring, first_block + i);
        wgmma_wait<PENDING>();
#pragma unroll
        for (int i = 0; i < BLOCKS; ++i) {
            pin(partials[i]);
#pragma unroll
            for (int j = 0; j < TOKENS / 2; ++j)
                totals[j] = fmaf(partials[i][j], (&factors[i].of_pair[j / 4].x)[j % 2], totals[j]);
        }
        pin(totals);
    }
};

// ptxas lets no product stay in flight from one pass of a loop to the next, so a pass takes several stages.
template <int STAGES>
DEVICE void multiply_stages(Sums& totals, Ring& ring, const Operands& operands, const Releaser& releaser, int turn) {
    Half early, late;
    mbarrier_wait(ring.full(), ring.parity);
    early.start(operands, ring, 0);
#pragma unroll
    for (int i = 0; i < STAGES; ++i) {
        const Ring current = ring;
        ring.advance();
        late.start(operands, current, Half::BLOCKS);
        early.finish<1>(totals, current, 0);
        if (i + 1 < STAGES) {
            mbarrier_wait(ring.full(), ring.parity);
            early.start(operands, ring, 0);
            late.finish<1>(totals, current, Half::BLOCKS);
        } else {
            late.finish<0>(totals, current, Half::BLOCKS);
        }
        __syncwarp();
        releaser.release(current.empty(), turn + i);
    }
}

DEVICE void multiply(Sums& totals, const Problem& p, Ring ring, const Work& work, int warp) {
    constexpr int PASS_STAGES = 8 / STAGE_BLOCKS;
    const Operands operands(p.layout, ring, warp);
    const Releaser releaser(p, work);
    const int turns = uniform(work.turns);
    int turn = 0;
#pragma unroll 1
    for (; turn + PASS_STAGES <= turns; turn += PASS_STAGES)
        multiply_stages<PASS_STAGES>(totals, ring, operands, releaser, turn);
#pragma unroll 1
    for (; turn < turns; ++turn) multiply_stages<1>(totals, ring, operands, releaser, turn);
}

#else

// One stage's wgmmas stay in flight while the next stage's are issued, so a stage is released one turn late.
DEVICE void sum_segment(Sums& sums, Ring& ring, const Operands& operands, const Releaser& releaser, int first_turn,
                        int blocks) {
    const int whole_turns = u32(blocks) / STAGE_BLOCKS, spare_blocks = u32(blocks) % STAGE_BLOCKS;
    u32 previous = 0;
    pin(sums);
#pragma unroll 1
    for (int turn = 0; turn < whole_turns; ++turn, ring.advance()) {
        mbarrier_wait(ring.full(), ring.parity);
        wgmma_fence();
#pragma unroll
        for (int block = 0; block < STAGE_BLOCKS; ++block) operands.start_block(sums, ring, block, turn + block > 0);
        wgmma_commit();
        wgmma_wait<1>();
        if (turn > 0) releaser.release(previous, first_turn + turn - 1);
        previous = ring.empty();
    }
    if (spare_blocks > 0) mbarrier_wait(ring.full(), ring.parity);
#pragma unroll 1
    for (int block = 0; block < spare_blocks; ++block) {
        wgmma_fence();
        operands.start_block(sums, ring, block, whole_turns + block > 0);
        wgmma_commit();
    }
    wgmma_wait<0>();
    pin(sums);
    if (whole_turns > 0) releaser.release(previous, first_turn + whole_turns - 1);
}

// Each segment of K is summed from zero, and then added to those before it.
DEVICE void multiply(Sums& totals, const Problem& p, Ring ring, const Work& work, int warp) {
    const Operands operands(p.layout, ring, warp);
    const Releaser releaser(p, work);
    Sums sums = {};
#pragma unroll 1
    for (u32 first = 0; first < work.blocks; first += p.segment_blocks) {
        const int blocks = uniform(min(p.segment_blocks, int(work.blocks - first)));
        sum_segment(sums, ring, operands, releaser, first / STAGE_BLOCKS, blocks);
#pragma unroll
        for (int i = 0; i < TOKENS / 2; ++i) totals[i] += sums[i];
    }
}

#endif

// Results go through shared memory, over the ring, so that each token's leave side by side, 8 to a thread.
DEVICE void store_tile(const Sums& totals, const Problem& p, const Work& work, u32 tile, int warp) {
    constexpr int CHUNKS = 8 * WARPGROUPS, BANDS = ceil_div(TOKENS, 16);  // of 16 tokens
    constexpr int PITCH_BYTES = 16 * (CHUNKS + 1);  // The spare chunk keeps a warp's rows in different banks.
    const int lane = lane_index(), token = threadIdx.x / CHUNKS, row = threadIdx.x % CHUNKS * 8;
    unsigned short* target = work.result(p, token, row);
    named_barrier_sync(1, MATH_THREADS);
#pragma unroll
    for (int band = 0; band < BANDS; ++band) {
        Fragment fragment = {};
#pragma unroll
        for (int i = 0; i < (TOKENS < 16 ? 2 : 4); ++i)
            fragment[i] = pack_halves(totals[8 * band + 2 * i], totals[8 * band + 2 * i + 1]);
        const u32 line = tile + (16 * band + lane / 16 * 8 + lane % 8) * PITCH_BYTES;
        store_fragment_transposed(line + 32 * warp + lane / 8 % 2 * 16, fragment);
    }
    named_barrier_sync(1, MATH_THREADS);
    if (row >= work.rows) return;
    const u32 first_chunk = tile + token * PITCH_BYTES + 2 * row;
    const auto chunk_of = [&](int band) { return load_shared_chunk(first_chunk + 16 * band * PITCH_BYTES); };
    const i64 band_stride = 16 * i64(p.weights.rows);
    if (p.weights.rows % 8 == 0) {
        uint4 chunks[BANDS];
#pragma unroll
        for (int band = 0; band < BANDS; ++band) chunks[band] = chunk_of(band);
#pragma unroll
        for (int band = 0; band < BANDS; ++band, target += band_stride)
            if (16 * band + token < work.tokens) *reinterpret_cast<uint4*>(target) = chunks[band];
        return;
    }
#pragma unroll 1
    for (int band = 0; 16 * band + token < work.tokens; ++band, target += band_stride) {
        const uint4 chunk = chunk_of(band);
#pragma unroll
        for (int i = 0; i < 8; ++i)
            if (row + i < work.rows) target[i] = (&chunk.x)[i / 2] >> i % 2 * 16;
    }
}

// The CTAs of a split own the patches in turn. Every CTA sends each patch to a place of its own in the owner's inbox.
DEVICE void send_patches(const Sums& totals, const Problem& p, const Ring& ring, const Work& work, int warp) {
#pragma unroll
    for (int i = 0; i < TOKENS / 8; ++i) {
        const int patch = i * MATH_WARPS + warp, first_place = p.by_splits.divide(patch) * p.splits;
        const int rank = (patch - first_place) * p.sharers + work.sharer;
        const u32 target = ring.inbox() + (first_place + blockIdx.z) * PATCH_BYTES + 16 * lane_index();
        store_quad_async(target, rank, totals + 4 * i, ring.inbox_full());
    }
}

// Adds up the segments in their order along K.
DEVICE void add_and_store_patches(const Problem& p, const Ring& ring, const Work& work, int warp) {
    const int lane = lane_index();
    mbarrier_wait_for_cluster(ring.inbox_full(), 0);
#pragma unroll 1
    for (int first_place = warp * p.splits; first_place + blockIdx.z < PATCHES; first_place += MATH_WARPS * p.splits) {
        const u32 first = ring.inbox() + first_place * PATCH_BYTES + 16 * lane;
        const float4 sum = add_quads<MAX_SPLITS>(first, p.splits, PATCH_BYTES);
        const u32 patch = first_place + blockIdx.z;
        const int token = patch / MATH_WARPS * 8 + lane % 4 * 2, row = patch % MATH_WARPS * 16 + lane / 4;
        unsigned short* const corner = work.result(p, token, row);
#pragma unroll
        for (int i = 0; i < 4; ++i)
            if (token + i % 2 < work.tokens && row + i / 2 * 8 < work.rows)
                (i % 2 ? corner + p.weights.rows : corner)[i / 2 * 8] = pack_halves((&sum.x)[i], 0);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
#if IS_FP8
    swapped_gemm(const __grid_constant__ Maps maps, const __grid_constant__ Problem p, const Scales token_scales,
                 const Scales weight_scales) {
#else
    swapped_gemm(const __grid_constant__ Maps maps, const __grid_constant__ Problem p) {
#endif
    const int warp = warp_index();
    const Work work(p);
    const WeightFeed weights(maps, p, work);
    const TokenFeed tokens(maps, p, work);
    if (threadIdx.x == 32 * WEIGHTS_WARP) weights.prefetch_map();
    if (threadIdx.x == 32 * TOKENS_WARP) tokens.prefetch_map();
    const Ring ring(p);
    ring.set_up(p, warp, [&] { prefetch_first_block(p, work); });
    if (warp >= MATH_WARPS) {
        if (warp == WEIGHTS_WARP) weights.load(ring);
        if (warp == TOKENS_WARP) tokens.load(ring);
#if IS_FP8
        if (warp == SCALES_WARP) load_scales(token_scales, weight_scales, p, work, ring);
#endif
        if (p.is_split() && !p.multicasts()) __syncwarp(), cluster_wait();
        return;
    }
    clear_missing_rows(weights, tokens, work, ring);
    Sums totals = {};
    multiply(totals, p, ring, work, warp);
    if (p.is_split()) {
        if (!p.multicasts()) cluster_wait();
        send_patches(totals, p, ring, work, warp);
        add_and_store_patches(p, ring, work, warp);
    } else {
        store_tile(totals, p, work, ring.base, warp);
    }
}
