// d = a b^T in TF32 and each row's sum of squares, for a tall BF16 a and a few FP32 rows of b: what both kernels share.
//
// Memory is the limit, so the products are left to mma.sync. That is synchronous: no register is ever in flight.
// A sum may take K in any order, so each lane loads eight adjacent values of a and of b, and these stand in for the
// scattered positions that the instruction assigns to that lane.
//
// A warp covers ROW_TILES x 16 rows and COLUMN_TILES x 8 columns. K is shared out among the CTAs of a cluster and
// K_WARPS warps of each; their sums are added in a fixed order.
// Grid: (CTAs of a cluster x splits x row blocks, column blocks).
#pragma once

#include "common/ptx.cuh"

constexpr int WARPS = 8;
constexpr int ROW_WARPS = WARPS / K_WARPS;
constexpr int STEP_K = 32;
constexpr int BLOCK_K = 64;  // Splits begin at multiples of this.
constexpr int WARP_ROWS = 16 * ROW_TILES, ROWS = ROW_WARPS * WARP_ROWS, COLUMNS = 8 * COLUMN_TILES;
// Results are moved in quads of four floats. A row's last quad holds four parts of its sum of squares.
constexpr int ROW_QUADS = COLUMNS / 4 + 1, QUADS = ROWS * ROW_QUADS;
constexpr int PITCH_BYTES = 16 * ROW_QUADS, RESULT_BYTES = 16 * QUADS;
constexpr int MAX_CLUSTER = 16;

// The first `longer_splits` splits take one block more than `split_blocks`. A cluster has 2^cluster_bits CTAs.
struct Problem {
    float *d, *square_sums;
    i64 d_split_stride, d_row_stride;
    Divisor by_splits;
    int m, n, splits, split_blocks, longer_splits, cluster_bits, is_d_aligned;
};

// What this CTA works on.
struct Work {
    u32 base = shared_base();
    int rank, split, first_row, first_own_row, first_column, first_block, blocks;

    DEVICE explicit Work(const Problem& p) {
        const int cluster = blockIdx.x >> p.cluster_bits, row_block = p.by_splits.divide(cluster);
        rank = blockIdx.x - (cluster << p.cluster_bits), split = cluster - row_block * p.splits;
        // TMA is slow to fill in rows past the end, so the last block of rows overlaps the one before.
        first_own_row = row_block * ROWS, first_row = max(0, min(first_own_row, p.m - ROWS));
        first_column = blockIdx.y * COLUMNS;
        const int in_split = p.split_blocks + (split < p.longer_splits), skipped = in_split * rank >> p.cluster_bits;
        first_block = split * p.split_blocks + min(split, p.longer_splits) + skipped;
        blocks = (in_split * (rank + 1) >> p.cluster_bits) - skipped;
    }
};

struct Step {
    uint4 a[2 * ROW_TILES];
    float4 b[COLUMN_TILES][2];
};

struct Sums {
    float products[ROW_TILES][COLUMN_TILES][4];
    float squares[2 * ROW_TILES];
};

DEVICE u32 round_to_tf32(float value) {
    u32 rounded;
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
    return rounded;
}

DEVICE void mma_tf32(float (&d)[4], float2 upper_row, float2 lower_row, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
        "%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(__float_as_uint(upper_row.x)), "r"(__float_as_uint(lower_row.x)), "r"(__float_as_uint(upper_row.y)),
          "r"(__float_as_uint(lower_row.y)), "r"(b0), "r"(b1));
}

DEVICE void accumulate(Sums& sums, const Step& step) {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
        float2 a[2 * ROW_TILES];
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; ++i) {
            a[i] = unpack_halves((&step.a[i].x)[pair]);
            sums.squares[i] = fmaf(a[i].y, a[i].y, fmaf(a[i].x, a[i].x, sums.squares[i]));
        }
#pragma unroll
        for (int j = 0; j < COLUMN_TILES; ++j) {
            const float* b = &step.b[j][pair / 2].x + pair % 2 * 2;
            const u32 b0 = round_to_tf32(b[0]), b1 = round_to_tf32(b[1]);
#pragma unroll
            for (int i = 0; i < ROW_TILES; ++i) mma_tf32(sums.products[i][j], a[2 * i], a[2 * i + 1], b0, b1);
        }
    }
}

DEVICE void publish(const Sums& sums, u32 results) {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; ++i) {
        const u32 row = results + PITCH_BYTES * (8 * i + lane / 4);
#pragma unroll
        for (int j = 0; j < COLUMN_TILES; ++j) {
            const float* pair = sums.products[i / 2][j] + i % 2 * 2;
            store_shared_pair(row + 32 * j + lane % 4 * 8, {pair[0], pair[1]});
        }
        store_shared(row + 4 * (COLUMNS + lane % 4), sums.squares[i]);
    }
}

DEVICE void store_quad(const Problem& p, const Work& work, u32 index, float4 quad) {
    const int row = work.first_row + index / ROW_QUADS, column = work.first_column + index % ROW_QUADS * 4;
    if (row < work.first_own_row || row >= p.m) return;
    float* target = p.d + work.split * p.d_split_stride + row * p.d_row_stride + column;
    if (index % ROW_QUADS == ROW_QUADS - 1) {
        if (work.first_column == 0) p.square_sums[i64(work.split) * p.m + row] = (quad.x + quad.y) + (quad.z + quad.w);
    } else if (p.is_d_aligned) {
        if (column < p.n) *reinterpret_cast<float4*>(target) = quad;
    } else {
#pragma unroll
        for (int i = 0; i < 4; ++i)
            if (column + i < p.n) target[i] = (&quad.x)[i];
    }
}

// In a cluster, runs of 32 quads are dealt out to the CTAs in turn, and each run arrives once from every CTA.
struct Inbox {
    static constexpr int RUNS = ceil_div(QUADS, 32), RUN_BYTES = 16 * 32;
    u32 full;

    DEVICE u32 run(int index) const { return full + 16 + index * RUN_BYTES + 16 * lane_index(); }

    // Called by the whole CTA, before anything else.
    DEVICE void set_up(const Problem& p, const Work& work) const {
        if (p.cluster_bits == 0) return;
        if (threadIdx.x == 0) {
            const int own_runs = (RUNS - work.rank + (1 << p.cluster_bits) - 1) >> p.cluster_bits;
            mbarrier_init(full, 1);
            mbarrier_arrive_expecting(full, own_runs * RUN_BYTES << p.cluster_bits);
            fence_mbarrier_init();
        }
        __syncwarp();
        cluster_arrive_relaxed();
    }
};

// Adds up the warps' results, and in a cluster then the CTAs'. Called by the whole CTA.
template <int THREADS>
DEVICE void reduce(const Problem& p, const Work& work, const Inbox& inbox, int warp) {
    const auto own_quad = [&](int i) {
        return add_quads<K_WARPS>(work.base + 16 * min(i, QUADS - 1), K_WARPS, RESULT_BYTES);
    };
    __syncthreads();
    if (p.cluster_bits == 0) {
#pragma unroll
        for (int i = threadIdx.x, turn = 0; turn < ceil_div(QUADS, THREADS); i += THREADS, ++turn)
            if (i < QUADS) store_quad(p, work, i, own_quad(i));
        return;
    }
    const int ctas = 1 << p.cluster_bits, lane = lane_index();
    cluster_wait();  // Every CTA of the cluster has started.
#pragma unroll 1
    for (int run = warp; run < Inbox::RUNS; run += THREADS / 32) {
        const int owner = run & (ctas - 1);
        const float4 quad = own_quad(32 * run + lane);
        store_quad_async(inbox.run(run - owner + work.rank), owner, &quad.x, inbox.full);
    }
    mbarrier_wait_for_cluster(inbox.full, 0);
#pragma unroll 1
    for (int first = warp * ctas; first + work.rank < Inbox::RUNS; first += THREADS / 32 * ctas) {
        const float4 quad = add_quads<MAX_CLUSTER>(inbox.run(first), ctas, Inbox::RUN_BYTES);
        if (const int i = 32 * (first + work.rank) + lane; i < QUADS) store_quad(p, work, i, quad);
    }
}
