// The ring of stages that feeds a GEMM, and the warps around it.
//
// A CTA is eight math warps, 16 rows each, and four that only move data. A stage holds 128 bytes of K for a tile of
// A and of B. Its `full` barrier completes when the bytes have landed; its `empty` barrier when every math warp of
// the cluster has finished reading. Its `written` barrier tells the storing warp that results are ready.
//
// Set by the host: BLOCK_N, CLUSTER_M, BAND_ROWS, MAX_GROUPS, STAGES, A_LAYOUT, B_LAYOUT, B_SLAB_ROWS, OUTBOX_BYTES
// and SCALE_BYTES. Shared memory: the stages, the outbox, each stage's scales, the barriers.
#pragma once

#include "gemm_schedule.cuh"
#include "wgmma.cuh"

enum Layout { K_MAJOR, MN_MAJOR, SHUFFLED };

constexpr int MATH_WARPS = 8;
enum Mover { LOADING_WARP = MATH_WARPS, A_SCALES_WARP, B_SCALES_WARP, STORING_WARP, WARPS };
constexpr int MATH_REGISTERS = 232, MOVER_REGISTERS = 40;

constexpr int ROW_BYTES = 128;
constexpr int A_SLAB_ROWS = A_LAYOUT == MN_MAJOR ? 64 : BLOCK_M;
constexpr int A_BYTES = BLOCK_M * ROW_BYTES;
constexpr int STAGE_BYTES = A_BYTES + BLOCK_N * ROW_BYTES;
static_assert(CLUSTER_M == 1 || CLUSTER_M == 2);

using Accumulator = float[BLOCK_N / 2];

// Each group has tensor maps of its own, so none is ever rewritten and TMA zero-fills each group's ragged end.
struct Operands {
    struct {
        TensorMap a, b;
    } of_group[MAX_GROUPS];
};

// One thread's position in the ring.
struct Ring {
    static constexpr int OUTBOX = STAGES * STAGE_BYTES, SCALES = OUTBOX + OUTBOX_BYTES;
    static constexpr int BARRIERS = SCALES + STAGES * SCALE_BYTES;

    u32 base;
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
        if (lane < CLUSTER_M) CLUSTER_M == 1 ? mbarrier_arrive(empty()) : mbarrier_arrive_in_cta(empty(), lane);
    }

    // The CTA must outlive the arrivals that its peer still owes it.
    DEVICE void drain() {
        if constexpr (CLUSTER_M > 1)
            for (int i = 0; i < STAGES; ++i, advance()) wait_until_empty();
    }

    // Called by the whole CTA, before anything else.
    static DEVICE Ring set_up(const Operands& operands, int arrivals_to_fill) {
        const u32 base = shared_base();
        if (threadIdx.x == 32 * LOADING_WARP)
            prefetch_tensor_map(operands.of_group[0].a), prefetch_tensor_map(operands.of_group[0].b);
        if (threadIdx.x < STAGES) {
            const Ring ring{base, int(threadIdx.x)};
            mbarrier_init(ring.full(), arrivals_to_fill);
            mbarrier_init(ring.empty(), MATH_WARPS * CLUSTER_M);
            mbarrier_init(ring.written(), MATH_WARPS);
            if (threadIdx.x == 0) mbarrier_init(ring.outbox_sent(), 1);
            if (CLUSTER_M > 1) fence_mbarrier_init();
        }
        if constexpr (CLUSTER_M > 1)
            __syncwarp(), cluster_arrive_relaxed(), cluster_wait();
        else
            __syncthreads();
        return {base};
    }
};

// A tile is loaded in slabs of rows. If SHARERS CTAs need the same tile, each sends its share to all.
template <Layout LAYOUT, int ROWS, int SLAB_ROWS, int SHARERS>
DEVICE void load_tile(u32 target, const TensorMap& map, int first_row, int k, u32 barrier) {
    constexpr int SLABS = ROWS / SLAB_ROWS / SHARERS;
    static_assert(SLABS * SLAB_ROWS * SHARERS == ROWS);
#pragma unroll
    for (int i = 0; i < SLABS; ++i) {
        const int offset = (cluster_rank() % SHARERS * SLABS + i) * SLAB_ROWS, row = first_row + offset;
        const int3 at = LAYOUT == K_MAJOR    ? int3{k, row, 0}
                        : LAYOUT == MN_MAJOR ? int3{row, k, 0}
                                             : int3{0, row / 16, k / 16};
        if constexpr (SHARERS == 1)
            tma_load(target + offset * ROW_BYTES, map, at.x, at.y, at.z, barrier);
        else
            tma_multicast(target + offset * ROW_BYTES, map, at.x, at.y, at.z, barrier, (1 << SHARERS) - 1);
    }
}

// The loading warp, in one thread. A stage that the warps read themselves is overwritten through the other proxy.
template <int ELEMENT_BYTES, bool IS_READ_BY_WARPS, class Output>
DEVICE void load_tiles(TileWalk walk, Ring ring, const Operands& operands, const Output& output) {
    for (Tile tile; walk.advance(tile);) {
        const auto& maps = operands.of_group[tile.group];
#pragma unroll 1
        for (int k_block = 0; k_block < tile.k_blocks; ++k_block, ring.advance()) {
            const int k = k_block * (ROW_BYTES / ELEMENT_BYTES);
            ring.wait_until_empty();
            if (IS_READ_BY_WARPS) fence_async_proxy();
            if (Output::EXTRA_ARRIVALS) mbarrier_arrive(ring.full());
            mbarrier_arrive_expecting(ring.full(), STAGE_BYTES);
            load_tile<A_LAYOUT, BLOCK_M, A_SLAB_ROWS, 1>(ring.a(), maps.a, tile.row, k, ring.full());
            load_tile<B_LAYOUT, BLOCK_N, B_SLAB_ROWS, CLUSTER_M>(ring.b(), maps.b, tile.column, k, ring.full());
            output.prefetch(tile, tile.k_blocks - 1 - k_block);
        }
        output.load_addend(ring, tile);
    }
    ring.drain();
}

// A stage's operand as wgmma reads it: four steps of 32 bytes of K.
template <Layout LAYOUT, int SLAB_ROWS>
class StagedOperand {
    static constexpr int LEADING_BYTES = LAYOUT == K_MAJOR ? 16 : SLAB_ROWS * (LAYOUT == MN_MAJOR ? ROW_BYTES : 16);
    static constexpr int STEP_BYTES = LAYOUT == K_MAJOR ? 32 : LAYOUT == MN_MAJOR ? 16 * ROW_BYTES : 2 * LEADING_BYTES;
    Descriptor descriptor;

public:
    DEVICE explicit StagedOperand(u32 address)
        : descriptor(address, LEADING_BYTES, LAYOUT == SHUFFLED ? 128 : 1024, LAYOUT != SHUFFLED) {}

    DEVICE u64 at(int step, int row = 0) const { return descriptor.at(step * STEP_BYTES + row * ROW_BYTES); }
};

constexpr int STEPS = 4;
using StagedA = StagedOperand<A_LAYOUT, A_SLAB_ROWS>;
using StagedB = StagedOperand<B_LAYOUT, B_SLAB_ROWS>;
