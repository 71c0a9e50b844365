// The order in which a persistent GEMM's CTAs take their tiles.
//
// The one or two CTAs of a cluster lie one above another. Tiles are dealt out a cluster's worth at a time, so those
// CTAs are always in the same group and run the same number of steps: no multicast can straddle two groups. Where a
// group has an odd number of rows of tiles, the spare CTA gets a tile that lies outside the matrix.
#pragma once

#include "common/pieces.cuh"

constexpr int BLOCK_M = 128, BAND_BITS = 4;

// A group adds to the matrix `matrix` of the output. Its scales begin at `first_k_block`.
struct Group {
    int matrix, first_k_block, k_blocks;
};

// Counted in clusters' worth of tiles. `is_paired` is 1 if a cluster has two CTAs, or else 0.
struct Schedule {
    Divisor by_group, by_band, by_last_height;
    int rows, columns, total, is_paired, streams_b;
    Extent a, b;
    Group groups[MAX_GROUPS];

    DEVICE int rank() const { return blockIdx.x & is_paired; }
};

struct Tile : Group {
    int group, row, column;
};

class TileWalk {
public:
    const Schedule& schedule;

    DEVICE explicit TileWalk(const Schedule& schedule) : schedule(schedule), next(blockIdx.x >> schedule.is_paired) {}

    // Goes back and forth along bands 2^BAND_BITS tiles high, so that the tiles in flight share their operands in L2.
    DEVICE bool advance(Tile& tile) {
        if (next >= schedule.total) return false;
        tile.group = MAX_GROUPS == 1 ? 0 : schedule.by_group.divide(next);
        const u32 in_group = next - tile.group * schedule.rows * schedule.columns;
        const int band_bits = BAND_BITS - schedule.is_paired;
        const u32 band = schedule.by_band.divide(in_group), first_row = band << band_bits;
        const u32 in_band = in_group - first_row * schedule.columns;
        const int height = min(1 << band_bits, schedule.rows - int(first_row));
        const int across = height >> band_bits ? in_band >> band_bits : schedule.by_last_height.divide(in_band);
        tile.row = (((first_row + in_band - across * height) << schedule.is_paired) + schedule.rank()) * BLOCK_M;
        tile.column = (band % 2 ? schedule.columns - 1 - across : across) * BLOCK_N;
        static_cast<Group&>(tile) = schedule.groups[tile.group];
        next += gridDim.x >> schedule.is_paired;
        return true;
    }

private:
    int next;
};
