// Each name starts with what the check must give: nothing at all, a warning, a hazard, or incomplete.
// They run as two CTAs of 128 threads, with n = 200.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
namespace cg = cooperative_groups;

#define KERNEL(name) extern "C" __global__ void name(const float* in, float* out, int n, const int* keys)
#define T threadIdx.x
#define LANE (threadIdx.x % 32)
#define G (blockIdx.x * blockDim.x + threadIdx.x)
const unsigned ALL = ~0u;

__device__ float warp_sum(float v) {
  for (int step = 16; step; step /= 2) v += __shfl_xor_sync(ALL, v, step);
  return v;
}

__device__ float product(float v) {
  float d[4] = {};
  asm volatile("mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%4}, {%4}, {%0,%1,%2,%3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(__float_as_uint(v)));
  return d[0];
}

KERNEL(silent_half_warp_drops_its_undefined_lanes) {
  if (LANE >= 16) return;
  float v = in[G];
#pragma unroll 1
  for (int step = 8; step; step /= 2) v += __shfl_down_sync(0xffff, v, step);
  if (LANE == 0) out[G] = v;
}

KERNEL(warning_half_warp_stores_its_undefined_lanes) {
  if (LANE < 16) out[G] = __shfl_down_sync(0xffff, in[G], 8);
}

KERNEL(silent_undefined_lanes_are_not_chosen) {
  const unsigned mask = __ballot_sync(ALL, G < n);
  if (G >= n) return;
  float v = in[G];
  for (int step = 16; step; step /= 2) {
    const float other = __shfl_down_sync(mask, v, step);
    if (G + step < n) v += other;
  }
  out[G] = v;
}

KERNEL(silent_halves_meet_at_two_shuffles) {
  if (LANE < 16) out[G] = __shfl_xor_sync(ALL, in[G], 16);
  else __stcs(out + G, sqrtf(__shfl_xor_sync(ALL, in[G] * 2, 16)));
}

KERNEL(hazard_halves_shuffle_in_two_ways) {
  out[G] = LANE < 16 ? __shfl_up_sync(ALL, in[G], 1) : __shfl_down_sync(ALL, in[G], 1);
}

KERNEL(hazard_ragged_loop_of_shuffles) {
  float v = 0;
  for (int i = T; i < n; i += 128) v += warp_sum(in[i]);
  __syncthreads();
  out[G] = v;
}

KERNEL(hazard_lane_outside_a_reduction) { out[G] = __reduce_add_sync(ALL - 1, keys[G]); }

KERNEL(warning_lane_skips_a_vote) {
  int v = 0;
  if (LANE) v = __any_sync(ALL, in[G] > 0);
  out[G] = v;
}

KERNEL(silent_mask_is_the_vote_on_the_branch) {
  int v = keys[G];
  const unsigned mask = __ballot_sync(ALL, v > 3);
  if (v > 3) v = __reduce_add_sync(mask, v);
  out[G] = v;
}

KERNEL(incomplete_mask_is_the_vote_against_the_branch) {
  int v = keys[G];
  const unsigned mask = __ballot_sync(ALL, v > 3);
  if (v <= 3) v = __reduce_add_sync(mask, v);
  __syncthreads();
  out[G] = v;
}

KERNEL(incomplete_data_decides_who_shuffles) {
  float v = in[G];
  if (v > 0) v = warp_sum(v);
  out[G] = v;
}

KERNEL(silent_a_warps_sum_decides_who_shuffles) {
  float v = in[G];
  if (warp_sum(v) > 1) v = warp_sum(v * v);
  out[G] = v;
}

KERNEL(silent_a_tiles_key_decides_who_shuffles) {
  float v = in[G];
  if (keys[G / 8] > 0) v = cg::reduce(cg::tiled_partition<8>(cg::this_thread_block()), v, cg::plus<float>());
  out[G] = v;
}

KERNEL(silent_coalesced_threads) {
  int v = keys[G];
  if (v > 0) v = cg::reduce(cg::coalesced_threads(), v, cg::plus<int>());
  out[G] = v;
}

KERNEL(silent_tile_of_two_warps) {
  out[G] = cg::reduce(cg::tiled_partition<64>(cg::this_thread_block()), keys[G], cg::plus<int>());
}

KERNEL(silent_return_before_a_barrier) {
  if (G >= n) return;
  out[G] = in[G];
  __syncthreads();
}

KERNEL(warning_ragged_loop_of_barriers) {
  for (int i = T; i < n; i += 128) {
    out[blockIdx.x * n + i] = i;
    __syncthreads();
  }
}

KERNEL(warning_lanes_wait_at_two_barriers) {
  if (T & 1) {
    __syncthreads();
    out[G] = in[G];
  } else {
    __stcs(out + G, 1);
    __syncthreads();
  }
}

KERNEL(silent_lanes_wait_at_two_unaligned_barriers) {
  if (T & 1) asm volatile("barrier.sync 0; nanosleep.u32 1;");
  else asm volatile("barrier.sync 0; nanosleep.u32 2;");
}

KERNEL(warning_lanes_skip_an_aligned_cluster_barrier) {
  if (LANE) asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;");
  out[G] = 1;
}

KERNEL(hazard_product_after_lanes_return) {
  if (G < n) out[G] = product(in[G]);
}

KERNEL(silent_product_after_warps_return) {
  if (G / 32 * 32 < n) out[G] = product(in[G]);
}

KERNEL(incomplete_data_decides_who_multiplies) { out[G] = in[G] > 0 ? product(in[G]) : 0; }

KERNEL(hazard_three_warps_of_a_warpgroup) {
  if (T < 96) asm volatile("wgmma.fence.sync.aligned;");
}

extern "C" __global__ void __launch_bounds__(384, 1) grows_to_fewer() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
}
