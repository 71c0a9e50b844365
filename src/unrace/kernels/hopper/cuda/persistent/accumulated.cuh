// d = c + tile, in FP32 and with no atomics. c may be d, another tensor, or absent.
//
// After a tile's last K block, c comes through the ring 64 columns at a time. The math warps add to it in place, and
// the storing warp sends each stage on and releases it. So c arrives, and d leaves, while the tensor core is busy.
#pragma once

#include "persistent/ring.cuh"

static_assert(PART_N == 64 && PARTS * PART_N == BLOCK_N);
constexpr int SLAB_BYTES = BLOCK_M * ROW_BYTES;  // 32 columns
static_assert(2 * SLAB_BYTES <= STAGE_BYTES);

struct AccumulatedOutput {
    static constexpr int STAGES_PER_TILE = PARTS;

    // A CTA may release a stage to its peer only once the peer has begun the same round. Multicast sees to that for
    // operands. For c, the peer's warp for A arrives on `full`. A cluster has at most two CTAs.
    static DEVICE int extra_arrivals(const Schedule& schedule) { return schedule.peers(); }

    // Zeroes the part of a stage that c leaves alone, and says whether there is one.
    static DEVICE bool clear_rest(const Ring& ring) {
#pragma unroll 1
        for (int i = 2 * SLAB_BYTES + 16 * threadIdx.x; i < STAGE_BYTES; i += 16 * 32 * MATH_WARPS)
            clear_shared_chunk(ring.a() + i);
        return STAGE_BYTES > 2 * SLAB_BYTES;
    }

    TensorMap c, d;
    int has_c;

    // Brings c into L2 during a tile's last K blocks.
    DEVICE void prefetch(const Tile& tile, int k_blocks_left) const {
        if (has_c && k_blocks_left < 2 * PARTS)
            tma_prefetch(c, tile.column + BLOCK_N - 32 * (k_blocks_left + 1), tile.row, tile.matrix);
    }

    // Each operand's warp loads one of a part's two slabs.
    DEVICE void load_addend(Ring& ring, const Tile& tile, int slab, bool tells_peer) const {
#pragma unroll 1
        for (int column = tile.column; column < tile.column + BLOCK_N; column += PART_N, ring.advance()) {
            ring.wait_until_empty();
            fence_async_proxy();
            if (tells_peer) mbarrier_arrive_in_cta(ring.full(), ~blockIdx.x & 1);
            mbarrier_arrive_expecting(ring.full(), has_c ? SLAB_BYTES : 0);
            if (!has_c) continue;
            tma_load(ring.a() + slab * SLAB_BYTES, c, column + 32 * slab, tile.row, tile.matrix, ring.full());
        }
    }

    // Called by each math warp.
    DEVICE void add(const Accumulator& sums, Ring& ring, int warp) const {
        const int lane = fresh_lane_index();
        // Odd rows take their columns in another order, or they would be in the banks of the even rows.
        const bool is_odd = lane / 4 % 2;
#pragma unroll
        for (int part = 0; part < PARTS; ++part, ring.advance()) {
            ring.wait_until_full();
            const auto address = [&](int i) {
                const int slab = i / 8, eight = i / 2 % 4 ^ 2 * is_odd, row = 16 * warp + i % 2 * 8;
                return ring.a() + slab * SLAB_BYTES + row * ROW_BYTES + swizzled(lane / 4, 2 * eight + lane % 4 / 2) +
                       lane % 2 * 8;
            };
            float2 addends[PART_N / 4] = {};
            if (has_c) {
#pragma unroll
                for (int i = 0; i < PART_N / 4; ++i) addends[i] = load_shared_pair(address(i));
            }
#pragma unroll
            for (int i = 0; i < PART_N / 4; ++i) {
                const float *own = sums + part * PART_N / 2 + 2 * i, *other = sums + part * PART_N / 2 + 2 * (i ^ 4);
                const float2 sum = {is_odd ? other[0] : own[0], is_odd ? other[1] : own[1]};
                store_shared_pair(address(i), {addends[i].x + sum.x, addends[i].y + sum.y});
            }
            __syncwarp();
            if (lane == 0) mbarrier_arrive(ring.written());
        }
    }

    // The storing warp, in one thread. `written` completes only in the rounds in which its stage holds results.
    DEVICE void store_tiles(TileWalk walk, Ring ring) const {
        u32 parities = 0;
        for (Tile tile; walk.advance(tile);) {
            ring.stage = u32(ring.stage + tile.k_blocks) % STAGES;
#pragma unroll 1
            for (int column = tile.column; column < tile.column + BLOCK_N; column += PART_N, ring.advance()) {
                mbarrier_wait(ring.written(), parities >> ring.stage & 1);
                parities ^= 1 << ring.stage;
                fence_async_proxy();
                tma_store(d, column, tile.row, tile.matrix, ring.a());
                tma_store(d, column + 32, tile.row, tile.matrix, ring.a() + SLAB_BYTES);
                tma_commit_stores();
                tma_wait_for_sources<0>();
                for (int rank = 0; rank <= walk.schedule.peers(); ++rank)
                    mbarrier_arrive_in_cta(ring.empty(), rank, MATH_WARPS);
            }
        }
    }
};
