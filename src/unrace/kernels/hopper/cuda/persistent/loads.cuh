// The two warps that fill the ring of a persistent GEMM, one for each operand.
//
// With narrow tiles the rate at which one thread can issue copies sets the pace, so the inner loop decides nothing.
#pragma once

#include "persistent/ring.cuh"

// No tensor map is ever rewritten. Each FP8 group has its own. BF16 groups share theirs, whose third coordinate is the
// group's first line of K. A ragged group starts at a negative second coordinate, where TMA fills in zeros.
constexpr bool HAS_OWN_MAPS = MAX_GROUPS > 1 && SCALE_BYTES > 0, SHARES_MAPS = MAX_GROUPS > 1 && SCALE_BYTES == 0;
constexpr int BLOCK_K = SCALE_BYTES > 0 ? ROW_BYTES : ROW_BYTES / 2;

// A's and B's, for each group or else for each kind of piece: a whole one, a tile's shorter last one, the edge.
struct Operands {
    TensorMap maps[HAS_OWN_MAPS ? MAX_GROUPS : 3][2];
};

// One operand's tile. A pair of CTAs that share it each send a half to both: of the rows if it is K_MAJOR, else of K.
template <bool IS_B>
struct TileSource {
    static constexpr Layout LAYOUT = IS_B ? B_LAYOUT : A_LAYOUT;
    static constexpr int ROWS = IS_B ? BLOCK_N : BLOCK_M, OFFSET = IS_B ? A_BYTES : 0;
    static constexpr int PIECES = LAYOUT == MN_MAJOR ? ceil_div(ROWS, 64) : LAYOUT == K_MAJOR ? 2 : 1;
    const Extent& extent;
    Sharing sharing;
    int row, height;

    DEVICE TileSource(const Schedule& schedule, const Tile& tile)
        : extent(IS_B ? schedule.b : schedule.a),
          sharing(IS_B ? schedule.of_b() : schedule.of_a()),
          row(IS_B ? tile.column : tile.row),
          height(LAYOUT == MN_MAJOR ? 64 : LAYOUT == K_MAJOR && sharing.is_shared ? ceil_div(ROWS, 16) * 8 : ROWS) {}

    // A half past the edge fetches other rows, from one at which no tile begins. A CTA that sent nothing could fall
    // behind its peer.
    DEVICE Piece piece(int i) const {
        Piece piece(extent, row + i * height, min(height, ROWS - i * height));
        if (LAYOUT == K_MAJOR && sharing.is_shared && piece.fetched == 0) piece.row = 1, piece.fetched = piece.height;
        if (piece.height == 0) piece.fetched = 0;
        return piece;
    }

    DEVICE int bytes() const {
        int rows = 0;
#pragma unroll
        for (int i = 0; i < PIECES; ++i) rows += piece(i).fetched;
        return rows * ROW_BYTES;
    }

    // Zeroes the rows that are not fetched, in this and the following stages, and says whether there are any.
    DEVICE bool clear_rest(const Ring& ring, int stages) const {
        if (row + ROWS <= extent.rows) return false;
#pragma unroll 1
        for (int i = 0; i < PIECES; ++i) {
            const Piece own = piece(i);
            for_chunks(own.fetched, own.height, LAYOUT, 64, 32 * MATH_WARPS, [&](u32 offset) {
#pragma unroll
                for (int stage = 0; stage < STAGES; ++stage)
                    if (stage < stages)
                        clear_shared_chunk(ring.a() + OFFSET + i * height * ROW_BYTES + offset + stage * STAGE_BYTES);
            });
        }
        return true;
    }
};

// What one CTA copies of each K block of a tile.
template <bool IS_B>
class Copies {
    using Source = TileSource<IS_B>;
    static constexpr Layout LAYOUT = Source::LAYOUT;
    static constexpr int COUNT = LAYOUT == MN_MAJOR ? Source::PIECES : 1;
    const TensorMap* maps[COUNT];
    int count = 0, row, first_k, first_line, offset, bytes;
    Sharing sharing;

    template <bool IS_SHARED, bool IS_STREAMED, class Task>
    DEVICE void load_blocks(Ring& ring, int k_blocks, int extra_arrivals, Task meanwhile) const {
#pragma unroll 1
        for (int left = k_blocks, k = first_k; left > 0; --left, k += BLOCK_K, ring.advance()) {
            ring.wait_until_empty();
            if (HAS_OWN_MAPS) fence_async_proxy();  // That kernel's warps read a stage through the other proxy.
            if (extra_arrivals) mbarrier_arrive(ring.full());
            mbarrier_arrive_expecting(ring.full(), bytes);
#pragma unroll
            for (int i = 0; i < COUNT; ++i) {
                if (i >= count) break;
                const u32 target = ring.a() + offset + i * 64 * ROW_BYTES;
                const int x = LAYOUT == K_MAJOR ? k : LAYOUT == MN_MAJOR ? row + 64 * i : 0;
                const int y = LAYOUT == MN_MAJOR ? k : row, z = LAYOUT == SHUFFLED ? u32(k) / 16 : first_line;
                if constexpr (IS_SHARED)
                    tma_multicast<IS_STREAMED>(target, *maps[i], x, y, z, ring.full(), sharing.ranks);
                else
                    tma_load<IS_STREAMED>(target, *maps[i], x, y, z, ring.full());
            }
            meanwhile(left - 1);
        }
    }

public:
    DEVICE Copies(const Operands& operands, const Schedule& schedule, const Tile& tile) {
        const Source source(schedule, tile);
        sharing = source.sharing, bytes = source.bytes();
        const int first_piece = LAYOUT == K_MAJOR ? sharing.half : 0;
#pragma unroll
        for (int i = COUNT - 1; i >= 0; --i) {
            const Piece piece = source.piece(first_piece + i);
            const int kind = piece.is_short() ? 2 : piece.height < source.height;
            maps[i] = &operands.maps[HAS_OWN_MAPS ? tile.group : kind][IS_B];
            count += piece.fetched > 0, row = LAYOUT == SHUFFLED ? u32(piece.row) / 16 : piece.row;
        }
        first_k = LAYOUT == K_MAJOR ? 0 : sharing.half * BLOCK_K / 2 - (SHARES_MAPS ? tile.spare_k : 0);
        first_k += CAN_SPLIT ? tile.first_k : 0;
        first_line = SHARES_MAPS ? tile.first_k : 0;
        offset = Source::OFFSET + sharing.half * source.height * (LAYOUT == K_MAJOR ? ROW_BYTES : ROW_BYTES / 2);
    }

    DEVICE void prefetch_map() const {
        if (count > 0) prefetch_tensor_map(*maps[0]);
    }

    // `meanwhile` is told after each block how many are left.
    template <class... Arguments>
    DEVICE void load(bool is_streamed, Arguments&&... arguments) const {
        if (MAX_GROUPS == 1 && is_streamed)
            sharing.is_shared ? load_blocks<true, true>(arguments...) : load_blocks<false, true>(arguments...);
        else
            sharing.is_shared ? load_blocks<true, false>(arguments...) : load_blocks<false, false>(arguments...);
    }
};

// Called by the operand's warp. It works out its first copies while others set up the barriers.
template <bool IS_B, class Output>
DEVICE void load_tiles(TileWalk walk, Ring ring, const Operands& operands, const Output& output) {
    const Schedule& schedule = walk.schedule;
    Tile tile;
    walk.advance(tile);
    Copies<IS_B> copies(operands, schedule, tile);
    if (tile.k_blocks > 0 && elect_one()) copies.prefetch_map();
    Ring::wait_as_mover(schedule, true);
    if (!elect_one()) return;
    for (;; copies = Copies<IS_B>(operands, schedule, tile)) {
        const int extra_arrivals = IS_B ? 0 : Output::extra_arrivals(schedule);
        copies.load(IS_B ? schedule.streams_b : schedule.streams_a, ring, tile.k_blocks, extra_arrivals, [&](int left) {
            if (!IS_B) output.prefetch(tile, left);
        });
        output.load_addend(ring, tile, IS_B, extra_arrivals);
        if (!walk.advance(tile)) break;
    }
    if (!IS_B && schedule.peers()) ring.drain();
}

// A warp with nothing to do yet: DRAM can be asked for an operand's first block sooner than TMA gets to it.
template <bool IS_B>
DEVICE void prefetch_first_block(TileWalk walk) {
    using Source = TileSource<IS_B>;
    Tile tile;
    walk.advance(tile);
    const Lines& lines = IS_B ? walk.schedule.b_lines : walk.schedule.a_lines;
    lines.prefetch<Source::LAYOUT, Source::ROWS, 32>(IS_B ? tile.column : tile.row, Source::ROWS,
                                                     u32(tile.first_k) / BLOCK_K, lane_index());
}

// The math warps, while the first loads are on their way: zeroes what the ring's first round leaves unwritten.
template <class Output>
DEVICE void clear_missing_rows(TileWalk walk, Ring ring) {
    if (!walk.schedule.is_ragged) return;
    bool has_cleared = false;
    for (Tile tile; ring.stage < STAGES && walk.advance(tile);) {
        const int stages = min(STAGES - ring.stage, tile.k_blocks);
        has_cleared |= TileSource<false>(walk.schedule, tile).clear_rest(ring, stages);
        has_cleared |= TileSource<true>(walk.schedule, tile).clear_rest(ring, stages);
        ring.stage += stages;
        for (int i = 0; i < Output::STAGES_PER_TILE && ring.stage < STAGES; ++i, ++ring.stage)
            has_cleared |= Output::clear_rest(ring);
    }
    if (has_cleared) fence_async_proxy();
}

// The whole of a CTA. `multiply` is called by each math warp, and `load_scales` by the warp that is left over.
template <class Output, class Multiply, class LoadScales>
DEVICE void run_warps(const Operands& operands, const Output& output, const Schedule& schedule, Multiply multiply,
                      LoadScales load_scales) {
    const int warp = warp_index();
    const int arrivals_to_fill = 2 + (SCALE_BYTES > 0 ? 32 : 0) + Output::extra_arrivals(schedule);
    const Ring ring = Ring::begin_set_up(schedule, warp, arrivals_to_fill);
    const TileWalk walk(schedule);
    if (warp < MATH_WARPS) {
        grow_registers<MATH_REGISTERS>();
        clear_missing_rows<Output>(walk, ring);
        Ring::wait_as_math_warp(schedule);
        multiply(walk, ring, warp);
    } else {
        shrink_registers<MOVER_REGISTERS>();
        if (warp == A_WARP) {
            load_tiles<false>(walk, ring, operands, output);
        } else if (warp == B_WARP) {
            load_tiles<true>(walk, ring, operands, output);
        } else {
            if (MAX_GROUPS == 1 && warp == SCALES_WARP) prefetch_first_block<false>(walk);
            if (MAX_GROUPS == 1 && warp == STORING_WARP) prefetch_first_block<true>(walk);
            Ring::wait_as_mover(schedule, false);
            if (warp == SCALES_WARP) load_scales(walk, ring);
            if (warp == STORING_WARP && elect_one()) output.store_tiles(walk, ring);
        }
    }
}
