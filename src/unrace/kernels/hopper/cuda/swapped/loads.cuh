// The warps that fill the ring of swapped_gemm.cu: one for each operand, and for FP8 one for the scales.
//
// With small tiles the rate at which one thread can issue copies sets the pace, so the loops decide nothing.
#pragma once

#include "swapped/ring.cuh"

// The way in of one operand's tile, of up to ROWS rows.
template <Layout LAYOUT, int ROWS, bool IS_WEIGHTS>
class Feed {
    static constexpr int PIECES = LAYOUT == MN_MAJOR ? ceil_div(ROWS, 64) : 1;
    static_assert(PIECES <= 2);
    const Problem& p;
    const Work& work;
    const TensorMap* maps;  // for a whole piece, and for a short one

    DEVICE bool is_shuffled() const { return IS_FP8 && IS_WEIGHTS && p.layout.is_shuffled; }
    DEVICE u32 first_block(const Ring& ring) const { return IS_WEIGHTS ? ring.weights() : ring.tokens(); }
    DEVICE u32 block_bytes(const Ring& ring) const { return IS_WEIGHTS ? ring.weight_block_bytes : TOKEN_BLOCK_BYTES; }

    DEVICE Piece piece(int i) const {
        const int height = PIECES > 1 ? 64 : IS_WEIGHTS ? p.tile_rows : TOKENS;
        return {IS_WEIGHTS ? p.weights : p.tokens, (IS_WEIGHTS ? work.first_row : work.first_token) + 64 * i, height};
    }

    template <bool IS_SHARED, bool IS_STREAMED>
    DEVICE void load_stages(Ring ring) const {
        const Piece first = piece(0), second = piece(1);
        const bool has_second = PIECES > 1 && uniform(second.fetched) > 0;
        const TensorMap &first_map = maps[uniform(first.is_short())], &second_map = maps[uniform(second.is_short())];
        const u32 bytes = uniform(ROW_BYTES * (first.fetched + (PIECES > 1 ? second.fetched : 0)));
        const u32 position = IS_SHARED ? uniform(work.sharer) : 0, step = IS_SHARED ? uniform(p.sharers) : 1;
        const u32 peers = IS_SHARED ? uniform(((1 << p.sharers) - 1) << work.first_sharers_rank) : 0;
        const u32 row = uniform(is_shuffled() ? first.row / 16 : first.row);
        const u32 x_step = uniform(is_shuffled() ? 0 : BLOCK_K), z_step = uniform(is_shuffled() ? BLOCK_K / 16 : 0);
        const int blocks = uniform(work.blocks), skipped = uniform(work.first_block);
        const auto copy = [&](u32 target, const TensorMap& map, int x, int y, int z) {
            if constexpr (IS_SHARED)
                tma_multicast(target, map, x, y, z, ring.full(), peers);
            else
                tma_load<IS_STREAMED>(target, map, x, y, z, ring.full());
        };
        if (!elect_one()) return;
#pragma unroll 1
        for (int done = 0; done < blocks; done += STAGE_BLOCKS, ring.advance()) {
            const int count = min(STAGE_BLOCKS, blocks - done);
            if (done >= STAGE_BLOCKS * ring.stages) mbarrier_wait(ring.empty(), ring.parity ^ 1);
            mbarrier_arrive_expecting(ring.full(), count * bytes);
#pragma unroll
            for (int turn = 0; turn < STAGE_BLOCKS >> IS_SHARED; ++turn) {
                const int i = position + turn * step, block = skipped + done + i;
                if (i >= count) break;
                const u32 target = first_block(ring) + i * block_bytes(ring);
                if constexpr (LAYOUT == MN_MAJOR) {
                    copy(target, first_map, row, block * BLOCK_K, 0);
                    if (has_second) copy(target + 64 * ROW_BYTES, second_map, row + 64, block * BLOCK_K, 0);
                } else if constexpr (IS_FP8 && IS_WEIGHTS) {
                    copy(target, first_map, block * x_step, row, block * z_step);
                } else {
                    copy(target, first_map, block * BLOCK_K, row, 0);
                }
            }
        }
    }

public:
    DEVICE Feed(const Maps& maps, const Problem& p, const Work& work)
        : p(p), work(work), maps(IS_WEIGHTS ? &maps.weights : &maps.tokens) {}

    DEVICE bool is_short() const { return piece(PIECES - 1).is_short(); }
    DEVICE void prefetch_map() const { prefetch_tensor_map(maps[piece(0).is_short()]); }

    // Called by the operand's warp.
    DEVICE void load(const Ring& ring) const {
        if constexpr (IS_WEIGHTS)
            p.layout.is_streamed ? load_stages<false, true>(ring) : load_stages<false, false>(ring);
        else
            STAGE_BLOCKS > 1 && p.multicasts() ? load_stages<true, false>(ring) : load_stages<false, false>(ring);
    }

    // Zeroes the rows that are not fetched, in the ring's first `stages` stages.
    DEVICE void clear_rest(const Ring& ring, int stages) const {
#pragma unroll
        for (int i = 0; i < PIECES; ++i) {
            for_chunks(piece(i).fetched, piece(i).height, LAYOUT, piece(i).height, MATH_THREADS, [&](u32 offset) {
                u32 address = first_block(ring) + i * 64 * ROW_BYTES + offset;
#pragma unroll 1
                for (int stage = 0; stage < stages; ++stage, address += ring.stage_bytes)
                    for (int block = 0; block < STAGE_BLOCKS; ++block)
                        clear_shared_chunk(address + block * block_bytes(ring));
            });
        }
    }

    // Zeroes the other rows too, in this stage's blocks from `first` on.
    DEVICE void clear_blocks(const Ring& ring, int first) const {
#pragma unroll
        for (int i = 0; i < PIECES; ++i) {
            for_chunks(0, piece(i).fetched, LAYOUT, piece(i).height, MATH_THREADS, [&](u32 offset) {
                const u32 address = first_block(ring) + i * 64 * ROW_BYTES + offset;
                for (int block = 1; block < STAGE_BLOCKS; ++block)
                    if (block >= first) clear_shared_chunk(address + block * block_bytes(ring));
            });
        }
    }
};

using WeightFeed = Feed<WEIGHT_LAYOUT, 64 * WARPGROUPS, true>;
using TokenFeed = Feed<TOKEN_LAYOUT, TOKENS, false>;

// The math warps, at the very start: DRAM can be asked for the first block sooner than TMA gets to them.
DEVICE void prefetch_first_block(const Problem& p, const Work& work) {
    constexpr int ROWS = 64 * WARPGROUPS;
    if (IS_FP8 && p.layout.is_shuffled)
        p.weight_lines.prefetch<SHUFFLED, ROWS, MATH_THREADS>(work.first_row, p.tile_rows, 0, threadIdx.x);
    else
        p.weight_lines.prefetch<WEIGHT_LAYOUT, ROWS, MATH_THREADS>(work.first_row, p.tile_rows, work.first_block,
                                                                   threadIdx.x);
    p.token_lines.prefetch<TOKEN_LAYOUT, TOKENS, MATH_THREADS>(work.first_token, TOKENS, work.first_block,
                                                               MATH_THREADS - 1 - threadIdx.x);
}

// The math warps, while the first loads are on their way: zeroes what the ring's first round leaves unwritten.
DEVICE void clear_missing_rows(const WeightFeed& weights, const TokenFeed& tokens, const Work& work, Ring ring) {
    const int stages = min(work.turns, int(ring.stages));
    const bool ends_early = work.blocks < stages * STAGE_BLOCKS;
    if (!weights.is_short() && !tokens.is_short() && !ends_early) return;
    weights.clear_rest(ring, stages), tokens.clear_rest(ring, stages);
    if (ends_early) {
        ring.stage = stages - 1;
        weights.clear_blocks(ring, work.blocks % STAGE_BLOCKS), tokens.clear_blocks(ring, work.blocks % STAGE_BLOCKS);
    }
    fence_async_proxy();
    named_barrier_sync(1, MATH_THREADS);
}

// One lane's scales of an operand: the same row's, in every stage. Those that do not exist are zero.
class ScaleStream {
    const float *first, *source;
    i64 step;
    int blocks_left;

public:
    ScaleStream() = default;

    DEVICE ScaleStream(const Scales& scales, int row, int block, int k_blocks)
        : first(scales.values),
          source(first + row * scales.row_stride + block * scales.k_block_stride),
          step(STAGE_BLOCKS * scales.k_block_stride),
          blocks_left(row < scales.rows ? k_blocks - block : 0) {}

    DEVICE void copy_next(u32 target) {
        copy_float_or_zero_async(target, blocks_left > 0 ? source : first, blocks_left > 0);
        source += step, blocks_left -= STAGE_BLOCKS;
    }
};

// The scales warp uses cp.async, which unlike TMA takes any strides. A tile of weights lies under one scale.
DEVICE void load_scales(const Scales& of_tokens, const Scales& of_weights, const Problem& p, const Work& work,
                        Ring ring) {
    constexpr int COPIES = STAGE_BLOCKS * TOKENS / 32;
    static_assert(!IS_FP8 || 32 * COPIES == STAGE_BLOCKS * TOKENS);
    const u32 lane = lane_index();
    ScaleStream weights(of_weights, work.first_row / 128, lane, p.k_blocks), tokens[COPIES];
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
        const u32 place = 32 * i + lane;
        tokens[i] = {of_tokens, work.first_token + int(place % TOKENS), int(place / TOKENS), p.k_blocks};
    }
#pragma unroll 1
    for (int turn = 0; turn < work.turns; ++turn, ring.advance()) {
        if (turn >= ring.stages) mbarrier_wait(ring.empty(), ring.parity ^ 1);
#pragma unroll
        for (int i = 0; i < COPIES; ++i) tokens[i].copy_next(ring.scales() + 4 * (32 * i + lane));
        if (lane < STAGE_BLOCKS) weights.copy_next(ring.weight_scales() + 4 * lane);
        mbarrier_arrive_after_copies(ring.full());
    }
    wait_for_copies();
}
