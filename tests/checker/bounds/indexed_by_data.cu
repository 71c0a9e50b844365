// Each kernel's name starts with its verdict. All run as one CTA of 256 threads, with unknown inputs.
#define KERNEL(name) extern "C" __global__ void name(const unsigned char* bytes, const int* ints, const float* floats, int* out)
#define T threadIdx.x

#define HISTOGRAM(size, ...)                          \
  __shared__ int bins[size];                          \
  for (int i = T; i < size; i += 256) bins[i] = 0;    \
  __syncthreads();                                    \
  for (int i = T; i < 1024; i += 256) { __VA_ARGS__; } \
  __syncthreads();                                    \
  out[T] = bins[T % size];

KERNEL(clean_byte_histogram) { HISTOGRAM(256, atomicAdd(bins + bytes[i], 1)) }
KERNEL(clean_masked_histogram) { HISTOGRAM(16, atomicAdd(bins + (ints[i] >> 8 & 15), 1)) }
KERNEL(clean_top_bits_histogram) { HISTOGRAM(64, atomicAdd(bins + (unsigned(ints[i]) >> 26), 1)) }
KERNEL(clean_remainder_histogram) { HISTOGRAM(10, atomicAdd(bins + unsigned(ints[i]) % 10, 1)) }
KERNEL(clean_byte_remainder_histogram) { HISTOGRAM(26, atomicAdd(bins + bytes[i] % 26, 1)) }
KERNEL(clean_divided_histogram) { HISTOGRAM(26, atomicAdd(bins + bytes[i] / 10, 1)) }
KERNEL(clean_clamped_histogram) { HISTOGRAM(100, atomicAdd(bins + min(max(ints[i], 0), 99), 1)) }
KERNEL(clean_float_histogram) { HISTOGRAM(64, atomicAdd(bins + int(fminf(fmaxf(floats[i], 0), 1) * 63), 1)) }
KERNEL(clean_guarded_histogram) { HISTOGRAM(100, int k = ints[i]; if (k >= 0 && k < 100) atomicAdd(bins + k, 1)) }
KERNEL(clean_letter_histogram) { HISTOGRAM(7, int k = bytes[i] - 'a'; if (k >= 0 && k < 26) atomicAdd(bins + k / 4, 1)) }
KERNEL(clean_grey_histogram) { HISTOGRAM(256, atomicAdd(bins + ((77 * bytes[3 * i] + 150 * bytes[3 * i + 1] + 29 * bytes[3 * i + 2]) >> 8), 1)) }
KERNEL(clean_scaled_histogram) { HISTOGRAM(128, atomicAdd(bins + int(bytes[i] * 0.5f), 1)) }
KERNEL(incomplete_scaled_too_little) { HISTOGRAM(128, atomicAdd(bins + int(bytes[i] * 0.51f), 1)) }
KERNEL(clean_packed_histogram) {
  HISTOGRAM(256, uchar4 v = reinterpret_cast<const uchar4*>(bytes)[i]; atomicAdd(bins + v.x, 1); atomicAdd(bins + v.w, 1))
}
KERNEL(clean_histogram_for_each_warp) { HISTOGRAM(2048, atomicAdd(bins + T / 32 * 256 + bytes[i], 1)) }
KERNEL(clean_column_for_each_thread) { HISTOGRAM(4096, bins[(bytes[i] & 15) * 256 + T]++) }
KERNEL(clean_row_for_each_thread) { HISTOGRAM(4096, bins[T * 16 + bytes[i] / 16]++) }
KERNEL(hazard_histogram_without_atomics) { HISTOGRAM(256, bins[bytes[i]]++) }
KERNEL(incomplete_histogram_too_short) { HISTOGRAM(128, atomicAdd(bins + bytes[i], 1)) }
KERNEL(incomplete_histogram_of_ints) { HISTOGRAM(256, atomicAdd(bins + ints[i], 1)) }
KERNEL(incomplete_signed_remainder) { HISTOGRAM(10, atomicAdd(bins + ints[i] % 10, 1)) }
KERNEL(incomplete_guard_on_one_side) { HISTOGRAM(100, int k = ints[i]; if (k < 100) atomicAdd(bins + k, 1)) }
KERNEL(incomplete_guard_off_by_one) { HISTOGRAM(100, unsigned k = ints[i]; if (k <= 100) atomicAdd(bins + k, 1)) }

KERNEL(hazard_histogram_cleared_late) {
  __shared__ int bins[256];
  bins[T] = 0;
  atomicAdd(bins + bytes[T], 1);
  __syncthreads();
  out[T] = bins[T];
}

#define TABLE(between, index)   \
  __shared__ int table[256];    \
  table[T] = ints[T];           \
  between;                      \
  out[T] = table[index];

KERNEL(clean_table) { TABLE(__syncthreads(), bytes[T]) }
KERNEL(clean_table_by_hash) { TABLE(__syncthreads(), (ints[T + 256] ^ T * 77) & 255) }
KERNEL(hazard_table_not_awaited) { TABLE(, bytes[T]) }

KERNEL(clean_table_of_indices) {
  __shared__ int order[256], table[64];
  order[T] = ints[T] & 63;
  if (T < 64) table[T] = T * T;
  __syncthreads();
  out[T] = table[order[255 - T]];
}

KERNEL(clean_argmax_through_indices) {
  __shared__ float values[256];
  __shared__ int best[256];
  values[T] = floats[T], best[T] = T;
  __syncthreads();
  for (int half = 128; half; half /= 2) {
    if (T < half && values[best[T + half]] > values[best[T]]) best[T] = best[T + half];
    __syncthreads();
  }
  out[T] = values[best[0]];
}

KERNEL(clean_binary_search) {
  __shared__ float keys[256];
  keys[T] = floats[T];
  __syncthreads();
  int at = 0;
  for (int step = 128; step; step /= 2) at += keys[at + step - 1] < floats[256 + T] ? step : 0;
  out[T] = at;
}

KERNEL(clean_bitonic_sort) {
  __shared__ int keys[256];
  keys[T] = ints[T];
  __syncthreads();
  for (unsigned size = 2; size <= 256; size *= 2)
    for (unsigned gap = size / 2; gap; gap /= 2) {
      if ((T ^ gap) > T) {
        int a = keys[T], b = keys[T ^ gap];
        if ((a > b) == !(T & size)) keys[T] = b, keys[T ^ gap] = a;
      }
      __syncthreads();
    }
  out[T] = keys[T];
}

KERNEL(incomplete_scatter_that_may_be_a_permutation) {
  __shared__ int slots[256];
  slots[bytes[T]] = T;
  __syncthreads();
  out[T] = slots[T];
}

KERNEL(hazard_more_threads_than_places) {
  __shared__ int slots[16];
  slots[bytes[T] & 15] = T;
  __syncthreads();
  out[T] = slots[T % 16];
}

#define COMPACT(capacity, rounds, between, ...)    \
  __shared__ int kept[capacity], size;             \
  if (T == 0) size = 0;                            \
  __syncthreads();                                 \
  for (int i = T; i < 256 * rounds; i += 256)      \
    if (ints[i] > 0) {                             \
      int at = atomicAdd(&size, 1);                \
      __VA_ARGS__;                                 \
    }                                              \
  between;                                         \
  out[T] = T < size ? kept[T % capacity] : 0;

KERNEL(clean_compaction) { COMPACT(1024, 4, __syncthreads(), kept[at] = ints[i]) }
KERNEL(clean_compaction_of_pairs) { COMPACT(512, 1, __syncthreads(), kept[2 * at] = ints[i]; kept[2 * at + 1] = i) }
KERNEL(clean_compaction_with_a_limit) { COMPACT(32, 4, __syncthreads(), if (at < 32) kept[at] = ints[i]) }
KERNEL(incomplete_compaction_that_can_overflow) { COMPACT(256, 2, __syncthreads(), kept[at] = ints[i]) }
KERNEL(incomplete_compaction_into_the_next_place) { COMPACT(512, 1, __syncthreads(), kept[at] = ints[i]; kept[at + 1] = i) }
KERNEL(incomplete_compaction_into_a_ring) { COMPACT(32, 1, __syncthreads(), kept[at & 31] = ints[i]) }

KERNEL(clean_local_table) {
  int counts[8] = {};
  for (int i = 0; i < 4; ++i) counts[bytes[4 * T + i] & 7]++;
  out[T] = counts[ints[T] & 7];
}

KERNEL(incomplete_local_table_too_short) {
  int counts[8] = {};
  for (int i = 0; i < 4; ++i) counts[bytes[4 * T + i] & 15]++;
  out[T] = counts[ints[T] & 7];
}
