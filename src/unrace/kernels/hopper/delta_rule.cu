// The chunk recurrence of the gated delta rule, for Hopper. For each chunk of 64 tokens:
//
//     h[chunk] = S;   v_new = u - w S;   S = 2^g_last S + k^T (2^(g_last - g) v_new)
//
// A warpgroup keeps 64 columns of S, transposed, in its accumulator. Transposed, both S and v_new are left operands,
// which wgmma takes from registers: nothing on the serial path passes through shared memory.
//
// Each stage of the ring has a loading warp of its own, so that one chunk's gates are fetched while others wait.
// If PAIRED, a cluster of two CTAs shares k and w by multicast, and the CTAs of a sequence keep in step.
// Set by the host: WARPGROUPS, PAIRED, STAGES, IS_FP16. Grid: one CTA for each (sequence, head, block of columns).
#include "wgmma.cuh"

constexpr int CHUNK = 64;
constexpr int KEY_DIM = 128;  // TMA pads shorter keys with zeros, and clips h.
constexpr int MATH_WARPS = 4 * WARPGROUPS;
constexpr int SLAB_BYTES = CHUNK * 128;  // 64 rows of 64 values
constexpr int KEY_SLABS = KEY_DIM / 64;
constexpr int STAGE_BYTES = (2 * KEY_SLABS + WARPGROUPS) * SLAB_BYTES;
constexpr int OUTBOX_BYTES = (KEY_SLABS + 1) * SLAB_BYTES;
constexpr int PROGRESS_STRIDE = 64, MAX_POLLS = 16;
constexpr int DECAY_BYTES = 4 * (CHUNK + 4);  // One for each token, then the state's.

// The first four run over (feature, head, token); h over (column, row, chunk and head).
struct Maps {
    TensorMap k, w, u, v_new, h;
};

struct Problem {
    const float *g, *initial_state;
    float* final_state;
    unsigned short* v_new;
    int* progress;      // If PAIRED: for each sequence, the chunks that its CTAs have begun to load. Starts at zero.
    const int* bounds;  // cu_seqlens, `bound_words` apart; or null if every sequence has `length` tokens.
    int bound_words, length, heads, heads_per_key, key_dim, value_dim;

    // Wrong bounds never lead outside the tensors.
    DEVICE int bound(int index) const { return min(max(__ldg(bounds + index * bound_words), 0), length); }
};

// What this CTA works on.
struct Work {
    u32 base = shared_base();
    int sequence, state_index, head, first_column, first_token, first_chunk, length, chunks;

    DEVICE explicit Work(const Problem& p) {
        const u32 blocks = ceil_div(p.value_dim, 64 * WARPGROUPS);
        state_index = blockIdx.x / blocks;
        first_column = blockIdx.x % blocks * 64 * WARPGROUPS;
        head = state_index % p.heads;
        sequence = state_index / p.heads;
        if (p.bounds) {
            int earlier = 0;
#pragma unroll 1
            for (int i = lane_index(); i < sequence; i += 32)
                earlier += ceil_div(max(p.bound(i + 1) - p.bound(i), 0), CHUNK);
            first_chunk = __reduce_add_sync(~0u, earlier);
            first_token = p.bound(sequence), length = max(p.bound(sequence + 1) - first_token, 0);
        } else {
            length = p.length, first_token = sequence * length, first_chunk = sequence * ceil_div(length, CHUNK);
        }
        chunks = ceil_div(length, CHUNK);
    }

    DEVICE int token_of(int chunk) const { return first_token + chunk * CHUNK; }
    DEVICE int tokens_in(int chunk) const { return min(CHUNK, length - chunk * CHUNK); }
};

// Shared memory: the stages, two outboxes for each warpgroup, each stage's decays, the barriers.
struct Stage {
    static constexpr int OUTBOXES = STAGES * STAGE_BYTES, DECAYS = OUTBOXES + 2 * WARPGROUPS * OUTBOX_BYTES;
    static constexpr int BARRIERS = DECAYS + STAGES * DECAY_BYTES;
    u32 w, k, u, decays, full, empty, parity;

    DEVICE Stage(u32 base, u32 chunk) {
        const u32 index = chunk % STAGES;
        w = base + index * STAGE_BYTES, k = w + KEY_SLABS * SLAB_BYTES, u = k + KEY_SLABS * SLAB_BYTES;
        decays = base + DECAYS + index * DECAY_BYTES;
        full = base + BARRIERS + index * 16, empty = full + 8;
        parity = chunk / STAGES % 2;
    }
};

struct Outbox {
    u32 h, v_new;

    DEVICE Outbox(u32 base, int warpgroup, int chunk)
        : h(base + Stage::OUTBOXES + (2 * warpgroup + (chunk & 1)) * OUTBOX_BYTES), v_new(h + KEY_SLABS * SLAB_BYTES) {}
};

using State = float[KEY_DIM / 2];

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

// A chunk of k or w. Each CTA of a pair fetches one of its two slabs for both.
DEVICE void load_keys(u32 target, const TensorMap& map, int head, int token, u32 barrier) {
#pragma unroll
    for (int i = 0; i < KEY_SLABS >> PAIRED; ++i) {
        const int slab = PAIRED ? blockIdx.x % 2 : i;
        if (PAIRED)
            tma_multicast(target + slab * SLAB_BYTES, map, 64 * slab, head, token, barrier, 0b11);
        else
            tma_load(target + slab * SLAB_BYTES, map, 64 * slab, head, token, barrier);
    }
}

DEVICE void load_chunks(const Maps& maps, const Problem& p, const Work& work, int first) {
    const int lane = lane_index(), key_head = work.head / p.heads_per_key;
    for (int chunk = first; chunk < work.chunks; chunk += STAGES) {
        const Stage stage(work.base, chunk);
        const int token = work.token_of(chunk), last = work.tokens_in(chunk) - 1;
        const auto gate = [&](int i) { return p.g ? p.g[i64(token + min(i, last)) * p.heads + work.head] : 0.0f; };
        const float early = gate(lane), late = gate(lane + 32), final = gate(last);
        mbarrier_wait(stage.empty, stage.parity ^ 1);
        if (PAIRED) keep_in_step(p, work, chunk);
        if (elect_one()) {
            mbarrier_arrive_expecting(stage.full, STAGE_BYTES);
            load_keys(stage.w, maps.w, work.head, token, stage.full);
            load_keys(stage.k, maps.k, key_head, token, stage.full);
#pragma unroll
            for (int i = 0; i < WARPGROUPS; ++i)
                tma_load(stage.u + i * SLAB_BYTES, maps.u, work.first_column + 64 * i, work.head, token, stage.full);
        }
        store_shared(stage.decays + 4 * lane, exp2f(final - early));
        store_shared(stage.decays + 4 * (lane + 32), exp2f(final - late));
        if (lane == 0) store_shared(stage.decays + 4 * CHUNK, exp2f(final));
        mbarrier_arrive(stage.full);
    }
}

// Where this lane points ldmatrix or stmatrix to move its warp's 16 columns of rows 16 i to 16 i + 15, transposed.
DEVICE u32 transposed_offset(int warp, int i) {
    const int lane = lane_index();
    return 16 * 128 * i + swizzled(lane / 16 * 8 + lane % 8, warp % 4 * 2 + lane / 8 % 2);
}

// Calls `visit` with each element of this thread's state, and its place in an FP32 state tensor.
template <class Float, class Visitor>
DEVICE void visit_state(State& state, Float* tensor, const Problem& p, const Work& work, int warp, Visitor visit) {
    const int first_row = lane_index() % 4 * 2, first_column = work.first_column + 16 * warp + lane_index() / 4;
    tensor += (i64(work.state_index) * p.key_dim + first_row) * p.value_dim + first_column;
#pragma unroll
    for (int i = 0; i < KEY_DIM / 2; ++i) {
        const int row = i / 4 * 8 + i % 2, column = i % 4 / 2 * 8;
        if (first_row + row < p.key_dim && first_column + column < p.value_dim)
            visit(state[i], tensor[row * p.value_dim + column]);
    }
}

// Past a sequence's end TMA brings the next one's tokens, and zero times their infinities would not be zero.
DEVICE void clear_spare_tokens(const Stage& stage, int tokens) {
    for (int i = tokens * 8 + threadIdx.x; i < CHUNK * 8; i += 32 * MATH_WARPS)
        for (int slab = 0; slab < STAGE_BYTES / SLAB_BYTES; ++slab)
            clear_shared_chunk(stage.w + slab * SLAB_BYTES + 16 * i);
    fence_async_proxy();
    named_barrier_sync(1 + WARPGROUPS, 32 * MATH_WARPS);
}

// Writes h and v_new to the outbox, decays the state, and returns the decayed v_new as a wgmma operand.
DEVICE void compute_update(Fragment (&update)[CHUNK / 16], State& state, const Stage& stage, const Outbox& outbox,
                           int warp) {
    Fragment rounded[KEY_DIM / 16];
#pragma unroll
    for (int i = 0; i < KEY_DIM / 16; ++i) {
        pack_fragment(rounded[i], state + 8 * i);
        store_fragment_transposed(outbox.h + transposed_offset(warp, i), rounded[i]);
    }
    float predicted[CHUNK / 2] = {};
    const Descriptor w(stage.w, 16, 1024, true);
    pin(predicted), pin(rounded);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < KEY_DIM / 16; ++i)
        wgmma_half<false>(predicted, rounded[i], w.at(i / 4 * SLAB_BYTES + i % 4 * 32), i > 0);
    wgmma_commit();

    const float state_decay = load_shared(stage.decays + 4 * CHUNK);
    float2 decays[CHUNK / 8];
#pragma unroll
    for (int i = 0; i < CHUNK / 16; ++i)
        load_fragment_transposed(update[i], stage.u + warp / 4 * SLAB_BYTES + transposed_offset(warp, i));
#pragma unroll
    for (int i = 0; i < CHUNK / 8; ++i) decays[i] = load_shared_pair(stage.decays + 32 * i + lane_index() % 4 * 8);
#pragma unroll
    for (int i = 0; i < KEY_DIM / 2; ++i) state[i] *= state_decay;
    pin(state);
    wgmma_wait<0>();
    pin(predicted);

#pragma unroll
    for (int i = 0; i < CHUNK / 16; ++i) {
        Fragment v_new;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const float2 u = unpack_halves(update[i][j]), decay = decays[2 * i + j / 2];
            const float2 v = {u.x - predicted[8 * i + 2 * j], u.y - predicted[8 * i + 2 * j + 1]};
            v_new[j] = pack_halves(v.x, v.y);
            update[i][j] = pack_halves(v.x * decay.x, v.y * decay.y);
        }
        store_fragment_transposed(outbox.v_new + transposed_offset(warp, i), v_new);
    }
}

// The previous chunk's stores are awaited before the barrier, which frees the other outbox for the next chunk.
// The fence also comes between this chunk's reads of u and the TMA load that overwrites it.
DEVICE void send_outbox(const Maps& maps, const Problem& p, const Work& work, int chunk, int warp) {
    const int warpgroup = warp / 4, column = work.first_column + 64 * warpgroup, token = work.token_of(chunk);
    const Outbox outbox(work.base, warpgroup, chunk);
    const bool is_sender = threadIdx.x % 128 == 0;
    fence_async_proxy();
    if (is_sender) tma_wait_for_sources<0>();
    named_barrier_sync(1 + warpgroup, 128);
    if (is_sender) {
        tma_store(maps.h, column, 0, (work.first_chunk + chunk) * p.heads + work.head, outbox.h);
        if (p.v_new && work.tokens_in(chunk) == CHUNK) tma_store(maps.v_new, column, work.head, token, outbox.v_new);
        tma_commit_stores();
    }
}

// TMA would write a ragged chunk's spare rows over the next sequence.
DEVICE void store_ragged_values(const Problem& p, const Work& work, int warpgroup) {
    const int chunk = work.chunks - 1, column = work.first_column + 64 * warpgroup;
    if (column + threadIdx.x % 8 * 8 >= p.value_dim) return;
    for (int i = threadIdx.x % 128; i < work.tokens_in(chunk) * 8; i += 128) {
        const i64 row = i64(work.token_of(chunk) + i / 8) * p.heads + work.head;
        *reinterpret_cast<uint4*>(p.v_new + row * p.value_dim + column + i % 8 * 8) =
            load_shared_chunk(Outbox(work.base, warpgroup, chunk).v_new + swizzled(i / 8, i % 8));
    }
}

DEVICE void run_recurrence(const Maps& maps, const Problem& p, const Work& work, int warp) {
    State state = {};
    if (p.initial_state)
        visit_state(state, p.initial_state, p, work, warp, [](float& held, float stored) { held = stored; });
#pragma unroll 1
    for (int chunk = 0; chunk < work.chunks; ++chunk) {
        const Stage stage(work.base, chunk);
        mbarrier_wait(stage.full, stage.parity);
        if (work.tokens_in(chunk) < CHUNK) clear_spare_tokens(stage, work.tokens_in(chunk));
        Fragment update[CHUNK / 16];
        compute_update(update, state, stage, Outbox(work.base, warp / 4, chunk), warp);
        const Descriptor k(stage.k, SLAB_BYTES, 1024, true);
        pin(update);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < CHUNK / 16; ++i) wgmma_half<true>(state, update[i], k.at(i * 16 * 128), true);
        wgmma_commit();
        send_outbox(maps, p, work, chunk, warp);
        wgmma_wait<0>();
        pin(state);
        if (lane_index() <= PAIRED)
            PAIRED ? mbarrier_arrive_in_cta(stage.empty, lane_index()) : mbarrier_arrive(stage.empty);
    }
    if (p.v_new && work.length % CHUNK > 0) store_ragged_values(p, work, warp / 4);
    if (p.final_state)
        visit_state(state, p.final_state, p, work, warp, [](float held, float& stored) { stored = held; });
    if (threadIdx.x % 128 == 0) tma_wait_for_sources<0>();
}

extern "C" __global__ void __launch_bounds__(32 * (MATH_WARPS + STAGES), 1)
    delta_rule(const __grid_constant__ Maps maps, const Problem p) {
    const Work work(p);
    if (threadIdx.x < STAGES) {
        const Stage stage(work.base, threadIdx.x);
        mbarrier_init(stage.full, 1 + 32);
        mbarrier_init(stage.empty, MATH_WARPS << PAIRED);
        if (PAIRED) fence_mbarrier_init();
    }
    PAIRED ? cluster_sync() : __syncthreads();
    const int warp = warp_index();
    if (warp >= MATH_WARPS)
        load_chunks(maps, p, work, warp - MATH_WARPS);
    else
        run_recurrence(maps, p, work, warp);
    if (PAIRED) cluster_sync();  // The CTA must outlive the arrivals that its peer still owes it.
}
