// The ring of stages that feeds a GEMM, and the warps around it.
//
// A CTA is eight math warps, 16 rows each, and four that only move data. A stage holds 128 bytes of K for a tile of
// A and of B. Its `full` barrier completes when the bytes have landed; its `empty` barrier when every math warp of
// the cluster has finished reading. Its `written` barrier tells the storing warp that results are ready.
//
// Set by the host: BLOCK_N, MAX_GROUPS, STAGES, A_LAYOUT, B_LAYOUT, PARTS, OUTBOX_BYTES and SCALE_BYTES.
// Shared memory: the stages, the outbox, each stage's scales, the barriers.
#pragma once

#include "persistent/schedule.cuh"

constexpr int MATH_WARPS = 8;
enum Mover { LOADING_WARP = MATH_WARPS, A_SCALES_WARP, B_SCALES_WARP, STORING_WARP, WARPS };
constexpr int MATH_REGISTERS = 232, MOVER_REGISTERS = 40;

constexpr int B_ROWS = B_LAYOUT == MN_MAJOR ? (BLOCK_N + 63) / 64 * 64 : BLOCK_N;
constexpr int A_BYTES = BLOCK_M * ROW_BYTES;
constexpr int STAGE_BYTES = A_BYTES + B_ROWS * ROW_BYTES;

using Accumulator = float[BLOCK_N / 2];

// Each group has tensor maps of its own, so none is ever rewritten and TMA zero-fills each group's ragged end.
struct Operands {
    struct {
        TensorMap a, b;
    } of_group[MAX_GROUPS], edges;
};

// One thread's position in the ring.
struct Ring {
    static constexpr int OUTBOX = STAGES * STAGE_BYTES, SCALES = OUTBOX + OUTBOX_BYTES;
    static constexpr int BARRIERS = SCALES + STAGES * SCALE_BYTES;

    u32 base;
    int is_paired;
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
        if (lane <= is_paired) mbarrier_arrive_in_cta(empty(), lane);
    }

    // The CTA must outlive the arrivals that its peer still owes it.
    DEVICE void drain() {
        if (is_paired)
            for (int i = 0; i < STAGES; ++i, advance()) wait_until_empty();
    }

    // Called by the whole CTA, before anything else.
    static DEVICE Ring set_up(const Operands& operands, const Schedule& schedule, int warp, int arrivals_to_fill) {
        const u32 base = shared_base();
        if (threadIdx.x == 32 * LOADING_WARP && schedule.groups[0].k_blocks > 0)
            prefetch_tensor_map(operands.of_group[0].a), prefetch_tensor_map(operands.of_group[0].b);
        static_assert(STAGES <= MATH_WARPS);
        if (warp < STAGES && elect_one()) {  // The lanes of one warp would take turns.
            const Ring ring{base, schedule.is_paired, warp};
            mbarrier_init(ring.full(), arrivals_to_fill);
            mbarrier_init(ring.empty(), MATH_WARPS << ring.is_paired);
            mbarrier_init(ring.written(), MATH_WARPS);
            if (warp == 0) mbarrier_init(ring.outbox_sent(), 1);
            fence_mbarrier_init();
        }
        __syncwarp();  // Or else ptxas 13.0 may leave the first warp diverged at the barrier.
        if (schedule.is_paired)
            cluster_arrive_relaxed(), cluster_wait();
        else
            __syncthreads();
        return {base, schedule.is_paired};
    }
};

// One operand's tile. A pair of CTAs that share it each send a half to both: of the rows if it is K_MAJOR, else of K.
template <Layout LAYOUT, int ROWS, bool IS_SHAREABLE>
struct TileSource {
    static constexpr int HEIGHT = LAYOUT == MN_MAJOR ? 64 : LAYOUT == K_MAJOR && IS_SHAREABLE ? ROWS / 2 : ROWS;
    const TensorMap &whole, &edge;
    const Extent& extent;
    int row;

    // A shareable piece past the edge fetches the first rows instead: a CTA that sent nothing could fall behind.
    DEVICE Piece piece(int i) const {
        const int first = row + i * HEIGHT;
        return {extent, IS_SHAREABLE && first >= extent.rows ? 0 : first, HEIGHT};
    }

    DEVICE int bytes() const {
        int rows = 0;
#pragma unroll
        for (int i = 0; i < ROWS / HEIGHT; ++i) rows += piece(i).fetched;
        return rows * ROW_BYTES;
    }

    // Zeroes the rows that are not fetched, in this and the following stages.
    DEVICE void clear_rest(u32 target, int stages) const {
#pragma unroll
        for (int i = 0; i < ROWS / HEIGHT; ++i) {
            piece(i).for_chunks(piece(i).fetched, HEIGHT, LAYOUT, 32 * MATH_WARPS, [&](u32 offset) {
#pragma unroll
                for (int stage = 0; stage < STAGES; ++stage)
                    if (stage < stages)
                        clear_shared_chunk(target + i * HEIGHT * ROW_BYTES + offset + stage * STAGE_BYTES);
            });
        }
    }

    template <bool IS_STREAMED = false>
    DEVICE void load(u32 target, int k, u32 barrier, const Schedule& schedule) const {
        const bool is_shared = IS_SHAREABLE && schedule.is_paired;
        const int half = IS_SHAREABLE ? schedule.rank() : 0;
#pragma unroll
        for (int i = 0; i < ROWS / HEIGHT; ++i) {
            const Piece own = piece(i);
            if (!IS_SHAREABLE && own.fetched == 0) continue;
            const auto copy = [&](int offset, int x, int y, int z) {
                const u32 place = target + i * HEIGHT * ROW_BYTES + offset;
                const TensorMap& map = own.is_short() ? edge : whole;
                if (is_shared)
                    tma_multicast<IS_STREAMED>(place, map, x, y, z, barrier, 0b11);
                else
                    tma_load<IS_STREAMED>(place, map, x, y, z, barrier);
            };
            const int half_offset = half * HEIGHT * ROW_BYTES / 2;
            if constexpr (LAYOUT == MN_MAJOR)
                copy(half_offset, own.row, k + 32 * half, 0);
            else if constexpr (LAYOUT == SHUFFLED)
                copy(half_offset, 0, own.row / 16, k / 16 + 4 * half);
            else if (!is_shared || i == half)
                copy(0, k, own.row, 0);
        }
    }
};

struct TileSources {
    TileSource<A_LAYOUT, BLOCK_M, false> a;
    TileSource<B_LAYOUT, B_ROWS, true> b;

    DEVICE TileSources(const Operands& operands, const Schedule& schedule, const Tile& tile)
        : a{operands.of_group[tile.group].a, operands.edges.a, schedule.a, tile.row},
          b{operands.of_group[tile.group].b, operands.edges.b, schedule.b, tile.column} {}
};

// The math warps, while the first loads are on their way: zeroes what the ring's first round leaves unwritten.
template <class Output>
DEVICE void clear_missing_rows(TileWalk walk, Ring ring, const Operands& operands) {
    bool has_cleared = false;
    for (Tile tile; ring.stage < STAGES && walk.advance(tile);) {
        const auto [a, b] = TileSources(operands, walk.schedule, tile);
        const int stages = min(STAGES - ring.stage, tile.k_blocks);
        if (a.bytes() + b.bytes() < STAGE_BYTES)
            a.clear_rest(ring.a(), stages), b.clear_rest(ring.b(), stages), has_cleared = true;
        ring.stage += stages + Output::STAGES_PER_TILE;
    }
    if (has_cleared) fence_async_proxy(), named_barrier_sync(1, 32 * MATH_WARPS);
}

// The loading warp, in one thread. A stage that the warps read themselves is overwritten through the other proxy.
template <int ELEMENT_BYTES, bool IS_READ_BY_WARPS, class Output>
DEVICE void load_tiles(TileWalk walk, Ring ring, const Operands& operands, const Output& output) {
    const Schedule& schedule = walk.schedule;
    for (Tile tile; walk.advance(tile);) {
        const auto [a, b] = TileSources(operands, schedule, tile);
        const int bytes = a.bytes() + b.bytes();
#pragma unroll 1
        for (int k_block = 0; k_block < tile.k_blocks; ++k_block, ring.advance()) {
            const int k = k_block * (ROW_BYTES / ELEMENT_BYTES);
            ring.wait_until_empty();
            if (IS_READ_BY_WARPS) fence_async_proxy();
            if (Output::extra_arrivals(schedule)) mbarrier_arrive(ring.full());
            mbarrier_arrive_expecting(ring.full(), bytes);
            a.load(ring.a(), k, ring.full(), schedule);
            if (MAX_GROUPS == 1 && schedule.streams_b)
                b.template load<true>(ring.b(), k, ring.full(), schedule);
            else
                b.load(ring.b(), k, ring.full(), schedule);
            output.prefetch(tile, tile.k_blocks - 1 - k_block);
        }
        output.load_addend(ring, tile);
    }
    ring.drain();
}

using StagedA = StagedOperand<A_LAYOUT, BLOCK_M>;
using StagedB = StagedOperand<B_LAYOUT, B_ROWS>;
