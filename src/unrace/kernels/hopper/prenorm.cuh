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

#include "ptx.cuh"

constexpr int WARPS = 8;
constexpr int ROW_WARPS = WARPS / K_WARPS;
constexpr int STEP_K = 32;
constexpr int BLOCK_K = 64;  // Splits begin at multiples of this.
constexpr int WARP_ROWS = 16 * ROW_TILES, ROWS = ROW_WARPS * WARP_ROWS, COLUMNS = 8 * COLUMN_TILES;
constexpr int PITCH = COLUMNS + 1;  // A row of results ends with its sum of squares.
constexpr int RESULTS = ROWS * PITCH;
constexpr int MAX_CLUSTER = 16;

// The first `longer_splits` splits take one block more than `split_blocks`. A cluster has 2^cluster_bits CTAs.
struct Problem {
    float *d, *square_sums;
    i64 d_split_stride, d_row_stride;
    Divisor by_splits;
    int m, n, splits, split_blocks, longer_splits, cluster_bits;
};

// What this CTA works on.
struct Work {
    u32 base = shared_base();
    int rank, split, first_row, first_column, first_block, blocks;

    DEVICE explicit Work(const Problem& p) {
        const int cluster = blockIdx.x >> p.cluster_bits, row_block = p.by_splits.divide(cluster);
        rank = blockIdx.x - (cluster << p.cluster_bits), split = cluster - row_block * p.splits;
        first_row = row_block * ROWS, first_column = blockIdx.y * COLUMNS;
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
        const u32 row = results + 4 * PITCH * (8 * i + lane / 4);
#pragma unroll
        for (int j = 0; j < 2 * COLUMN_TILES; ++j)
            store_shared(row + 4 * (j / 2 * 8 + lane % 4 * 2 + j % 2), sums.products[i / 2][j / 2][i % 2 * 2 + j % 2]);
        float squares = sums.squares[i];
        squares += __shfl_xor_sync(~0u, squares, 1);
        squares += __shfl_xor_sync(~0u, squares, 2);
        if (lane % 4 == 0) store_shared(row + 4 * COLUMNS, squares);
    }
}

template <int MOST>
DEVICE float add_up(u32 first, int count, int stride) {
    float total = 0;
#pragma unroll
    for (int i = 0; i < MOST; ++i)
        if (i < count) total += load_shared(first + 4 * i * stride);
    return total;
}

DEVICE void store_result(const Problem& p, const Work& work, u32 index, float value) {
    const int row = work.first_row + index / PITCH, column = work.first_column + index % PITCH;
    const bool is_square = index % PITCH == COLUMNS;
    float* target = is_square ? p.square_sums + i64(work.split) * p.m + row
                              : p.d + work.split * p.d_split_stride + row * p.d_row_stride + column;
    if (row < p.m && (is_square ? work.first_column == 0 : column < p.n)) *target = value;
}

// Adds up the warps' results. In a cluster, each CTA then collects a share from all.
// Called by the whole CTA, which began with `cluster_arrive_relaxed` if it is in a cluster.
template <int THREADS>
DEVICE void reduce(const Problem& p, const Work& work, u32 inbox) {
    __syncthreads();
    if (p.cluster_bits == 0) {
#pragma unroll 4
        for (int i = threadIdx.x; i < RESULTS; i += THREADS)
            store_result(p, work, i, add_up<K_WARPS>(work.base + 4 * i, K_WARPS, RESULTS));
        return;
    }
    // Runs of 32 results are dealt out to the CTAs in turn. Each run arrives once from every CTA.
    const int ctas = 1 << p.cluster_bits, lane = lane_index();
    cluster_wait();  // Every CTA of the cluster has started.
#pragma unroll 4
    for (int i = threadIdx.x; i < RESULTS; i += THREADS) {
        const int owner = i / 32 & (ctas - 1);
        store_shared_in_cta(inbox + 4 * (i + 32 * (work.rank - owner)), owner,
                            add_up<K_WARPS>(work.base + 4 * i, K_WARPS, RESULTS));
    }
    cluster_sync();
    for (int first = threadIdx.x / 32 * 32 * ctas + lane; first + 32 * work.rank < RESULTS; first += THREADS * ctas)
        store_result(p, work, first + 32 * work.rank, add_up<MAX_CLUSTER>(inbox + 4 * first, ctas, 32));
}
