// wgmma operands. `in` holds A (512 floats) and then one B (64 floats) for each step.
#include "twin.cuh"

TWIN wgmma_unfenced(const float4* in, float4* out) {
  __shared__ alignas(128) float4 a[128], b[16];
  const int t = threadIdx.x;
  if (t < 16) b[t] = in[128 + t];
  FENCE_PROXY();
  a[127 - t] = in[127 - t];  // reported
  if (FIXED) FENCE_PROXY();
  __syncthreads();
  float4 d = {};
  WGMMA(d, a, b);  // reported
  WGMMA_RESULT(d);
  out[t] = d;
}

TWIN wgmma_after_copy(const float4* in, float4* out) {
  __shared__ alignas(128) float4 tiles[144];
  const int t = threadIdx.x;
#pragma unroll 1
  for (int i = t; i < 144; i += 128) COPY_16(tiles + i, in + i);  // reported
  COPY_COMMIT();
  COPY_WAIT(0);
  if (FIXED) FENCE_PROXY();
  __syncthreads();
  float4 d = {};
  WGMMA(d, tiles, tiles + 128);  // reported
  WGMMA_RESULT(d);
  out[t] = d;
}

// Two warpgroups read one B. A warpgroup's wait says nothing about the other's reads.
TWIN wgmma_shared_operand(const float4* in, float4* out) {
  __shared__ alignas(128) float4 a[128], b[16];
  const int t = threadIdx.x;
  if (t < 128) a[t] = in[t];
  float4 d = {};
#pragma unroll 1
  for (int step = 0; step < 4; ++step) {
    if (t < 16) b[t] = in[128 + 16 * step + t];  // reported
    FENCE_PROXY();
    __syncthreads();
    WGMMA(d, a, b);  // reported
    WGMMA_RESULT(d);
    if (FIXED) __syncthreads();
  }
  out[t] = d;
}

TWIN wgmma_wait_count(const float4* in, float4* out) {
  __shared__ alignas(128) float4 a[128], b[2][16];
  const int t = threadIdx.x;
  a[t] = in[t];
  float4 d = {};
#pragma unroll 1
  for (int step = 0; step < 4; ++step) {
    if (t < 16) b[step % 2][t] = in[128 + 16 * step + t];  // reported
    FENCE_PROXY();
    __syncthreads();
    WGMMA(d, a, b[step % 2]);  // reported
    WGMMA_WAIT(FIXED ? 1 : 2);
    __syncthreads();
  }
  WGMMA_RESULT(d);
  out[t] = d;
}

// A producer warp refills B as soon as the warpgroup releases it.
TWIN stage_released_early(const float4* in, float4* out) {
  __shared__ alignas(128) float4 a[128], b[16];
  __shared__ Barrier full, empty;
  const int t = threadIdx.x;
  if (t < 128) a[t] = in[t];
  if (t == 0) {
    INIT(&full, 1);
    INIT(&empty, 128);
  }
  FENCE_PROXY();
  __syncthreads();
  if (t == 128) {
#pragma unroll 1
    for (int step = 0; step < 4; ++step) {
      WAIT(&empty, step % 2 ^ 1);
      EXPECT(&full, 256);
      BULK_LOAD(b, in + 128 + 16 * step, 256, &full);  // reported
    }
  } else if (t < 128) {
    float4 d = {};
#pragma unroll 1
    for (int step = 0; step < 4; ++step) {
      WAIT(&full, step % 2);
      WGMMA(d, a, b);  // reported
      if (FIXED) WGMMA_WAIT(0);
      ARRIVE(&empty);
    }
    WGMMA_RESULT(d);
    out[t] = d;
  }
}
