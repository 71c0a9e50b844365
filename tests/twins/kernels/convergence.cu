// Instructions that the lanes of a warp, or the warps of a warpgroup, must run together.
#include "twin.cuh"

TWIN shuffle_waits_for_lanes(const float* in, float* out) {
  __shared__ float halves[4];
  const int t = threadIdx.x;
  float v = in[t];
  if (t % 32 < 16) {
    v += __shfl_xor_sync(FIXED ? 0xffff : 0xffffffff, v, 8);  // reported
    if (t % 32 == 0) halves[t / 32] = v;
  }
  __syncthreads();
  out[t] = halves[t / 32];
}

TWIN lane_outside_its_mask(const float* in, float* out) {
  const int t = threadIdx.x;
  out[t] = __shfl_xor_sync(FIXED ? 0xffff << (t & 16) : 0xffff, in[t], 1);  // reported
}

TWIN sum_over_exited_lanes(const float* in, float* out) {
  const int t = threadIdx.x;
  if (!FIXED && t >= 100) return;
  float v = t < 100 ? in[t] : 0;
  for (int step = 16; step; step /= 2) v += __shfl_down_sync(0xffffffff, v, step);
  if (t % 32 == 0) out[t / 32] = v;  // reported
}

TWIN barrier_in_a_branch(const float* in, float* out) {
  __shared__ float tile[128];
  const int t = threadIdx.x;
  float v = 0;
  if (t < 100) {
    tile[t] = in[t];
    if (!FIXED) __syncthreads();  // reported
  }
  if (FIXED) __syncthreads();
  if (t < 100) v = tile[99 - t];
  out[t] = v;
}

TWIN matrix_load_by_eight_lanes(const float* in, float* out) {
  __shared__ alignas(16) float tile[128];
  const int t = threadIdx.x;
  tile[t] = in[t];
  __syncthreads();
  float v = 0;
  const unsigned row = SHARED(tile + t / 32 * 32 + t % 8 * 4);
  if (FIXED || t % 32 < 8)
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=f"(v) : "r"(row));  // reported
  out[t] = v;
}

TWIN __launch_bounds__(384, 1) one_warp_gives_registers(const float* in, float* out) {
  const int t = threadIdx.x;
  if (t < (FIXED ? 128 : 32)) PTX("setmaxnreg.dec.sync.aligned.u32 40");  // reported
  else if (t >= 128) PTX("setmaxnreg.inc.sync.aligned.u32 184");
  out[t] = in[t];
}

TWIN __launch_bounds__(256, 1) one_lane_gives_spare_registers(const float* in, float* out) {
  const int t = threadIdx.x;
  if (t < (FIXED ? 128 : 1)) PTX("setmaxnreg.dec.sync.aligned.u32 40");  // reported
  else if (t >= 128) PTX("setmaxnreg.inc.sync.aligned.u32 232");
  out[t] = in[t];
}

TWIN warp_arrives_twice(const float* in, float* out) {
  const int t = threadIdx.x;
  if (t < 32) {
    if (!FIXED) PTX("bar.arrive 1, 64");
    PTX("bar.sync 1, %0", "n"(FIXED ? 32 : 64));  // reported
  }
  out[t] = in[t];
}
