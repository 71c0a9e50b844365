// d = tile, rounded to 16 bits. Results leave through the outbox, in PARTS parts, while the tensor core is
// busy with later work. The storing warp takes the proxy fence, which would hold up the math warps.
#pragma once

#include "persistent/ring.cuh"

constexpr int PART_N = BLOCK_N / PARTS;
constexpr int SLAB_BYTES = BLOCK_M * ROW_BYTES;  // 64 columns
static_assert(PART_N % 16 == 0 && OUTBOX_BYTES == (PART_N + 63) / 64 * SLAB_BYTES);

struct RoundedOutput {
    static constexpr int STAGES_PER_TILE = 0;
    static DEVICE int extra_arrivals(const Schedule&) { return 0; }

    TensorMap d, d_in_short_slabs;  // The second is for a part's last columns, if they are fewer than 64.
    int segment_blocks;             // K is summed in segments of this many blocks.

    DEVICE void prefetch(const Tile&, int) const {}
    DEVICE void load_addend(Ring&, const Tile&) const {}

    // The storing warp, in one thread. Shared memory outlives the stores, since this waits for each.
    DEVICE void store_tiles(TileWalk walk, Ring ring) const {
        u32 parity = 0;
        for (Tile tile; walk.advance(tile);) {
            for (int column = tile.column; column < tile.column + BLOCK_N; column += PART_N, parity ^= 1) {
                mbarrier_wait(ring.outbox_written(), parity);
                fence_async_proxy();
#pragma unroll
                for (int i = 0; i < PART_N; i += 64)
                    tma_store(i + 64 <= PART_N ? d : d_in_short_slabs, column + i, tile.row, 0,
                              ring.outbox() + i / 64 * SLAB_BYTES);
                tma_commit_stores();
                tma_wait_for_sources<0>();
                mbarrier_arrive(ring.outbox_sent());
            }
        }
    }
};

// A math warp's 16 rows of one part, in registers until there is a good moment to send them.
struct RoundedPart {
    Fragment fragments[PART_N / 16] = {};

    DEVICE void take(const Accumulator& sums, int part) {
#pragma unroll
        for (int i = 0; i < PART_N / 16; ++i) pack_fragment(fragments[i], sums + part * PART_N / 2 + 8 * i);
        pin(fragments);
    }
};

// A math warp's side of the outbox. Parts must be sent in order.
struct Outbox {
    Ring ring;
    int warp;
    u32 parity = 1;

    DEVICE void send(const RoundedPart& part) {
        const int lane = lane_index();
        const u32 rows = ring.outbox() + 16 * warp * ROW_BYTES;
        mbarrier_wait(ring.outbox_sent(), parity);
        parity ^= 1;
#pragma unroll
        for (int i = 0; i < PART_N / 16; ++i)
            store_fragment(rows + i / 4 * SLAB_BYTES + swizzled(lane % 16, i % 4 * 2 + lane / 16), part.fragments[i]);
        __syncwarp();
        if (lane == 0) mbarrier_arrive(ring.outbox_written());
    }
};
