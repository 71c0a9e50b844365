// What a CTA of swapped_gemm.cu works on, and the ring of stages that feeds it.
//
// A stage is STAGE_BLOCKS K blocks of the weights, then as many of the tokens. A tile of weights may be shorter than
// the 64 rows that a warpgroup multiplies. The rows after it then come from the same stage, and their results are
// dropped. The last stage may have fewer blocks.
//
// Grid: (tiles of tokens, tiles of weights, splits of K). The `sharers` of a tile of tokens take its K blocks in turn
// and multicast them. Each sends a part of every whole stage, so none can get a round ahead of another.
// Shared memory: the stages, each stage's scales, the barriers, and with splits the inbox.
#pragma once

#include "common/pieces.cuh"

constexpr int MATH_WARPS = 4 * WARPGROUPS, MATH_THREADS = 32 * MATH_WARPS;
enum Mover { WEIGHTS_WARP = MATH_WARPS, TOKENS_WARP, SCALES_WARP };
constexpr int MOVER_WARPS = 2 + IS_FP8, THREADS = 32 * (MATH_WARPS + MOVER_WARPS);
constexpr int BLOCK_K = IS_FP8 ? ROW_BYTES : ROW_BYTES / 2;
constexpr int TOKEN_BLOCK_BYTES = TOKENS * ROW_BYTES;
constexpr int SCALE_BYTES = IS_FP8 ? 4 * (STAGE_BLOCKS * TOKENS + 4) : 0;  // The tokens', then the weights'.
constexpr int PATCHES = TOKENS / 8 * MATH_WARPS, PATCH_BYTES = 16 * 32;  // A patch is a warp's results for 8 tokens.
static_assert(STAGE_BLOCKS <= 4);

struct Maps {
    TensorMap weights, weights_at_edge, tokens, tokens_at_edge;
};

// How wgmma finds its way in a block of weights.
struct WeightLayout {
    u32 leading_bytes, stride_bytes, swizzle, step_bytes, warpgroup_bytes;
    int is_shuffled, is_streamed;
};

// A cluster is 1 by `sharers` by `splits` CTAs.
struct Problem {
    unsigned short* d;
    Divisor by_splits;
    Lines token_lines, weight_lines;
    Extent tokens, weights;
    int k_blocks, segment_blocks, tile_rows, stages, sharers, splits;
    WeightLayout layout;

    DEVICE bool is_split() const { return !IS_FP8 && splits > 1; }
    DEVICE bool multicasts() const { return !IS_FP8 && sharers > 1; }
};

// What this CTA works on. With splits it has one segment of K, and without, all of them.
// A turn is one stage's worth.
struct Work {
    int first_token, first_row, tokens, rows, first_block, blocks, turns, sharer, first_sharers_rank;

    DEVICE explicit Work(const Problem& p)
        : first_token(blockIdx.x * TOKENS),
          first_row(blockIdx.y * p.tile_rows),
          tokens(min(TOKENS, p.tokens.rows - first_token)),
          rows(min(p.tile_rows, p.weights.rows - first_row)),
          first_block(blockIdx.z * p.segment_blocks),
          blocks(p.is_split() ? min(p.segment_blocks, p.k_blocks - first_block) : p.k_blocks),
          turns(u32(blocks + STAGE_BLOCKS - 1) / STAGE_BLOCKS),
          sharer(blockIdx.y & (p.sharers - 1)),
          first_sharers_rank(blockIdx.z * p.sharers) {}

    DEVICE unsigned short* result(const Problem& p, int token, int row) const {
        return p.d + i64(first_token + token) * p.weights.rows + first_row + row;
    }
};

// One thread's position in the ring. A whole warp makes it, so that its sizes stay in uniform registers.
struct Ring {
    u32 base, stages, stage_bytes, weight_block_bytes, first_barrier;
    u32 stage = 0, parity = 0;

    DEVICE explicit Ring(const Problem& p)
        : base(shared_base()),
          stages(uniform(p.stages)),
          stage_bytes(uniform(STAGE_BLOCKS * (p.tile_rows * ROW_BYTES + TOKEN_BLOCK_BYTES))),
          weight_block_bytes(uniform(p.tile_rows * ROW_BYTES)),
          first_barrier(uniform(base + stages * (stage_bytes + SCALE_BYTES))) {}

    DEVICE u32 weights() const { return base + stage * stage_bytes; }
    DEVICE u32 tokens() const { return weights() + STAGE_BLOCKS * weight_block_bytes; }
    DEVICE u32 scales() const { return first_barrier - (stage + 1) * SCALE_BYTES; }
    DEVICE u32 weight_scales() const { return scales() + 4 * STAGE_BLOCKS * TOKENS; }
    DEVICE u32 full() const { return first_barrier + stage * 16; }
    DEVICE u32 empty() const { return full() + 8; }
    DEVICE u32 inbox_full() const { return first_barrier + stages * 16; }
    DEVICE u32 inbox() const { return inbox_full() + 16; }

    DEVICE void advance() {
        if (++stage == stages) stage = 0, parity ^= 1;
    }

    // Called by the whole CTA, before anything else. The movers set up the barriers, and wait for no math warp, as
    // those call `meanwhile`. Splits with no multicast wait for their cluster only at the end.
    template <class Task>
    DEVICE void set_up(const Problem& p, int warp, Task meanwhile) const {
        const bool is_mover = warp >= MATH_WARPS;
        if (is_mover && elect_one()) {  // The lanes of one warp would take turns.
#pragma unroll 1
            for (int i = warp - MATH_WARPS; i < stages; i += MOVER_WARPS) {
                mbarrier_init(full() + 16 * i, 2 + 32 * IS_FP8);
                mbarrier_init(empty() + 16 * i, MATH_WARPS * p.sharers);
            }
            if (p.is_split() && warp == TOKENS_WARP) mbarrier_init(inbox_full(), 1);
            fence_mbarrier_init();
        }
        __syncwarp();
        if (p.is_split() || p.multicasts()) cluster_arrive_relaxed();
        if (!is_mover) meanwhile();
        __syncwarp();
        if (p.multicasts())
            cluster_wait();
        else if (is_mover)
            named_barrier_arrive(2, THREADS), named_barrier_sync(3, 32 * MOVER_WARPS);
        else
            named_barrier_sync(2, THREADS);
        if (p.is_split() && threadIdx.x == 0) {
            const int own_patches = p.by_splits.divide(PATCHES + p.splits - 1 - blockIdx.z);
            mbarrier_arrive_expecting(inbox_full(), own_patches * p.splits * PATCH_BYTES);
        }
    }
};

// A math warp tells each CTA that loads for it, through one lane, that it has read a stage.
class Releaser {
    int rank, last_turn;

public:
    // Nothing waits for the last round, so no CTA is owed an arrival when it exits.
    DEVICE Releaser(const Problem& p, const Work& work)
        : rank(work.first_sharers_rank + fresh_lane_index()),
          last_turn(lane_index() < p.sharers ? work.turns - p.stages : 0) {}

    DEVICE void release(u32 empty, int turn) const {
        if (turn < last_turn) mbarrier_arrive_in_cta(empty, rank);
    }
};
