// A GEMM of 64 x 8 outputs whose A operand goes through registers, because the kernel also needs the sum of its
// squares. -DFIXED moves one wait.
#include <cuda_bf16.h>
#include <cstdint>

constexpr int kMaxSteps = 64;

#define WAIT_FOR_WGMMA() asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory")

// Starts d += a * b, and returns before the tensor core has read `a`.
#define START_WGMMA(d, a, b)                                                                                    \
    asm volatile("wgmma.fence.sync.aligned;\n"                                                                  \
                 "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0,%1,%2,%3}, {%4,%5,%6,%7}, %8, 1,1,1,0;\n" \
                 "wgmma.commit_group.sync.aligned;"                                                             \
                 : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)                                                   \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b) : "memory")

__device__ __forceinline__ float squares_of(uint32_t pair) {
    const float2 values = __bfloat1622float2(reinterpret_cast<__nv_bfloat162&>(pair));
    return values.x * values.x + values.y * values.y;
}

// `a` holds a fragment for each step and thread, and `b` a 16 x 8 tile for each step.
extern "C" __global__ void __launch_bounds__(128)
prenorm_gemm(const uint4* a, const uint4* b, float4* out, float* squares, int steps) {
    __shared__ alignas(128) uint4 b_tiles[kMaxSteps * 16];
    for (int i = threadIdx.x; i < steps * 16; i += 128) b_tiles[i] = b[i];
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();

    float4 total = {};
    float square = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
        const uint64_t tile = __cvta_generic_to_shared(b_tiles + step * 16) >> 4 | 8ull << 16 | 16ull << 32;
        const uint4 fragment = a[step * 128 + threadIdx.x];
#ifndef FIXED
        WAIT_FOR_WGMMA();  // too late: the previous step's wgmma was free to read `fragment` until now
#endif
        START_WGMMA(total, fragment, tile);
        square += squares_of(fragment.x) + squares_of(fragment.y) + squares_of(fragment.z) + squares_of(fragment.w);
#ifdef FIXED
        WAIT_FOR_WGMMA();
#endif
    }
    WAIT_FOR_WGMMA();
    asm volatile("" : "+f"(total.x), "+f"(total.y), "+f"(total.z), "+f"(total.w)::"memory");
    out[threadIdx.x] = total;
    squares[threadIdx.x] = square;
}
