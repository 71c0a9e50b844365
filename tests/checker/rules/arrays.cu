// Each kernel's name starts with its verdict. All run as 3 CTAs of 64 threads, with n = 64.
#include <cuda_pipeline.h>
struct Context { int flags; float* tile; };
#define KERNEL(name) extern "C" __global__ void name(const float* in, float* all, Context* contexts, int n)
#define T int(threadIdx.x)

#define TWO_ARRAYS(...)                                  \
  __shared__ __align__(16) float first[64], second[64];  \
  float* out = all + 64 * blockIdx.x;                    \
  first[T] = in[T], second[T] = in[64 + T];              \
  __syncthreads();                                       \
  __VA_ARGS__;                                           \
  __syncthreads();                                       \
  out[T] += first[63 - T] + second[63 - T];

KERNEL(hazard_one_past_the_end) { TWO_ARRAYS(out[T] = first[T + 1]) }
KERNEL(hazard_one_before_the_start) { TWO_ARRAYS(out[T] = second[T - 1]) }
KERNEL(clean_guarded_neighbour) { TWO_ARRAYS(if (T + 1 < n) out[T] = first[T + 1]) }
KERNEL(hazard_only_in_the_last_cta) { TWO_ARRAYS(out[T] = first[T + blockIdx.x / 2]) }
KERNEL(hazard_running_pointer) {
  TWO_ARRAYS(float sum = 0; _Pragma("unroll 1") for (float* at = first; at <= first + n; ++at) sum += *at; out[T] = sum)
}
KERNEL(clean_either_array) { TWO_ARRAYS(out[T] = (T % 2 ? first : second)[T]) }
KERNEL(clean_swapped_buffers) {
  TWO_ARRAYS(float *from = first, *to = second; _Pragma("unroll 1") for (int i = 0; i < n; ++i) {
    to[T] = from[63 - T]; __syncthreads(); float* other = from; from = to; to = other; })
}
KERNEL(hazard_copy_past_the_end) {
  TWO_ARRAYS(if (T == 0) __pipeline_memcpy_async(first + n, in, 16); __pipeline_commit(); __pipeline_wait_prior(0))
}

#define STACK(...)                                                      \
  __align__(8) float own[8];                                            \
  _Pragma("unroll 1") for (int i = 0; i < n / 8; ++i) own[i] = in[i];   \
  all[64 * blockIdx.x + T] = __VA_ARGS__;

KERNEL(clean_stack) { STACK(own[T % 8]) }
KERNEL(hazard_past_the_stack_frame) { STACK(own[T % 9]) }
KERNEL(hazard_misaligned_on_the_stack) { STACK(*reinterpret_cast<double*>(own + T % 2)) }

// The pointer is kept in `home`, and each thread uses it on its own element.
#define KEPT(home, between, ...)                  \
  __shared__ float tile[64];                      \
  tile[T] = 0;                                    \
  if (T == 0) home.tile = tile, home.flags = n;   \
  __syncthreads();                                \
  float value = 0;                                \
  __VA_ARGS__;                                    \
  between;                                        \
  all[64 * blockIdx.x + T] = value + tile[63 - T];

#define OWN contexts[blockIdx.x]
KERNEL(clean_pointer_in_global_memory) { KEPT(OWN, __syncthreads(), OWN.tile[T] = in[T]) }
KERNEL(hazard_pointer_in_global_memory) { KEPT(OWN, , OWN.tile[T] = in[T]) }
KERNEL(hazard_load_through_a_pointer_in_global_memory) { KEPT(OWN, tile[63 - T] = in[T], value = OWN.tile[T]) }
KERNEL(incomplete_pointer_that_data_picks) {
  KEPT(OWN, tile[63 - T] = in[T], value = contexts[blockIdx.x + 3 * (in[0] > 0)].tile[T])
}
KERNEL(clean_pointer_in_shared_memory) {
  __shared__ volatile Context kept;
  KEPT(kept, __syncthreads(), kept.tile[T] = in[T])
}
KERNEL(hazard_pointer_in_shared_memory) {
  __shared__ volatile Context kept;
  KEPT(kept, , kept.tile[T] = in[T])
}
