// What the GEMM kernels share: the order of tiles, and the ring of stages that TMA fills.
//
// A CTA is eight math warps, 16 rows each, and a loading warpgroup. It stays resident and takes tile after tile.
// A stage holds 128 bytes of K for a tile of A and of B. Its `full` barrier completes when the bytes have landed;
// its `empty` barrier when every math warp, in every CTA that this CTA sends to, has finished reading.
//
// Set by the host: BLOCK_N, STAGES, CLUSTER_M, CLUSTER_N, MAX_GROUPS, A_LAYOUT, B_LAYOUT, B_SLAB_ROWS, BAND_ROWS.
#pragma once

#include "wgmma.cuh"

enum Layout { K_MAJOR, MN_MAJOR, SHUFFLED };

constexpr int BLOCK_M = 128;
constexpr int MATH_WARPS = 8;
constexpr int THREADS = 32 * MATH_WARPS + 128;
constexpr int CLUSTER_SIZE = CLUSTER_M * CLUSTER_N;
constexpr int ROW_BYTES = 128;
constexpr int A_SLAB_ROWS = 64;
constexpr int A_BYTES = BLOCK_M * ROW_BYTES;
constexpr int STAGE_BYTES = A_BYTES + BLOCK_N * ROW_BYTES;

// Each group has tensor maps of its own, so none is ever rewritten and TMA zero-fills each group's ragged end.
struct Operands {
    struct {
        TensorMap a, b;
    } of_group[MAX_GROUPS];
};

// Counted in clusters' worth of tiles. Group g covers the K blocks from first_k_block[g] up to the next group's.
struct Schedule {
    Divisor by_group, by_band, by_last_height;
    int rows, columns, total;
    int first_k_block[MAX_GROUPS + 1];
};

struct Corner {
    int row, column;
};

// `index` counts clusters' worth of tiles within the group.
struct Tile {
    int group, index, first_k_block, k_blocks;
};

// Deals out whole clusters' worth of tiles, so the CTAs of a cluster are always in the same group and run the same
// number of steps. Where a group's tile count is odd, the spare CTA gets a tile that lies outside the matrix.
class TileWalk {
    const Schedule& schedule;
    int next = blockIdx.x / CLUSTER_SIZE;

public:
    DEVICE explicit TileWalk(const Schedule& schedule) : schedule(schedule) {}

    DEVICE bool advance(Tile& tile) {
        if (next >= schedule.total) return false;
        tile.group = MAX_GROUPS == 1 ? 0 : schedule.by_group.divide(next);
        tile.index = next - tile.group * schedule.rows * schedule.columns;
        tile.first_k_block = schedule.first_k_block[tile.group];
        tile.k_blocks = schedule.first_k_block[tile.group + 1] - tile.first_k_block;
        next += gridDim.x / CLUSTER_SIZE;
        return true;
    }

    // Goes back and forth along bands of rows, so that the tiles in flight share their operands in L2.
    DEVICE Corner corner_of(const Tile& tile) const {
        const u32 band = schedule.by_band.divide(tile.index), in_band = tile.index - band * BAND_ROWS * schedule.columns;
        const int height = min(BAND_ROWS, schedule.rows - int(band) * BAND_ROWS);
        const int across = height == BAND_ROWS ? in_band / BAND_ROWS : schedule.by_last_height.divide(in_band);
        const int row = band * BAND_ROWS + in_band - across * height;
        const int column = band % 2 ? schedule.columns - 1 - across : across;
        const int rank = blockIdx.x % CLUSTER_SIZE;
        return {(row * CLUSTER_M + rank % CLUSTER_M) * BLOCK_M, (column * CLUSTER_N + rank / CLUSTER_M) * BLOCK_N};
    }
};

// One thread's position in the ring. EXTRA_BYTES of shared memory lie between the stages and the barriers.
template <int EXTRA_BYTES>
struct StageRing {
    u32 base;
    int stage = 0;
    u32 parity = 0;

    DEVICE u32 extra() const { return base + STAGES * STAGE_BYTES; }
    DEVICE u32 a() const { return base + stage * STAGE_BYTES; }
    DEVICE u32 b() const { return a() + A_BYTES; }
    DEVICE u32 full() const { return extra() + EXTRA_BYTES + stage * 8; }
    DEVICE u32 empty() const { return full() + STAGES * 8; }

    DEVICE void wait_until_full() const { mbarrier_wait(full(), parity); }
    DEVICE void wait_until_empty() const { mbarrier_wait<true>(empty(), parity ^ 1); }

    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }

    // Called by each math warp once its own wgmmas on this stage are complete.
    DEVICE void release() const {
        const int lane = lane_index(), rank = blockIdx.x % CLUSTER_SIZE;
        if constexpr (CLUSTER_SIZE == 1) {
            if (lane == 0) mbarrier_arrive(empty());
        } else {
            const bool is_sender = CLUSTER_SIZE == 2 || lane % CLUSTER_M == rank % CLUSTER_M || lane / CLUSTER_M == rank / CLUSTER_M;
            if (lane < CLUSTER_SIZE && is_sender) mbarrier_arrive_in_cta(empty(), lane);
        }
    }

    // Called by the whole CTA, before anything else.
    static DEVICE StageRing set_up(int arrivals_to_fill) {
        const u32 base = shared_base();
        if (threadIdx.x < STAGES) {
            const StageRing ring{base, int(threadIdx.x)};
            mbarrier_init(ring.full(), arrivals_to_fill);
            mbarrier_init(ring.empty(), MATH_WARPS * (CLUSTER_M + CLUSTER_N - 1));
            fence_mbarrier_init();
        }
        __syncthreads();
        if constexpr (CLUSTER_SIZE > 1) cluster_arrive_relaxed(), cluster_wait();
        return {base};
    }

    // The CTA must outlive the arrivals that its peers still owe it.
    DEVICE void drain() {
#if !BOUNDED_WAITS
        if constexpr (CLUSTER_SIZE > 1)
#endif
            for (int i = 0; i < STAGES; ++i, advance()) wait_until_empty();
    }
};

// A tile is loaded in slabs of rows. The SHARERS CTAs that need the same tile each send their share to all.
template <Layout LAYOUT, int ROWS, int SLAB_ROWS, int SHARERS, int ELEMENT_BYTES>
DEVICE void load_tile(u32 target, const TensorMap& map, int row, int k_block, u32 barrier, int share, int ranks) {
    constexpr int SLABS = ROWS / SLAB_ROWS / SHARERS;
    static_assert(SLABS * SLAB_ROWS * SHARERS == ROWS);
    const int k = k_block * (ROW_BYTES / ELEMENT_BYTES);
#pragma unroll
    for (int i = 0; i < SLABS; ++i) {
        const int offset = (share * SLABS + i) * SLAB_ROWS, first = row + offset;
        const int3 at = LAYOUT == K_MAJOR ? int3{k, first, 0} : LAYOUT == MN_MAJOR ? int3{first, k, 0} : int3{0, first / 16, k / 16};
        if constexpr (SHARERS == 1)
            tma_load(target + offset * ROW_BYTES, map, at.x, at.y, at.z, barrier);
        else
            tma_multicast(target + offset * ROW_BYTES, map, at.x, at.y, at.z, barrier, ranks);
    }
}

template <int ELEMENT_BYTES, class Ring>
DEVICE void fill_stage(const Ring& ring, const Operands& operands, int group, Corner corner, int k_block) {
    const int rank = blockIdx.x % CLUSTER_SIZE, rank_m = rank % CLUSTER_M, rank_n = rank / CLUSTER_M;
    const int same_rows = (1 | 1 << CLUSTER_M) << rank_m, same_columns = 3 << rank_n * CLUSTER_M;
    const auto& maps = operands.of_group[group];
    mbarrier_arrive_expecting(ring.full(), STAGE_BYTES);
    load_tile<A_LAYOUT, BLOCK_M, A_SLAB_ROWS, CLUSTER_N, ELEMENT_BYTES>(ring.a(), maps.a, corner.row, k_block, ring.full(), rank_n, same_rows);
    load_tile<B_LAYOUT, BLOCK_N, B_SLAB_ROWS, CLUSTER_M, ELEMENT_BYTES>(ring.b(), maps.b, corner.column, k_block, ring.full(), rank_m, same_columns);
}

// A stage's operand as wgmma reads it: four steps of 32 bytes of K.
template <Layout LAYOUT, int SLAB_ROWS>
class StagedOperand {
    static constexpr int LEADING_BYTES = LAYOUT == K_MAJOR ? 16 : LAYOUT == MN_MAJOR ? SLAB_ROWS * ROW_BYTES : SLAB_ROWS * 16;
    static constexpr int STEP_BYTES = LAYOUT == K_MAJOR ? 32 : LAYOUT == MN_MAJOR ? 16 * ROW_BYTES : 2 * LEADING_BYTES;
    Descriptor descriptor;

public:
    static constexpr int STEPS = 4;

    DEVICE explicit StagedOperand(u32 address)
        : descriptor(address, LEADING_BYTES, LAYOUT == SHUFFLED ? 128 : 1024, LAYOUT != SHUFFLED) {}

    DEVICE u64 at(int step, int row = 0) const { return descriptor.at(step * STEP_BYTES + row * ROW_BYTES); }
};

using StagedA = StagedOperand<A_LAYOUT, A_SLAB_ROWS>;
using StagedB = StagedOperand<B_LAYOUT, B_SLAB_ROWS>;
