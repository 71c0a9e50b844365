// The chunk recurrence of the gated delta rule, for Hopper. For each chunk of tokens:
//
//     h[chunk] = S;   v_new = u - w S;   S = 2^(g_last + gk_last) S + k^T (2^(g_last - g) v_new)
//
// A warpgroup keeps 64 columns of S, transposed, in its accumulator. Transposed, both S and v_new are left operands,
// which wgmma takes from registers: nothing on the serial path passes through shared memory.
//
// Set by the host: CHUNK, KEY_DIM, WARPGROUPS, PAIRED, MAX_STAGES and IS_FP16.
#include "recurrence/ring.cuh"

using State = float[KEY_DIM / 2];
using Update = Fragment[CHUNK / 16];

struct Outbox {
    u32 h, v_new;

    DEVICE Outbox(u32 base, int warpgroup, int chunk)
        : h(base + (2 * warpgroup + (chunk & 1)) * OUTBOX_BYTES), v_new(h + STATE_BYTES) {}
};

// Moves this thread's share of the state from or to an FP32 state tensor, two neighbouring rows at a time.
template <bool IS_STORE, class Float>
DEVICE void move_state(State& state, Float* tensor, const Problem& p, const Work& work, int warp) {
    const int first_row = lane_index() % 4 * 2, first_column = work.first_column + 16 * warp + lane_index() / 4;
    tensor += i64(work.state_index) * p.key_dim * p.value_dim;
    const auto for_each_pair = [&](auto move) {
#pragma unroll
        for (int i = 0; i < KEY_DIM / 2; i += 2) {
            const int row = first_row + i / 4 * 8, column = first_column + i % 4 * 4;
            if (i / 4 * 8 < p.key_dim && column < p.value_dim) move(state[i], state[i + 1], row, column);
        }
    };
    if (p.is_value_major) {
        for_each_pair([&](float& upper, float& lower, int row, int column) {
            float2& pair = *(float2*)(tensor + column * p.key_dim + row);
            if constexpr (IS_STORE) {
                pair = {upper, lower};
            } else {
                const float2 stored = pair;
                upper = stored.x, lower = stored.y;
            }
        });
    } else {
        for_each_pair([&](float& upper, float& lower, int row, int column) {
            Float* cell = tensor + row * p.value_dim + column;
            if constexpr (IS_STORE)
                cell[0] = upper, cell[p.value_dim] = lower;
            else
                upper = cell[0], lower = cell[p.value_dim];
        });
    }
}

// Past a sequence's end TMA brings the next one's tokens, and zero times their infinities would not be zero.
DEVICE void clear_spare_tokens(const Stage& stage, int tokens) {
#pragma unroll 1
    for (int i = tokens * 8 + threadIdx.x; i < CHUNK * 8; i += 32 * MATH_WARPS)
        for (int slab = 0; slab < STAGE_BYTES / SLAB_BYTES; ++slab)
            clear_shared_chunk(stage.w + slab * SLAB_BYTES + 16 * i);
    fence_async_proxy();
    named_barrier_sync(1 + WARPGROUPS, 32 * MATH_WARPS);
}

// A value-major h is in slabs of 64 keys.
DEVICE void write_state(const Fragment (&rounded)[KEY_DIM / 16], const Problem& p, u32 h, int warp) {
    const int lane = lane_index();
    if (p.is_value_major) {
        const u32 first = h + warp % 4 * 16 * 128 + swizzled(lane % 16, lane / 16);
#pragma unroll
        for (int i = 0; i < KEY_DIM / 16; ++i) store_fragment((first ^ i % 4 * 32) + i / 4 * 64 * 128, rounded[i]);
    } else {
#pragma unroll
        for (int i = 0; i < KEY_DIM / 16; ++i) store_fragment_transposed(h + transposed_offset(warp, i), rounded[i]);
    }
}

// Both come before the first product: ptxas would not let the state change while that is in flight.
DEVICE void round_and_decay(Fragment (&rounded)[KEY_DIM / 16], State& state, const Stage& stage) {
#pragma unroll
    for (int i = 0; i < KEY_DIM / 16; ++i) {
        const float4 decays = load_shared_quad(stage.row_decays() + 64 * i + lane_index() % 4 * 16);
        pack_fragment(rounded[i], state + 8 * i);
#pragma unroll
        for (int j = 0; j < 8; ++j) state[8 * i + j] *= (&decays.x)[j / 4 * 2 + j % 2];
    }
    pin(state);
}

// Writes h and v_new to the outbox, decays the state, and returns the decayed v_new as a wgmma operand.
DEVICE void compute_update(Update& update, State& state, const Problem& p, const Stage& stage, const Outbox& outbox,
                           int warp) {
    Fragment rounded[KEY_DIM / 16];
    round_and_decay(rounded, state, stage);
    float predicted[CHUNK / 2] = {};
    const Descriptor w(stage.w, 16, 1024, SWIZZLE_128);
    pin(predicted), pin(rounded);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < KEY_DIM / 16; ++i)
        wgmma_half<false>(predicted, rounded[i], w.at(i / 4 * SLAB_BYTES + i % 4 * 32), i > 0);
    wgmma_commit();

    float4 decays[CHUNK / 16];
    const auto read_tokens = [&] {
#pragma unroll
        for (int i = 0; i < CHUNK / 16; ++i) {
            load_fragment_transposed(update[i], stage.u + warp / 4 * SLAB_BYTES + transposed_offset(warp, i));
            decays[i] = load_shared_quad(stage.decays + 64 * i + lane_index() % 4 * 16);
        }
    };
    constexpr bool HAS_SPARE_REGISTERS = KEY_DIM < 256;
    write_state(rounded, p, outbox.h, warp);
    if (HAS_SPARE_REGISTERS) read_tokens();
    wgmma_wait<0>();
    pin(predicted);
    if (!HAS_SPARE_REGISTERS) read_tokens();
    release(stage.w_empty);

#pragma unroll
    for (int i = 0; i < CHUNK / 16; ++i) {
        Fragment v_new;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const float2 u = unpack_halves(update[i][j]);
            const float2 v = {u.x - predicted[8 * i + 2 * j], u.y - predicted[8 * i + 2 * j + 1]};
            const float* decay = &decays[i].x + j / 2 * 2;
            v_new[j] = pack_halves(v.x, v.y);
            update[i][j] = pack_halves(v.x * decay[0], v.y * decay[1]);
        }
        store_fragment_transposed(outbox.v_new + transposed_offset(warp, i), v_new);
    }
}

// The previous chunk's stores are awaited before the barrier, which frees the other outbox for the next chunk.
// The fence also comes between this chunk's reads of u and the TMA load that overwrites it.
DEVICE void send_outbox(const Maps& maps, const Problem& p, const Work& work, int chunk, int warp) {
    const int warpgroup = warp / 4, column = work.first_column + 64 * warpgroup, token = work.token_of(chunk);
    const int state_index = (work.first_chunk + chunk) * p.heads + work.head;
    const Outbox outbox(work.base, warpgroup, chunk);
    const bool is_sender = threadIdx.x % 128 == 0;
    fence_async_proxy();
    if (is_sender) tma_wait_for_sources<0>();
    named_barrier_sync(1 + warpgroup, 128);
    if (!is_sender) return;
    if (p.is_value_major) {
#pragma unroll
        for (int i = 0; i < KEY_DIM; i += 64) tma_store(maps.h, i, column, state_index, outbox.h + i * 128);
    } else {
        tma_store(maps.h, column, 0, state_index, outbox.h);
    }
    if (p.v_new && work.tokens_in(chunk) == CHUNK) tma_store(maps.v_new, column, work.head, token, outbox.v_new);
    tma_commit_stores();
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
    if (p.initial_state) move_state<false>(state, p.initial_state, p, work, warp);
    u32 index = 0, parity = 0;
#pragma unroll 1
    for (int chunk = 0; chunk < work.chunks; ++chunk) {
        const Stage stage(p, work, index);
        mbarrier_wait(stage.full, parity);
        if (++index == p.stages) index = 0, parity ^= 1;
        if (work.tokens_in(chunk) < CHUNK) clear_spare_tokens(stage, work.tokens_in(chunk));
        Update update;
        compute_update(update, state, p, stage, Outbox(work.base, warp / 4, chunk), warp);
        const Descriptor k(stage.k, SLAB_BYTES, 1024, SWIZZLE_128);
        pin(update);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < CHUNK / 16; ++i) wgmma_half<true>(state, update[i], k.at(i * 16 * 128), true);
        wgmma_commit();
        send_outbox(maps, p, work, chunk, warp);
        wgmma_wait<0>();
        pin(state);
        release(stage.empty);
    }
    if (p.v_new && work.length % CHUNK > 0) store_ragged_values(p, work, warp / 4);
    if (p.final_state) move_state<true>(state, p.final_state, p, work, warp);
    if (threadIdx.x % 128 == 0) tma_wait_for_sources<0>();
}

extern "C" __global__ void __launch_bounds__(32 * (MATH_WARPS + MAX_STAGES), 1)
    delta_rule(const __grid_constant__ Maps maps, const __grid_constant__ Problem p) {
    if (threadIdx.x == 32 * MATH_WARPS)
        prefetch_tensor_map(maps.w), prefetch_tensor_map(maps.k), prefetch_tensor_map(maps.u);
    const Work work(p);
    const int warp = warp_index();
    if (warp < p.stages && elect_one()) {
        const Stage stage(p, work, warp);
        mbarrier_init(stage.full, 1 + 32);
        mbarrier_init(stage.w_empty, MATH_WARPS << PAIRED);
        mbarrier_init(stage.empty, MATH_WARPS << PAIRED);
        if (PAIRED) fence_mbarrier_init();
    }
    __syncwarp();
    PAIRED ? cluster_sync() : __syncthreads();
    if (warp >= MATH_WARPS)
        load_chunks(maps, p, work, warp - MATH_WARPS);
    else
        run_recurrence(maps, p, work, warp);
    if (PAIRED) cluster_sync();  // The CTA must outlive the arrivals that its peer still owes it.
}
