// d = tile, rounded to 16 bits. Results leave through the outbox, PART_N columns at a time, while the tensor core is
// busy with later work. The storing warp takes the proxy fence, which would hold up the math warps.
//
// Each warpgroup has half of the outbox: a slab for every 64 columns, or if d is transposed a line for each column.
// The last tile's later parts need not wait for the outbox: in 16 bits each has one of its own, over the idle ring.
#pragma once

#include "persistent/ring.cuh"

constexpr int SLAB_BYTES = 64 * ROW_BYTES;
static_assert(PART_N % 8 == 0 && OUTBOX_BYTES == 2 * ceil_div(PART_N, 64) * SLAB_BYTES);

DEVICE constexpr int columns_of(int part) { return part < PARTS - 1 ? PART_N : SUMMED_N - part * PART_N; }

constexpr bool SPREADS_LAST_TILE = SCALE_BYTES == 0;
static_assert(!SPREADS_LAST_TILE || (PARTS <= STAGES && (PARTS - 1) * OUTBOX_BYTES <= STAGES * STAGE_BYTES));

struct SpareOutbox {
    u32 start, written;

    DEVICE SpareOutbox(const Ring& ring, int part)
        : start(ring.base + (part - 1) * OUTBOX_BYTES), written(Ring{ring.base, 0, 0, part}.written()) {}
};

struct RoundedOutput {
    static constexpr int STAGES_PER_TILE = 0;
    static DEVICE int extra_arrivals(const Schedule&) { return 0; }
    static DEVICE bool clear_rest(const Ring&) { return false; }

    TensorMap d, d_in_short_slabs;
    float4* segments;    // If not null, K is split, and each tile's sums are left here for add_segments.cu.
    int segment_blocks;  // K is summed in segments of this many blocks.
    int transposes;

    DEVICE bool is_transposed() const { return SCALE_BYTES == 0 && transposes; }
    DEVICE void prefetch(const Tile&, int) const {}
    DEVICE void load_addend(Ring&, const Tile&, int, int) const {}

    DEVICE void store_part(u32 half, const Tile& tile, int part, int warpgroup) const {
        const int row = tile.row + 64 * (IS_SIDE_BY_SIDE ? part : warpgroup);
        const int column = tile.column + PART_N * (IS_SIDE_BY_SIDE ? warpgroup : part);
        if (is_transposed()) return tma_store(columns_of(part) == PART_N ? d : d_in_short_slabs, row, column, 0, half);
#pragma unroll
        for (int i = 0; i < PART_N; i += 64)
            if (i < columns_of(part))
                tma_store(i + 64 <= columns_of(part) ? d : d_in_short_slabs, column + i, row, 0,
                          half + i / 64 * SLAB_BYTES);
    }

    // The storing warp, in one thread. Shared memory outlives the stores, since this waits for them.
    DEVICE void store_tiles(TileWalk walk, Ring ring) const {
        if (CAN_SPLIT && segments) return;
        prefetch_tensor_map(d);
        u32 parity = 0;
        for (Tile tile; walk.advance(tile);) {
#pragma unroll
            for (int part = 0; part < PARTS; ++part, parity ^= 1) {
                const bool is_spread = SPREADS_LAST_TILE && walk.is_over(), is_spare = is_spread && part > 0;
                const SpareOutbox spare(ring, part);
                const u32 outbox = is_spare ? spare.start : ring.outbox();
                mbarrier_wait(is_spare ? spare.written : ring.outbox_written(), is_spare ? 0 : parity);
                fence_async_proxy();
                store_part(outbox, tile, part, 0), store_part(outbox + OUTBOX_BYTES / 2, tile, part, 1);
                tma_commit_stores();
                if (is_spread && part < PARTS - 1) continue;
                tma_wait_for_sources<0>();
                mbarrier_arrive(ring.outbox_sent());
            }
        }
    }
};

// A math warp's 16 rows of one part, in registers until there is a good moment to send them.
struct RoundedPart {
    static constexpr int FRAGMENTS = ceil_div(PART_N, 16);
    Fragment fragments[FRAGMENTS] = {};

    DEVICE void take(const Accumulator& sums, int part) {
#pragma unroll
        for (int i = 0; i < PART_N / 4; ++i) {
            if (4 * i >= columns_of(part)) continue;
            u32& pair = fragments[i / 4][i % 4];
            pair = pack_halves(sums[part * PART_N / 2 + 2 * i], sums[part * PART_N / 2 + 2 * i + 1]);
            pin(pair);
        }
    }
};

// A math warp's side of the outbox. Parts must be sent in order.
struct Outbox {
    Ring ring;
    int warp;
    bool is_transposed = false;
    u32 parity = 1;

    DEVICE void send(const RoundedPart& rounded, int part) {
        mbarrier_wait(ring.outbox_sent(), parity);
        parity ^= 1;
        write(rounded, part, ring.outbox(), ring.outbox_written());
    }

    DEVICE void send_last(const RoundedPart& rounded, int part) {
        if (part == 0) return send(rounded, part);
        if (part == 1) named_barrier_sync(1, 32 * MATH_WARPS);  // No wgmma reads the ring any more.
        const SpareOutbox spare(ring, part);
        write(rounded, part, spare.start, spare.written);
    }

    DEVICE void write(const RoundedPart& rounded, int part, u32 outbox, u32 written) const {
        const int lane = lane_index(), count = ceil_div(columns_of(part), 16);
        const u32 half = outbox + warp / 4 * (OUTBOX_BYTES / 2);
        if (is_transposed) {
#pragma unroll
            for (int i = 0; i < RoundedPart::FRAGMENTS; ++i)
                if (i < count) store_fragment_transposed(half + transposed_offset(warp, i), rounded.fragments[i]);
        } else {
            const u32 rows = half + warp % 4 * 16 * ROW_BYTES;
#pragma unroll
            for (int i = 0; i < RoundedPart::FRAGMENTS; ++i) {
                const u32 target = rows + i / 4 * SLAB_BYTES + swizzled(lane % 16, i % 4 * 2 + lane / 16);
                if (i < count) store_fragment(target, rounded.fragments[i]);
            }
        }
        __syncwarp();
        if (lane == 0) mbarrier_arrive(written);
    }
};
