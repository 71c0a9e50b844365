// Everyday kernels on NVIDIA's own libraries. Each name begins with the verdict that it must get.
#include <cooperative_groups.h>
#include <cuda_fp16.h>
#include <mma.h>

#include <cassert>
#include <cuda/pipeline>

namespace cg = cooperative_groups;
#define KERNEL(name) extern "C" __global__ void __launch_bounds__(128) name(float* in, float* out, int n)

template <bool WAITS>
__device__ void pipelined_sum(const float* in, float* out, int tiles) {
  __shared__ alignas(16) float stages[2][512];
  __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
  const auto block = cg::this_thread_block();
  auto pipeline = cuda::make_pipeline(block, &state);
  float sum = 0;
  for (int used = 0, fetched = 0; used < tiles; ++used) {
    for (; fetched < tiles && fetched < used + 2; ++fetched) {
      pipeline.producer_acquire();
      cuda::memcpy_async(block, stages[fetched % 2], in + fetched * 512, sizeof stages[0], pipeline);
      pipeline.producer_commit();
    }
    if (WAITS) pipeline.consumer_wait();
    sum += stages[used % 2][511 - threadIdx.x];
    if (!WAITS) pipeline.consumer_wait();
    pipeline.consumer_release();
  }
  out[blockIdx.x * 128 + threadIdx.x] = sum;
}
KERNEL(clean_pipeline) { pipelined_sum<true>(in, out, n); }
KERNEL(hazard_pipeline) { pipelined_sum<false>(in, out, n); }

template <bool SYNCS>
__device__ void fragment_product(const float* in, float* out) {
  using namespace nvcuda::wmma;
  __shared__ alignas(32) half a[64 * 24], b[16 * 16];
  for (int i = threadIdx.x; i < 1024; i += 128) a[i / 16 * 24 + i % 16] = in[i];
  for (int i = threadIdx.x; i < 256; i += 128) b[i] = in[i];
  if (SYNCS) __syncthreads();
  fragment<matrix_a, 16, 16, 16, half, row_major> left;
  fragment<matrix_b, 16, 16, 16, half, col_major> right;
  fragment<accumulator, 16, 16, 16, float> product;
  fill_fragment(product, 0.0f);
  load_matrix_sync(left, a + threadIdx.x / 32 * 16 * 24, 24);
  load_matrix_sync(right, b, 16);
  mma_sync(product, left, right, product);
  store_matrix_sync(out + (blockIdx.x * 4 + threadIdx.x / 32) * 256, product, 16, mem_row_major);
}
KERNEL(clean_fragments) { fragment_product<true>(in, out); }
KERNEL(hazard_fragments) { fragment_product<false>(in, out); }

template <bool SYNCS>
__device__ void exchange_across_grid(float* out) {
  const auto grid = cg::this_grid();
  out[grid.thread_rank()] = threadIdx.x;
  if (SYNCS) grid.sync();
  out[4096 + grid.thread_rank()] = out[(grid.thread_rank() + 128) % grid.size()];
}
KERNEL(clean_grid_barrier) { exchange_across_grid<true>(out); }
KERNEL(hazard_grid_barrier) { exchange_across_grid<false>(out); }

__device__ unsigned finished;

template <bool FENCES>
__device__ void last_block_adds(const float* in, volatile float* out) {
  if (threadIdx.x) return;
  out[1 + blockIdx.x] = in[blockIdx.x];
  if (FENCES) __threadfence();
  if (atomicInc(&finished, gridDim.x) < gridDim.x - 1) return;
  float sum = 0;
  for (int i = 0; i < gridDim.x; ++i) sum += out[1 + i];
  out[0] = sum;
}
KERNEL(clean_last_block) { last_block_adds<true>(in, out); }
KERNEL(hazard_last_block) { last_block_adds<false>(in, out); }

KERNEL(clean_largest) {
  __shared__ float best[128];
  const int t = threadIdx.x;
  best[t] = in[t];
  __syncthreads();
  for (int reach = blockDim.x / 2; reach; reach /= 2) {
    if (t < reach && best[t + reach] > best[t]) best[t] = best[t + reach];
    __syncthreads();
  }
  if (t == 0) out[blockIdx.x] = best[0];
}

KERNEL(clean_compaction) {
  __shared__ int count;
  __shared__ float kept[128];
  const int t = threadIdx.x;
  if (t == 0) count = 0;
  __syncthreads();
  if (t % 3 == 0) kept[atomicAdd(&count, 1)] = in[t];
  __syncthreads();
  assert(count > 0);
  if (t < count) out[blockIdx.x * 128 + t] = sinf(kept[t]);
}

KERNEL(incomplete_histogram) {
  __shared__ int bins[128];
  bins[threadIdx.x] = 0;
  __syncthreads();
  atomicAdd(bins + static_cast<int>(in[threadIdx.x]), 1);
  __syncthreads();
  out[blockIdx.x * 128 + threadIdx.x] = bins[threadIdx.x];
}
