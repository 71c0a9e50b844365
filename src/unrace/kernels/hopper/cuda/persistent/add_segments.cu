// Adds up, in their order along K, the segments that half_gemm.cu summed apart, and rounds the results.
//
// A CTA has the threads of that kernel's math warps, and each takes one of its quads of sums.
// Grid: (quads of a thread, columns of tiles, rows of tiles). Set by the host: IS_FP16.
#include "common/ptx.cuh"

constexpr int THREADS = 256, MAX_SEGMENTS = 8;

// Rows and columns are those of the tiles, which are d's columns and rows if it is transposed.
struct Problem {
    const float4* quads;
    unsigned short* d;
    i64 row_stride, column_stride;
    int rows, columns, block_m, block_n, segments, segment_quads, tiles_across;
};

extern "C" __global__ void __launch_bounds__(THREADS) add_segments(const __grid_constant__ Problem p) {
    const int tile = blockIdx.z * p.tiles_across + blockIdx.y;
    const float4* first = p.quads + (tile * gridDim.x + blockIdx.x) * THREADS + threadIdx.x;
    float4 parts[MAX_SEGMENTS], sum = {};
#pragma unroll
    for (int i = 0; i < MAX_SEGMENTS; ++i) parts[i] = i < p.segments ? first[i * p.segment_quads] : float4{};
    const int warp = threadIdx.x / 32, lane = lane_index();
    int row = blockIdx.z * p.block_m + warp % 4 * 16 + lane / 4, column = blockIdx.y * p.block_n + lane % 4 * 2;
    if (p.block_m == 128) {
        row += warp / 4 * 64, column += 8 * blockIdx.x;
    } else {
        const u32 across = p.block_n / 16;
        row += blockIdx.x / across * 64, column += 8 * (warp / 4 * across + blockIdx.x % across);
    }
#pragma unroll
    for (const float4& part : parts) sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const int down = row + i / 2 * 8, across = column + i % 2;
        if (down < p.rows && across < p.columns)
            p.d[down * p.row_stride + across * p.column_stride] = pack_halves((&sum.x)[i], 0);
    }
}
