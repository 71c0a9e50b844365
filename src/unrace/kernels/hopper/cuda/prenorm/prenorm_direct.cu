// The pre-norm GEMM for few rows, where latency is the limit: operands go straight from global memory to registers.
// Each warp keeps DEPTH steps of loads in flight.
#include "prenorm/sums.cuh"

struct Operands {
    const unsigned short* a;
    const float* b;
    i64 a_stride, b_stride;
};

DEVICE uint4 load_streaming(const void* source) {
    uint4 chunk;
    asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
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

// This lane's rows of a and b. Rows past the end repeat the last one; their results are never stored.
struct Sources {
    const unsigned short* a[2 * ROW_TILES];
    const float* b[COLUMN_TILES];

    DEVICE Sources(const Operands& operands, const Problem& p, int first_row, int first_column) {
        const int row = lane_index() / 4, k = lane_index() % 4 * 8;
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; ++i)
            a[i] = operands.a + min(first_row + 8 * i + row, p.m - 1) * operands.a_stride + k;
#pragma unroll
        for (int j = 0; j < COLUMN_TILES; ++j)
            b[j] = operands.b + min(first_column + 8 * j + row, p.n - 1) * operands.b_stride + k;
    }

    DEVICE void load(Step& step, int k) const {
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; ++i) step.a[i] = load_streaming(a[i] + k);
#pragma unroll
        for (int j = 0; j < 2 * COLUMN_TILES; ++j) step.b[j / 2][j % 2] = load_cached(b[j / 2] + k + j % 2 * 4);
    }
};

DEVICE void accumulate_range(Sums& sums, const Sources& sources, int k, int end) {
    constexpr int stride = K_WARPS * STEP_K;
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

extern "C" __global__ void __launch_bounds__(32 * WARPS, CTAS_PER_SM)
    prenorm_direct(const __grid_constant__ Operands operands, const __grid_constant__ Problem p) {
    const int warp = warp_index();
    const Work work(p);
    const Inbox inbox{work.base + K_WARPS * RESULT_BYTES};
    inbox.set_up(p, work);
    const Sources sources(operands, p, work.first_row + warp % ROW_WARPS * WARP_ROWS, work.first_column);
    wait_for_previous_grid();
    let_next_grid_start();
    Sums sums = {};
    accumulate_range(sums, sources, work.first_block * BLOCK_K + warp / ROW_WARPS * STEP_K,
                     (work.first_block + work.blocks) * BLOCK_K);
    publish(sums, work.base + warp * WARP_ROWS * PITCH_BYTES);
    reduce<32 * WARPS>(p, work, inbox, warp);
}
