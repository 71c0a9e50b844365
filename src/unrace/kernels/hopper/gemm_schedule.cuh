// The order in which a persistent GEMM's CTAs take their tiles.
//
// The CLUSTER_M CTAs of a cluster lie one above another. Tiles are dealt out a cluster's worth at a time, so those
// CTAs are always in the same group and run the same number of steps: no multicast can straddle two groups. Where a
// group has an odd number of rows of tiles, the spare CTA gets a tile that lies outside the matrix.
#pragma once

#include "ptx.cuh"

constexpr int BLOCK_M = 128;

// Counted in clusters' worth of tiles. Group g covers the K blocks from first_k_block[g] up to the next group's.
struct Schedule {
    Divisor by_group, by_band, by_last_height;
    int rows, columns, total;
    int first_k_block[MAX_GROUPS + 1];
};

struct Tile {
    int group, row, column, first_k_block, k_blocks;
};

DEVICE int cluster_rank() { return blockIdx.x % CLUSTER_M; }

class TileWalk {
    const Schedule& schedule;
    int next = blockIdx.x / CLUSTER_M;

public:
    DEVICE explicit TileWalk(const Schedule& schedule) : schedule(schedule) {}

    // Goes back and forth along bands of BAND_ROWS rows, so that the tiles in flight share their operands in L2.
    DEVICE bool advance(Tile& tile) {
        if (next >= schedule.total) return false;
        tile.group = MAX_GROUPS == 1 ? 0 : schedule.by_group.divide(next);
        const u32 in_group = next - tile.group * schedule.rows * schedule.columns;
        const u32 band = schedule.by_band.divide(in_group), in_band = in_group - band * BAND_ROWS * schedule.columns;
        const int height = min(BAND_ROWS, schedule.rows - int(band) * BAND_ROWS);
        const int across = height == BAND_ROWS ? in_band / BAND_ROWS : schedule.by_last_height.divide(in_band);
        tile.row = ((band * BAND_ROWS + in_band - across * height) * CLUSTER_M + cluster_rank()) * BLOCK_M;
        tile.column = (band % 2 ? schedule.columns - 1 - across : across) * BLOCK_N;
        tile.first_k_block = schedule.first_k_block[tile.group];
        tile.k_blocks = schedule.first_k_block[tile.group + 1] - tile.first_k_block;
        next += gridDim.x / CLUSTER_M;
        return true;
    }
};
