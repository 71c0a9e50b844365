// The order in which a persistent GEMM's CTAs take their tiles.
//
// A cluster is one or two CTAs high, and one or two wide. Tiles are dealt out a cluster's worth at a time, so its
// CTAs are always in the same group and run the same number of steps: no multicast can straddle two groups. Where a
// group has an odd number of rows or columns of tiles, a spare CTA gets a tile that lies outside the matrix. A cluster
// of four may have none to spare, and is only for `matmul`.
#pragma once

#include "common/pieces.cuh"

constexpr int BAND_BITS = 4;
constexpr bool CAN_SPLIT = MAX_GROUPS == 1 && SCALE_BYTES == 0;  // K into groups of `split_blocks`

// A group adds to the matrix `matrix` of the output. Its K is `spare_k` short of whole blocks.
struct Group {
    int matrix, first_k, k_blocks, spare_k;
};

// How a CTA comes by an operand's tile. If it is shared, the CTA sends its `half` to the two that are in `ranks`.
struct Sharing {
    int is_shared, half;
    int ranks;
};

// Counted in clusters' worth of tiles. The flags are 0 or 1. CTAs one above another share B, and those side by side A.
struct Schedule {
    Divisor by_group, by_band, by_last_height, by_clusters;
    Lines a_lines, b_lines;
    int rows, columns, total, shares_a, shares_b, streams_a, streams_b, is_ragged, split_blocks;
    Extent a, b;
    Group groups[MAX_GROUPS];

    DEVICE int peers() const { return shares_a + shares_b; }
    DEVICE int rank() const { return blockIdx.x & ((1 << peers()) - 1); }
    DEVICE int row_in_cluster() const { return blockIdx.x & shares_b; }
    DEVICE int column_in_cluster() const { return blockIdx.x >> shares_b & shares_a; }

    DEVICE Sharing of_a() const { return {shares_a, column_in_cluster(), shares_b ? 0b101 << row_in_cluster() : 0b11}; }
    DEVICE Sharing of_b() const { return {shares_b, row_in_cluster(), 0b11 << 2 * column_in_cluster()}; }
};

struct Tile : Group {
    int group, row, column;
};

class TileWalk {
public:
    const Schedule& schedule;

    DEVICE explicit TileWalk(const Schedule& schedule) : schedule(schedule), next(blockIdx.x >> schedule.peers()) {}

    DEVICE bool is_over() const { return next >= schedule.total; }

    // Goes back and forth along bands 2^BAND_BITS tiles high, so that the tiles in flight share their operands in L2.
    DEVICE bool advance(Tile& tile) {
        if (is_over()) return false;
        tile.group = MAX_GROUPS == 1 && !CAN_SPLIT ? 0 : schedule.by_group.divide(next);
        const u32 in_group = next - tile.group * schedule.rows * schedule.columns;
        const int band_bits = BAND_BITS - schedule.shares_b;
        const u32 band = schedule.by_band.divide(in_group), first_row = band << band_bits;
        const u32 in_band = in_group - first_row * schedule.columns;
        const int height = min(1 << band_bits, schedule.rows - int(first_row));
        const int across = height >> band_bits ? in_band >> band_bits : schedule.by_last_height.divide(in_band);
        const int row = first_row + in_band - across * height;
        const int column = band % 2 ? schedule.columns - 1 - across : across;
        tile.row = ((row << schedule.shares_b) + schedule.row_in_cluster()) * BLOCK_M;
        tile.column = ((column << schedule.shares_a) + schedule.column_in_cluster()) * BLOCK_N;
        static_cast<Group&>(tile) = schedule.groups[MAX_GROUPS == 1 ? 0 : tile.group];
        if (CAN_SPLIT) {
            const int skipped = tile.group * schedule.split_blocks;
            tile.first_k = 64 * skipped, tile.k_blocks = min(schedule.split_blocks, tile.k_blocks - skipped);
        }
        step();
        return true;
    }

private:
    int next;

    // Groups come deepest first. Every other wave is dealt backwards, so no cluster gets the deepest tile of each.
    DEVICE void step() {
        const int clusters = gridDim.x >> schedule.peers();
        if (MAX_GROUPS == 1) {
            next += clusters;
        } else {
            const int wave = schedule.by_clusters.divide(next);
            next = 2 * (wave + 1) * clusters - 1 - next;
        }
    }
};
