// Each kernel's name starts with its verdict. Those that name CTAs run as 8, the others as one; each has 64 threads.
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
#include <mma.h>
#define KERNEL(name) extern "C" __global__ void name(const float* in, const int* ints, float* out, int* counter)
#define T threadIdx.x
#define CTA blockIdx.x
#define SHUFFLE(value, lanes) __shfl_xor_sync(~0u, value, lanes)

// Every thread stores to the place of its lane.
#define BY_LANE(...)              \
  __shared__ float tile[32], staged[64]; \
  staged[T] = in[T];              \
  __syncthreads();                \
  float value;                    \
  __VA_ARGS__;                    \
  tile[T % 32] = value;           \
  __syncthreads();                \
  out[T] = tile[31 - T % 32] + staged[0];

KERNEL(clean_same_input) { BY_LANE(value = __expf(in[64 + T % 32])) }
KERNEL(hazard_own_input) { BY_LANE(value = in[64 + T]) }
KERNEL(clean_same_place_in_shared_memory) { BY_LANE(value = staged[T % 32 + 1]) }
KERNEL(hazard_own_place_in_shared_memory) { BY_LANE(value = staged[63 - T]) }
KERNEL(clean_copies_in_shared_memory) {
  BY_LANE(staged[T] = 2 * in[T % 32]; __syncthreads(); value = staged[T ^ 1])
}
KERNEL(clean_sum_in_either_order) { BY_LANE(value = __fadd_rn(staged[T], staged[T ^ 32])) }
KERNEL(hazard_sum_in_another_grouping) {
  BY_LANE(value = __fadd_rn(__fadd_rn(staged[T], in[99]), staged[T ^ 32]))
}
KERNEL(hazard_rare_threshold) { BY_LANE(value = in[64 + T] > 1e30f) }
KERNEL(hazard_one_bit) { BY_LANE(value = __int_as_float(ints[T] & 1)) }
KERNEL(hazard_any_of_many_inputs) {
  BY_LANE(int any = 0; for (int i = 0; i < 64; ++i) any |= ints[64 * T + i]; value = __int_as_float(any))
}
KERNEL(hazard_product_of_many_inputs) {
  BY_LANE(int all = 1; for (int i = 0; i < 99; ++i) all *= ints[99 * T + i]; value = __int_as_float(all))
}
KERNEL(hazard_updated_in_place) { BY_LANE(value = out[T]) }
KERNEL(hazard_clamped) { BY_LANE(value = __int_as_float(min(unsigned(ints[T]), 5u))) }
KERNEL(hazard_branch_on_own_input) { BY_LANE(value = 1; if (ints[T]) value = __logf(in[T % 32]) / in[70]) }
KERNEL(hazard_difference_that_takes_six_trips) {
  BY_LANE(float a = in[T], b = 0, c = 0, d = 0, e = 0, f = 0; value = 0;
          _Pragma("unroll 1") for (int i = 0; i < 6; ++i) { value = f; f = e; e = d; d = c; c = b; b = a; })
}
KERNEL(incomplete_tickets) { BY_LANE(value = atomicAdd(out + 64, 1.f)) }

KERNEL(hazard_word_read_before_and_after_it_changes) {
  __shared__ float word, result;
  float seen = 0;
#pragma unroll 1
  for (int turn = 0; turn < 2; ++turn) {
    if (T == 0) word = in[turn];
    __syncthreads();
    if (T == 32 * turn) seen = word;
    __syncthreads();
  }
  if (T % 32 == 0) result = seen;
  __syncthreads();
  out[T] = result;
}

KERNEL(hazard_threads_take_turns_with_the_counter) {
  __shared__ int word;
#pragma unroll 1
  for (int turn = 0; turn < 2; ++turn)
    if (T == 32 * turn) asm volatile("st.shared.u32 [%0], %1;" ::"r"(unsigned(__cvta_generic_to_shared(&word))), "r"(turn));
  __syncthreads();
  out[T] = word;
}

KERNEL(hazard_only_past_the_first_of_the_ctas) {
  __shared__ int word;
  word = T * CTA;
  __syncthreads();
  out[CTA * 64 + T] = word;
}

KERNEL(hazard_store_under_own_copy) {
  __shared__ float slots[64];
  __pipeline_memcpy_async(slots + T, in + T, 4);
  __pipeline_commit();
  if (T >= 20) slots[T] = 0;
  __pipeline_wait_prior(0);
  __syncthreads();
  out[T] = slots[63 - T];
}

KERNEL(clean_flag_set_at_places_that_data_picks) {
  __shared__ int seen[64];
  seen[T] = 0;
  __syncthreads();
  seen[ints[T] & 63] = 1;
  __syncthreads();
  out[T] = seen[T];
}

// Every lane stores what its warp has reduced.
#define REDUCED(result, ...)                                   \
  __shared__ float sums[2];                                    \
  float value = in[T], other;                                  \
  int index = T;                                               \
  float count = 1;                                             \
  for (int lanes = 16; lanes; lanes /= 2, count *= 2) {        \
    other = SHUFFLE(value, lanes);                             \
    __VA_ARGS__;                                               \
  }                                                            \
  sums[T / 32] = result;                                       \
  __syncthreads();                                             \
  out[T] = sums[T % 2];

KERNEL(clean_warp_sum) { REDUCED(value, value += other) }
KERNEL(clean_warp_maximum_by_select) { REDUCED(value, value = value > other || value != value ? value : other) }
KERNEL(clean_warp_argmax) {
  REDUCED(index, int theirs = SHUFFLE(index, lanes); bool wins = other > value || (other == value && theirs < index);
          value = wins ? other : value; index = wins ? theirs : index)
}
KERNEL(clean_warp_mean_by_welford) { REDUCED(value, value += (other - value) * (count / (count + count))) }
KERNEL(clean_warp_mean_of_uneven_counts) {
  REDUCED(value, if (lanes == 16) count = T % 3 + 1; float theirs = SHUFFLE(count, lanes);
          value += (other - value) * (theirs / (count + theirs)); count = (count + theirs) / 2)
}
KERNEL(hazard_warp_sum_plus_the_lane) { REDUCED(__int_as_float(__float_as_int(value) + T), value += other) }
KERNEL(hazard_warp_sum_that_stops_short) { REDUCED(value, if (lanes > 1) value += other) }
KERNEL(hazard_warps_share_a_place) {
  float value = in[T];
  for (int lanes = 16; lanes; lanes /= 2) value += SHUFFLE(value, lanes);
  out[0] = value > 0;
}

__device__ float block_sum(const float* from) {
  __shared__ float parts[64];
  parts[T] = from[T];
  __syncthreads();
  float sum = 0;
  for (int i = 0; i < 64; ++i) sum += parts[i];
  return sum;
}

KERNEL(clean_ctas_store_a_constant) { out[0] = 1; }
KERNEL(clean_ctas_store_the_same_sum) { out[0] = block_sum(in); }
KERNEL(hazard_ctas_store_their_own_sums) { out[0] = block_sum(in + 64 * CTA); }
KERNEL(clean_pairs_of_ctas_store_the_same_sum) { out[CTA / 2] = block_sum(in + CTA / 2 * 64); }
KERNEL(hazard_the_last_of_the_ctas_differs) { out[0] = block_sum(in + CTA / 7 * 64); }
KERNEL(clean_ctas_overlap_in_a_halo) { out[CTA * 60 + T] = 2 * in[CTA * 60 + T]; }
KERNEL(hazard_ctas_overlap_with_their_own_inputs) { out[CTA * 60 + T] = 2 * in[CTA * 64 + T]; }

__device__ float by_way_of_shared(float value, int from) {
  __shared__ float passed[64];
  passed[T] = value;
  __syncthreads();
  return passed[from];
}
KERNEL(clean_ctas_pass_a_halo_through_shared_memory) { out[CTA * 60 + T] = by_way_of_shared(in[CTA * 60 + T], T ^ 1); }
KERNEL(hazard_ctas_get_a_halo_back_in_another_order) { out[CTA * 60 + T] = by_way_of_shared(in[CTA * 60 + T], T ^ 32); }

__device__ void multiply(const float* from, float* to) {
  using namespace nvcuda::wmma;
  fragment<matrix_a, 16, 16, 16, half, row_major> a;
  fragment<matrix_b, 16, 16, 16, half, col_major> b;
  fragment<accumulator, 16, 16, 16, float> d;
  fill_fragment(d, 0);
  load_matrix_sync(a, reinterpret_cast<const half*>(from), 16);
  load_matrix_sync(b, reinterpret_cast<const half*>(from), 16);
  mma_sync(d, a, b, d);
  store_matrix_sync(to, d, 16, mem_row_major);
}

KERNEL(clean_ctas_and_warps_store_the_same_product) { multiply(in, out); }
KERNEL(hazard_ctas_split_a_product) { multiply(in + 128 * CTA, out + 256 * (T / 32)); }
KERNEL(hazard_warps_overlap_their_products) { multiply(in + 128 * (T / 32), out + 128 * (T / 32)); }
KERNEL(hazard_warps_split_a_product_in_shared_memory) {
  __shared__ __align__(32) float tile[256];
  multiply(in + 128 * (T / 32), tile);
  __syncthreads();
  out[T] = tile[T];
}
KERNEL(hazard_warps_split_a_product) { multiply(in + 128 * (T / 32), out); }
