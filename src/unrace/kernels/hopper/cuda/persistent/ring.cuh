// The ring of stages that feeds a GEMM.
//
// A CTA is eight math warps, and four that only move data. A stage holds 128 bytes of K for a tile of
// A and of B. Its `full` barrier completes when the bytes have landed; its `empty` barrier when every math warp
// that it sends to has finished reading. Its `written` barrier tells the storing warp that results are ready.
//
// Set by the host: BLOCK_M, BLOCK_N, MAX_GROUPS, STAGES, A_LAYOUT, B_LAYOUT, PART_N, OUTBOX_BYTES and SCALE_BYTES.
// Shared memory: the stages, the outbox, each stage's scales, the barriers.
#pragma once

#include "persistent/schedule.cuh"

constexpr int MATH_WARPS = 8;
enum Mover { A_WARP = MATH_WARPS, B_WARP, SCALES_WARP, STORING_WARP, WARPS };
constexpr int MATH_REGISTERS = 232, MOVER_REGISTERS = 40;

constexpr int B_ROWS = B_LAYOUT == MN_MAJOR ? (BLOCK_N + 63) / 64 * 64 : BLOCK_N;
constexpr int A_BYTES = BLOCK_M * ROW_BYTES;
constexpr int STAGE_BYTES = A_BYTES + B_ROWS * ROW_BYTES;

// The two warpgroups lie one above another in a tile of 128 rows. In any other they lie side by side, and each
// multiplies one block of 64 rows after another. A thread's sums hold its blocks as if they lay side by side.
constexpr bool IS_SIDE_BY_SIDE = BLOCK_M != 128;
constexpr int ROW_BLOCKS = IS_SIDE_BY_SIDE ? BLOCK_M / 64 : 1, WARPGROUP_N = IS_SIDE_BY_SIDE ? BLOCK_N / 2 : BLOCK_N;
constexpr int SUMMED_N = ROW_BLOCKS * WARPGROUP_N, PARTS = ceil_div(SUMMED_N, PART_N);  // in which results leave
static_assert(!IS_SIDE_BY_SIDE || (B_LAYOUT == K_MAJOR && PART_N == WARPGROUP_N));

using Accumulator = float[SUMMED_N / 2];

// One thread's position in the ring.
struct Ring {
    static constexpr int OUTBOX = STAGES * STAGE_BYTES, SCALES = OUTBOX + OUTBOX_BYTES;
    static constexpr int BARRIERS = SCALES + STAGES * SCALE_BYTES;
    static constexpr int MEETING_THREADS = 32 * (MATH_WARPS + 2);

    u32 base;
    int peers, rank;  // Each peer's rank is one bit from this CTA's. Where there can be only one, 0 serves as well.
    int stage = 0;
    u32 parity = 0;

    DEVICE u32 a() const { return base + stage * STAGE_BYTES; }
    DEVICE u32 b() const { return a() + A_BYTES; }
    DEVICE u32 scales() const { return base + SCALES + stage * SCALE_BYTES; }
    DEVICE u32 full() const { return base + BARRIERS + stage * 8; }
    DEVICE u32 empty() const { return full() + STAGES * 8; }
    DEVICE u32 written() const { return empty() + STAGES * 8; }
    DEVICE u32 outbox() const { return base + OUTBOX; }
    DEVICE u32 outbox_written() const { return Ring{base}.written(); }
    DEVICE u32 outbox_sent() const { return base + BARRIERS + 3 * STAGES * 8; }

    DEVICE void wait_until_full() const { mbarrier_wait(full(), parity); }
    DEVICE void wait_until_empty() const { mbarrier_wait(empty(), parity ^ 1); }

    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }

    // Called by each math warp once its own wgmmas on this stage are complete.
    DEVICE void release() const {
        const int lane = lane_index();
        if (lane <= peers) mbarrier_arrive_in_cta(empty(), lane ^ rank);
    }

    // The CTA must outlive the arrivals that its peers still owe it.
    DEVICE void drain() {
        for (int i = 0; i < STAGES; ++i, advance()) wait_until_empty();
    }

    // Called by the whole CTA, before anything else. Each warp waits for the set-up before it uses a barrier.
    static DEVICE Ring begin_set_up(const Schedule& schedule, int warp, int arrivals_to_fill) {
        const u32 base = shared_base();
        if (warp < MATH_WARPS && elect_one()) {  // The lanes of one warp would take turns.
#pragma unroll
            for (int first = 0; first < STAGES; first += MATH_WARPS) {
                if (first + warp >= STAGES) break;
                const Ring ring{base, 0, 0, first + warp};
                mbarrier_init(ring.full(), arrivals_to_fill);
                mbarrier_init(ring.empty(), MATH_WARPS * (1 + schedule.peers()));
                mbarrier_init(ring.written(), MATH_WARPS);
            }
            if (warp == MATH_WARPS - 1) mbarrier_init(Ring{base}.outbox_sent(), 1);
            fence_mbarrier_init();
        }
        __syncwarp();  // Or else ptxas 13.0 may leave the first warp diverged at the barrier.
        if (schedule.peers())
            cluster_arrive_relaxed();
        else if (warp < MATH_WARPS)
            named_barrier_arrive(2, MEETING_THREADS), named_barrier_arrive(3, MEETING_THREADS);
        return {base, int(uniform(schedule.peers())), CAN_SPLIT ? schedule.rank() : 0};
    }

    // The two loading warps meet the math warps at a barrier of their own, so that the other two cannot hold them up.
    static DEVICE void wait_as_mover(const Schedule& schedule, bool is_loader) {
        __syncwarp();
        schedule.peers() ? cluster_wait() : named_barrier_sync(is_loader ? 2 : 3, MEETING_THREADS);
    }

    static DEVICE void wait_as_math_warp(const Schedule& schedule) {
        __syncwarp();
        if (schedule.peers()) cluster_wait();
        named_barrier_sync(1, 32 * MATH_WARPS);
    }
};

using StagedA = StagedOperand<A_LAYOUT, BLOCK_M>;
using StagedB = StagedOperand<B_LAYOUT, B_ROWS>;
