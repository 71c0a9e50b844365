// Plain shared memory, and CTA, named and warp barriers.
#include "twin.cuh"

TWIN read_after_write(const float* in, float* out) {
  __shared__ float tile[128];
  const int t = threadIdx.x;
  tile[t] = in[t];  // reported
  if (FIXED) __syncthreads();
  out[t] = tile[127 - t];  // reported
}

TWIN write_after_read(const float* in, float* out) {
  __shared__ float tile[128];
  const int t = threadIdx.x;
#pragma unroll 1
  for (int row = 0; row < 4; ++row) {
    tile[t] = in[128 * row + t];  // reported
    __syncthreads();
    out[128 * row + t] = tile[127 - t];  // reported
    if (FIXED) __syncthreads();
  }
}

TWIN one_late_iteration(const float* in, float* out) {
  __shared__ float tile[128];
  const int t = threadIdx.x;
  float sum = 0;
#pragma unroll 1
  for (int step = 0; step < 1061; ++step) {
    tile[t] = in[t] + step;  // reported
    __syncthreads();
    sum += tile[127 - t];  // reported
    if (FIXED || step != 700) __syncthreads();
  }
  out[t] = sum;
}

TWIN one_cta_of_many(const float* in, float* out) {
  __shared__ float tile[128];
  const int t = threadIdx.x;
  tile[t] = in[t];  // reported
  if (FIXED || blockIdx.x != 97) __syncthreads();
  out[128 * blockIdx.x + t] = tile[127 - t];  // reported
}

TWIN lanes_exchange(const float* in, float* out) {
  __shared__ float tile[128];
  const int t = threadIdx.x;
  tile[t] = in[t];  // reported
  if (FIXED) __syncwarp();
  out[t] = tile[t ^ 1];  // reported
}

TWIN arrival_does_not_wait(const float* in, float* out) {
  __shared__ float tile[64];
  const int t = threadIdx.x;
  if (t < 64) {
    tile[t] = in[t];  // reported
    BAR_SYNC(1, 128);
  } else {
    if (FIXED) BAR_SYNC(1, 128); else BAR_ARRIVE(1, 128);
    out[t - 64] = tile[t - 64];  // reported
  }
}

TWIN clear_then_fill(const float*, float* out) {
  __shared__ volatile float tile[128];
  const int t = threadIdx.x;
  tile[t] = 0;  // reported
  if (FIXED) __syncthreads();
  tile[127 - t] = 1;  // reported
  __syncthreads();
  out[t] = tile[t];
}

TWIN warps_take_turns(const float* in, float* out) {
  __shared__ float staged[128], tile[32];
  const int t = threadIdx.x;
  staged[t] = in[t];
  __syncthreads();
#pragma unroll 1
  for (int turn = 0; turn < 4; ++turn) {
    if (t / 32 == turn) tile[t % 32] = staged[127 - t];  // reported
    if (FIXED) __syncthreads();
  }
  __syncthreads();
  out[t] = tile[t % 32];
}

TWIN half_filled(const float* in, float* out) {
  __shared__ float tile[128];
  const int t = threadIdx.x;
  if (FIXED || t < 64) tile[t] = in[t];
  __syncthreads();
  out[t] = tile[127 - t];  // reported
}

TWIN past_the_end(const float* in, float* out) {
  extern __shared__ float dynamic_tile[];
  const int t = threadIdx.x;
  dynamic_tile[t] = in[t];
  __syncthreads();
  out[t] = dynamic_tile[FIXED ? (t + 1) % 128 : t + 1];  // reported
}

TWIN misaligned_vector(const float* in, float* out) {
  __shared__ alignas(16) float tile[128];
  const int t = threadIdx.x;
  tile[t] = in[t];
  __syncthreads();
  float low, high;
  const unsigned pair = SHARED(tile + t / 4 * 4 + (FIXED ? 2 : 1));
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(low), "=f"(high) : "r"(pair));  // reported
  out[t] = low + high;
}

TWIN barrier_counts_too_many(const float* in, float* out) {
  __shared__ float tile[64];
  const int t = threadIdx.x;
  if (t < 64) {
    tile[t] = in[t];
    BAR_SYNC(1, FIXED ? 64 : 128);  // reported
    out[t] = tile[63 - t];
  }
  __syncthreads();
}

TWIN pairs_share_a_barrier(const float* in, float* out) {
  __shared__ float tile[128];
  const int t = threadIdx.x;
  tile[t] = in[t];
  BAR_SYNC(FIXED ? 1 + t / 64 : 1, 64);  // reported
  out[t] = tile[t ^ 32];
}

TWIN counts_disagree(const float* in, float* out) {
  __shared__ float tile[64];
  const int t = threadIdx.x;
  if (t < 64) {
    tile[t] = in[t];
    BAR_ARRIVE(1, FIXED ? 128 : 96);  // reported
  } else {
    BAR_SYNC(1, 128);  // reported
    out[t - 64] = tile[t - 64];
  }
}

// Three warpgroups start with 168 registers a thread; two can grow only if the third shrinks.
TWIN __launch_bounds__(384, 1) registers_never_freed(const float* in, float* out) {
  const int t = threadIdx.x;
  if (t >= 256) {
    PTX("setmaxnreg.dec.sync.aligned.u32 %0", "n"(FIXED ? 40 : 104));
    BAR_SYNC(1, 384);
  } else {
    PTX("setmaxnreg.inc.sync.aligned.u32 232");  // reported
    BAR_SYNC(1, 384);
    out[t] = in[t];
  }
}
