// d = a b^T in TF32 and each row's sum of squares, for a tall BF16 a and a few FP32 rows of b.
//
// Memory is the limit, so operands go straight from global memory to mma.sync. That is synchronous: no register is
// ever in flight. A sum may take K in any order, so each lane loads eight adjacent values of a and of b, and these
// stand in for the scattered positions that the instruction assigns to that lane.
//
// A warp covers ROW_TILES x 16 rows and COLUMN_TILES x 8 columns, and keeps DEPTH steps of loads in flight.
// K is shared out among the CTAs of a cluster and `k_warps` warps of each; their sums are added in a fixed order.
// Grid: (CTAs of a cluster x row blocks, splits, column blocks).
#include "ptx.cuh"

constexpr int WARPS = 8;
constexpr int STEP_K = 32;
constexpr int SPLIT_K = 64;  // Splits begin at multiples of this.
constexpr int ROWS = 16 * ROW_TILES, COLUMNS = 8 * COLUMN_TILES;
constexpr int PITCH = COLUMNS + 1;  // A row of results ends with its sum of squares.
constexpr int WARP_RESULTS = ROWS * PITCH;

struct Problem {
    const unsigned short* a;
    const float* b;
    float *d, *square_sums;
    i64 a_stride, b_stride, d_split_stride, d_row_stride;
    int m, n, k, k_warps, k_ctas;
};

struct Step {
    uint4 a[2 * ROW_TILES];
    float4 b[COLUMN_TILES][2];
};

struct Sums {
    float products[ROW_TILES][COLUMN_TILES][4];
    float squares[2 * ROW_TILES];
};

#if HINT == 0
#define A_HINT ".L1::no_allocate"
#elif HINT == 1
#define A_HINT ".L1::no_allocate.L2::128B"
#elif HINT == 2
#define A_HINT ".L1::no_allocate.L2::256B"
#elif HINT == 3
#define A_HINT ".cs"
#elif HINT == 4
#define A_HINT ".cs.L2::256B"
#else
#define A_HINT ""
#endif
DEVICE uint4 load_streaming(const void* source) {
    uint4 chunk;
    asm volatile("ld.global" A_HINT ".v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
                 : "l"(source));
    return chunk;
}

DEVICE float4 load_cached(const void* source) {
    float4 chunk;
    asm volatile("ld.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(chunk.x), "=f"(chunk.y), "=f"(chunk.z), "=f"(chunk.w)
                 : "l"(source));
    return chunk;
}

DEVICE u32 round_to_tf32(float value) {
    u32 rounded;
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
    return rounded;
}

DEVICE void mma_tf32(float (&d)[4], float2 upper_row, float2 lower_row, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(__float_as_uint(upper_row.x)), "r"(__float_as_uint(lower_row.x)), "r"(__float_as_uint(upper_row.y)),
          "r"(__float_as_uint(lower_row.y)), "r"(b0), "r"(b1));
}

// This lane's rows of a and b. Rows past the end repeat the last one; their results are never stored.
struct Sources {
    const unsigned short* a[2 * ROW_TILES];
    const float* b[COLUMN_TILES];

    DEVICE Sources(const Problem& p, int first_row, int first_column) {
        const int row = lane_index() / 4, k = lane_index() % 4 * 8;
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; ++i) a[i] = p.a + min(first_row + 8 * i + row, p.m - 1) * p.a_stride + k;
#pragma unroll
        for (int j = 0; j < COLUMN_TILES; ++j) b[j] = p.b + min(first_column + 8 * j + row, p.n - 1) * p.b_stride + k;
    }

    DEVICE void load(Step& step, int k) const {
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; ++i) step.a[i] = load_streaming(a[i] + k);
#pragma unroll
        for (int j = 0; j < 2 * COLUMN_TILES; ++j) step.b[j / 2][j % 2] = load_cached(b[j / 2] + k + j % 2 * 4);
    }
};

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

DEVICE void accumulate_range(Sums& sums, const Sources& sources, int k, int end, int stride) {
    Step steps[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; ++i)
        if (k + i * stride < end) sources.load(steps[i], k + i * stride);
    while (k < end) {
#pragma unroll
        for (int i = 0; i < DEPTH; ++i, k += stride) {
            if (k < end) accumulate(sums, steps[i]);
            if (k + DEPTH * stride < end) sources.load(steps[i], k + DEPTH * stride);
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

DEVICE void store_result(const Problem& p, int first_row, int index, float value) {
    const int row = first_row + index / PITCH, column = blockIdx.z * COLUMNS + index % PITCH;
    if (row >= p.m) return;
    if (index % PITCH == COLUMNS) {
        if (blockIdx.z == 0) p.square_sums[i64(blockIdx.y) * p.m + row] = value;
    } else if (column < p.n) {
        p.d[blockIdx.y * p.d_split_stride + row * p.d_row_stride + column] = value;
    }
}

// Adds up the warps' results. In a cluster, which has one row block, each CTA then collects a share from all.
DEVICE void reduce(const Problem& p, int first_row, int rank) {
    const u32 results = shared_base(), inbox = results + 4 * WARPS * WARP_RESULTS;
    if (p.k_ctas == 1) {
        const int count = WARPS / p.k_warps * WARP_RESULTS;
#pragma unroll 4
        for (int i = threadIdx.x; i < count; i += 32 * WARPS) store_result(p, first_row, i, add_up<WARPS>(results + 4 * i, p.k_warps, count));
        return;
    }
    const int share = ceil_div(WARP_RESULTS, p.k_ctas);
    cluster_wait();  // Every CTA of the cluster has started.
    for (int i = threadIdx.x; i < WARP_RESULTS; i += 32 * WARPS)
        store_shared_in_cta(inbox + 4 * (rank * share + i % share), i / share, add_up<WARPS>(results + 4 * i, WARPS, WARP_RESULTS));
    __syncwarp();
    cluster_arrive();
    cluster_wait();
    for (int i = threadIdx.x; i < min(share, WARP_RESULTS - rank * share); i += 32 * WARPS)
        store_result(p, first_row, rank * share + i, add_up<16>(inbox + 4 * i, p.k_ctas, share));
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, CTAS_PER_SM) prenorm_gemm(const __grid_constant__ Problem p) {
    if (p.k_ctas > 1) cluster_arrive_relaxed();
    const int warp = warp_index(), rank = cluster_rank(), row_warps = WARPS / p.k_warps;
    const int first_row = blockIdx.x / p.k_ctas * row_warps * ROWS;
    const Sources sources(p, first_row + warp % row_warps * ROWS, blockIdx.z * COLUMNS);

    // The first splits take one more block each, if the blocks do not divide evenly.
    const u32 blocks = p.k / SPLIT_K, each = blocks / gridDim.y, spare = blocks % gridDim.y;
    const int begin = (blockIdx.y * each + min(blockIdx.y, spare)) * SPLIT_K;
    const int end = begin + (each + (blockIdx.y < spare)) * SPLIT_K;

    wait_for_previous_grid();
    let_next_grid_start();
    Sums sums = {};
    accumulate_range(sums, sources, begin + (rank * p.k_warps + warp / row_warps) * STEP_K, end, p.k_ctas * p.k_warps * STEP_K);
    publish(sums, shared_base() + 4 * warp * WARP_RESULTS);
    __syncthreads();
    reduce(p, first_row, rank);
}
