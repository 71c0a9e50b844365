// Each kernel's name starts with its verdict. Each runs as one CTA of 64 threads, or of a warpgroup, with n = 48. No kernel has a race.
#include <cuda_fp16.h>
#define KERNEL(name) extern "C" __global__ void name(const float* in, const int* ints, float* out, int n)
#define T threadIdx.x
#define SHARED(pointer) unsigned(__cvta_generic_to_shared(pointer))

// Only the first 48 of `tile` are written, and `value` is each thread's own.
#define PADDED(...)                                                                    \
  __shared__ float tile[64], next[64];                                                 \
  if (T < 48) tile[T] = in[T];                                                         \
  __syncthreads();                                                                     \
  float value;                                                                         \
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(SHARED(tile + T)));       \
  __VA_ARGS__;

KERNEL(hazard_stored) { PADDED(out[T] = value) }
KERNEL(clean_not_stored) { PADDED(if (T < n) out[T] = 2 * value) }
KERNEL(clean_selected_away) { PADDED(out[T] = T < n ? value : 1) }
KERNEL(clean_masked_away) { PADDED(out[T] = __int_as_float(__float_as_int(value) & ints[0] & int(T - n) >> 31)) }
KERNEL(hazard_times_zero) { PADDED(out[T] = value * (T < n)) }
KERNEL(hazard_added_atomically) { PADDED(atomicAdd(reinterpret_cast<int*>(out), __float_as_int(value))) }
KERNEL(hazard_branch) { PADDED(if (value > 0) out[T] = 1) }
KERNEL(hazard_address) { PADDED(out[T] = in[__float_as_int(value) & 15]) }
KERNEL(hazard_shuffled_in) { PADDED(value = __shfl_down_sync(~0u, value, 1); if (T < n) out[T] = value) }
KERNEL(clean_shuffled_out) { PADDED(value = __shfl_up_sync(~0u, value, 1); if (T < n) out[T] = value) }
KERNEL(hazard_passed_on) { PADDED(next[T] = value; __syncthreads(); if (T < 8) out[T] = next[63 - T]) }
KERNEL(clean_passed_on_as_padding) { PADDED(next[T] = value; __syncthreads(); if (T < n) out[T] = next[n - 1 - T]) }
KERNEL(clean_overwritten) {
  PADDED(next[T] = value; __syncthreads(); if (T < 16) next[48 + T] = 0; __syncthreads(); out[T] = next[T])
}
KERNEL(incomplete_masked_by_data) { PADDED(out[T] = T < ints[0] ? value : 0) }

KERNEL(clean_other_half_of_a_word) {
  __shared__ __align__(4) half pairs[128];
  pairs[2 * T] = in[T];
  __syncthreads();
  unsigned word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(SHARED(pairs + 2 * (63 - T))));
  out[T] = __low2float(__hadd2(reinterpret_cast<half2&>(word), reinterpret_cast<half2&>(word)));
}

KERNEL(hazard_histogram_never_cleared) {
  __shared__ int bins[64];
  atomicAdd(bins + (ints[T] & 63), 1);
  __syncthreads();
  out[T] = bins[T];
}

KERNEL(hazard_sum_never_cleared) {
  __shared__ int sum;
  atomicAdd(&sum, ints[T]);
  __syncthreads();
  out[T] = sum;
}

KERNEL(hazard_table_half_filled) {
  __shared__ float table[128];
  table[T] = in[T];
  __syncthreads();
  out[T] = table[ints[T] & 127];
}

#define STACK(filled)                                        \
  float own[16];                                             \
  _Pragma("unroll 1") for (int i = 0; i < filled; ++i) own[i] = in[16 * T + i]; \
  out[T] = own[T % 16];

KERNEL(clean_local_array) { STACK(16) }
KERNEL(hazard_local_array) { STACK(15) }

// A is 16 by 16 halves, of which `rows` by `depth` are written. Each thread stores one result of rows 0 to 7.
#define PRODUCT(rows, depth)                                                                                    \
  __shared__ __align__(16) half a[16][16];                                                                      \
  for (int i = T; i < 256; i += 64)                                                                             \
    if (i / 16 < rows && i % 16 < depth) a[i / 16][i % 16] = in[i];                                             \
  __syncthreads();                                                                                              \
  unsigned r[4];                                                                                                \
  float d[4] = {};                                                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"                               \
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(SHARED(&a[T % 16][T % 32 / 16 * 8])));    \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %8}," \
               "{%0, %1, %2, %3};" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                             \
               : "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(ints[T]));                                     \
  out[T] = d[0] + d[1];

KERNEL(clean_spare_rows_of_a_product) { PRODUCT(8, 16) }
KERNEL(hazard_used_row_of_a_product) { PRODUCT(7, 16) }
KERNEL(hazard_short_depth_of_a_product) { PRODUCT(16, 12) }

// B is 16 columns by 8 floats, of which `columns` are written. Each thread stores results of the first 8 columns.
#define GROUP_PRODUCT(columns)                                                                           \
  __shared__ __align__(128) float b[2][2][8][4];                                                         \
  if (T / 64 * 8 + T / 4 % 8 < columns) (&b[0][0][0][0])[T] = in[T];                                     \
  asm volatile("fence.proxy.async;");                                                                    \
  __syncthreads();                                                                                       \
  float d[8];                                                                                            \
  asm volatile("wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n16k8.f32.tf32.tf32"           \
               "{%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %8, %8, %8}, %9, 0, 1, 1;"                        \
               "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"                       \
               : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3]), "=f"(d[4]), "=f"(d[5]), "=f"(d[6]), "=f"(d[7]) \
               : "r"(ints[T]), "l"(SHARED(b) >> 4 | 8ull << 16 | 16ull << 32) : "memory");               \
  out[T] = d[0] + d[1] + d[2] + d[3];

KERNEL(clean_spare_columns_of_a_warpgroup) { GROUP_PRODUCT(8) }
KERNEL(hazard_used_column_of_a_warpgroup) { GROUP_PRODUCT(7) }

KERNEL(hazard_bulk_store) {
  __shared__ __align__(16) float tile[64];
  if (T < 48) tile[T] = in[T];
  asm volatile("fence.proxy.async;");
  __syncthreads();
  if (T == 0)
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 256; cp.async.bulk.commit_group;"
                 "cp.async.bulk.wait_group 0;" ::"l"(out), "r"(SHARED(tile)) : "memory");
}

KERNEL(incomplete_data_decides_the_only_store) {
  __shared__ float kept[128];
  if (in[T] > 0) kept[T] = in[T];
  __syncthreads();
  out[T] = kept[T ^ 1];
}

KERNEL(clean_data_picks_who_stores) {
  __shared__ float best;
  if (T == ints[0]) best = in[0];
  __syncthreads();
  out[T] = best;
}
