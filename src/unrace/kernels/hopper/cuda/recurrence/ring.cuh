// What a CTA of delta_rule.cu works on, and the ring of stages that brings it one chunk of tokens after another.
//
// Each stage has a loading warp of its own, so that one chunk's gates are fetched while others wait. A stage's w is
// released half a step before the rest. If PAIRED, a cluster of two CTAs shares k and w by multicast, and the CTAs of
// a sequence keep in step.
// Shared memory: two outboxes for each warpgroup, the stages, each stage's decays, the barriers.
#pragma once

#include "common/wgmma.cuh"

constexpr int MATH_WARPS = 4 * WARPGROUPS;
constexpr int SLAB_BYTES = CHUNK * 128;  // 64 features of each token
constexpr int KEY_SLABS = KEY_DIM / 64;  // TMA pads shorter keys with zeros, and clips h.
constexpr int STAGE_BYTES = (2 * KEY_SLABS + WARPGROUPS) * SLAB_BYTES;
constexpr int STATE_BYTES = KEY_DIM * 128, OUTBOX_BYTES = STATE_BYTES + SLAB_BYTES;
constexpr int DECAY_BYTES = 4 * (CHUNK + KEY_DIM);  // One for each token, then one for each row of the state.
constexpr int PROGRESS_STRIDE = 64, MAX_POLLS = 16;
static_assert(!PAIRED || KEY_SLABS % 2 == 0);

// The first four run over (feature, head, token); h over a state's two dimensions, and then (chunk, head).
struct Maps {
    TensorMap k, w, u, v_new, h;
};

enum GateType { FP32_GATES, FP16_GATES, BF16_GATES };

// Fetching is apart from converting, so that several fetches can be in flight.
struct Gates {
    const void* values;
    int type;

    DEVICE u32 fetch(i64 index) const {
        if (!values) return 0;
        return type == FP32_GATES ? __ldg(static_cast<const u32*>(values) + index)
                                  : __ldg(static_cast<const unsigned short*>(values) + index);
    }

    DEVICE float convert(u32 bits) const {
        float widened;
        asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, low; }" : "=f"(widened) : "r"(bits));
        return type == FP16_GATES ? widened : __uint_as_float(type == BF16_GATES ? bits << 16 : bits);
    }
};

struct Problem {
    const float* initial_state;
    float* final_state;
    unsigned short* v_new;
    int* progress;      // If PAIRED: for each sequence, the chunks that its CTAs have begun to load. Starts at zero.
    const int* bounds;  // cu_seqlens, `bound_words` apart; or null if every sequence has `length` tokens.
    Gates g, gk;
    int bound_words, sequences, length, heads, heads_per_key, key_dim, value_dim, is_value_major, stages, prefetches;

    // Wrong bounds never lead outside the tensors.
    DEVICE int bound(int index) const { return min(max(__ldg(bounds + index * bound_words), 0), length); }
};

// The sequence whose turn it is. Of each 32 the longest go first, so that none is left running alone at the end.
DEVICE int sequence_at(const Problem& p, int turn) {
    const int lane = lane_index(), first = turn & ~31, count = min(32, p.sequences - first);
    const int length = lane < count ? p.bound(first + lane + 1) - p.bound(first + lane) : 0;
    int earlier = 0;
#pragma unroll 4
    for (int i = 0; i < count; ++i) earlier += __shfl_sync(~0u, length, i) + (i < lane) > length;
    return first + __ffs(__ballot_sync(~0u, lane < count && earlier == turn - first)) - 1;
}

// What this CTA works on. Grid: one CTA for each (sequence, head, block of columns).
struct Work {
    u32 base = shared_base();
    int sequence, state_index, head, first_column, first_token, first_chunk, length, chunks;

    DEVICE explicit Work(const Problem& p) {
        const u32 blocks = ceil_div(p.value_dim, 64 * WARPGROUPS);
        const u32 turn = blockIdx.x / blocks;
        first_column = blockIdx.x % blocks * 64 * WARPGROUPS;
        head = turn % p.heads, sequence = turn / p.heads;
        if (p.bounds) {
            sequence = sequence_at(p, sequence);
            int earlier = 0;
#pragma unroll 1
            for (int i = lane_index(); i < sequence; i += 32)
                earlier += ceil_div(max(p.bound(i + 1) - p.bound(i), 0), CHUNK);
            first_chunk = __reduce_add_sync(~0u, earlier);
            first_token = p.bound(sequence), length = max(p.bound(sequence + 1) - first_token, 0);
        } else {
            length = p.length, first_token = sequence * length, first_chunk = sequence * ceil_div(length, CHUNK);
        }
        state_index = sequence * p.heads + head;
        first_token = uniform(first_token), length = uniform(length);
        chunks = ceil_div(length, CHUNK);
    }

    DEVICE int token_of(int chunk) const { return first_token + chunk * CHUNK; }
    DEVICE int tokens_in(int chunk) const { return min(CHUNK, length - chunk * CHUNK); }
};

struct Stage {
    u32 w, k, u, decays, full, w_empty, empty;

    DEVICE Stage(const Problem& p, const Work& work, int index) {
        const u32 first = work.base + 2 * WARPGROUPS * OUTBOX_BYTES;
        w = first + index * STAGE_BYTES, k = w + KEY_SLABS * SLAB_BYTES, u = k + KEY_SLABS * SLAB_BYTES;
        decays = first + p.stages * STAGE_BYTES + index * DECAY_BYTES;
        full = first + p.stages * (STAGE_BYTES + DECAY_BYTES) + index * 24, w_empty = full + 8, empty = full + 16;
    }

    DEVICE u32 row_decays() const { return decays + 4 * CHUNK; }
};

// Called by each math warp.
DEVICE void release(u32 barrier) {
    if (lane_index() <= PAIRED) PAIRED ? mbarrier_arrive_in_cta(barrier, lane_index()) : mbarrier_arrive(barrier);
}

// A token's heads lie side by side, and DRAM is faster if they are fetched together than if their CTAs drift apart.
// So a CTA that is ahead of its sequence's average pauses. This orders nothing, and the pause is bounded.
DEVICE void keep_in_step(const Problem& p, const Work& work, int chunk) {
    const int ctas = p.heads * ceil_div(p.value_dim, 64 * WARPGROUPS);
    if (lane_index() == 0) {
        increment_relaxed(p.progress + work.sequence * PROGRESS_STRIDE);
#pragma unroll 1
        for (int i = 0; i < MAX_POLLS && load_relaxed(p.progress + work.sequence * PROGRESS_STRIDE) < chunk * ctas;)
            ++i;
    }
    __syncwarp();
}

// A chunk of k or w. Each CTA of a pair fetches half of its slabs for both.
DEVICE void load_keys(u32 target, const TensorMap& map, int head, int token, u32 barrier) {
#pragma unroll
    for (int i = 0; i < KEY_SLABS >> PAIRED; ++i) {
        const int slab = PAIRED ? 2 * i + blockIdx.x % 2 : i;
        if (PAIRED)
            tma_multicast(target + slab * SLAB_BYTES, map, 64 * slab, head, token, barrier, 0b11);
        else
            tma_load(target + slab * SLAB_BYTES, map, 64 * slab, head, token, barrier);
    }
}

// Of each 16 decays, the four that one math thread needs are put side by side.
DEVICE int place_of_decay(int index) { return index / 16 * 16 + index % 8 / 2 * 4 + index % 16 / 8 * 2 + index % 2; }

// One lane's share of a chunk's gates: of g for its tokens, and of g and gk for the last of them.
class ChunkGates {
    u32 of_tokens[ceil_div(CHUNK, 32)], of_rows[KEY_DIM / 32], last;

public:
    DEVICE ChunkGates(const Problem& p, const Work& work, int chunk) {
        const int lane = lane_index(), last_token = work.tokens_in(chunk) - 1;
        const auto slot = [&](int i) { return i64(work.token_of(chunk) + min(i, last_token)) * p.heads + work.head; };
#pragma unroll
        for (int i = 0; i < CHUNK; i += 32) of_tokens[i / 32] = p.g.fetch(slot(i + lane));
        last = p.g.fetch(slot(last_token));
#pragma unroll
        for (int i = 0; i < KEY_DIM; i += 32)
            of_rows[i / 32] = p.gk.fetch(slot(last_token) * p.key_dim + min(i + lane, p.key_dim - 1));
    }

    DEVICE void store_decays(const Problem& p, const Stage& stage) const {
        const int lane = lane_index(), place = place_of_decay(lane);
        const float final = p.g.convert(last), state_decay = exp2f(final);
#pragma unroll
        for (int i = 0; i < CHUNK; i += 32)
            if (lane < CHUNK)
                store_shared(stage.decays + 4 * (i + place), exp2f(final - p.g.convert(of_tokens[i / 32])));
#pragma unroll
        for (int i = 0; i < KEY_DIM; i += 32)
            store_shared(stage.row_decays() + 4 * (i + place), state_decay * exp2f(p.gk.convert(of_rows[i / 32])));
    }
};

// Brings a chunk into L2, for a ring that is too short to hide DRAM's latency. A head's CTAs share out k and w.
DEVICE void prefetch_chunk(const Maps& maps, const Problem& p, const Work& work, int chunk) {
    const int token = work.token_of(chunk);
#pragma unroll 1
    for (int feature = work.first_column; feature < p.key_dim; feature += ceil_div(p.value_dim, 64) * 64) {
        tma_prefetch(maps.w, feature, work.head, token);
        tma_prefetch(maps.k, feature, work.head / p.heads_per_key, token);
    }
    tma_prefetch(maps.u, work.first_column, work.head, token);
}

// The loading warp of the stage `index`.
DEVICE void load_chunks(const Maps& maps, const Problem& p, const Work& work, int index) {
    const int key_head = work.head / p.heads_per_key;
    const Stage stage(p, work, index);
    u32 parity = 1;
#pragma unroll 1
    for (int chunk = index; chunk < work.chunks; chunk += p.stages, parity ^= 1) {
        const int token = work.token_of(chunk);
        const ChunkGates gates(p, work, chunk);
        mbarrier_wait(stage.w_empty, parity);
        if (PAIRED) keep_in_step(p, work, chunk);
        if (elect_one()) {
            mbarrier_arrive_expecting(stage.full, STAGE_BYTES);
            load_keys(stage.w, maps.w, work.head, token, stage.full);
        }
        mbarrier_wait(stage.empty, parity);
        if (elect_one()) {
            load_keys(stage.k, maps.k, key_head, token, stage.full);
#pragma unroll
            for (int i = 0; i < WARPGROUPS; ++i)
                tma_load(stage.u + i * SLAB_BYTES, maps.u, work.first_column + 64 * i, work.head, token, stage.full);
        }
        gates.store_decays(p, stage);
        mbarrier_arrive(stage.full);
        if (KEY_DIM > 128 && p.prefetches && chunk + 1 < work.chunks && elect_one())
            prefetch_chunk(maps, p, work, chunk + 1);
    }
}
