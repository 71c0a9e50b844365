// Flags between CTAs. Each name starts with the right verdict for two CTAs of 64 threads.
#include <cooperative_groups.h>

#define KERNEL(name) extern "C" __global__ void name(int* data, int* flag, int* out)
#define PTX(text) asm volatile(text ";" ::: "memory")
#define SET(how, to) asm volatile("st." how ".b32 [%0], " #to ";" ::"l"(flag) : "memory")
#define LOOK(how) ({ int seen; asm volatile("ld." how ".b32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory"); seen; })
#define AWAIT(how, value) while (LOOK(how) != value) {}
// The first thread of CTA 0 hands a word to that of CTA 1.
#define HAND(send, receive) { if (threadIdx.x) return; if (blockIdx.x == 0) { *data = 5; send; } else { receive; *out = *data; } }
// The same, between two warps of CTA 0.
#define HAND_INSIDE(send, receive) { if (blockIdx.x || threadIdx.x % 32) return; if (threadIdx.x == 0) { *data = 5; send; } else { receive; *out = *data; } }

KERNEL(clean_release_and_acquire) HAND(SET("release.gpu", 1), AWAIT("acquire.gpu", 1))
KERNEL(clean_one_way_fences) HAND(PTX("fence.release.gpu"); SET("relaxed.gpu", 1), AWAIT("relaxed.gpu", 1); PTX("fence.acquire.gpu"))
KERNEL(clean_acquire_after_the_spin) HAND(SET("release.gpu", 1), AWAIT("relaxed.gpu", 1); LOOK("acquire.gpu"))
KERNEL(clean_relaxed_store_after_the_release) HAND(SET("release.gpu", 1); SET("relaxed.gpu", 2), AWAIT("acquire.gpu", 2))
KERNEL(clean_scopes_differ_inside_a_cta) HAND_INSIDE(SET("release.gpu", 1), AWAIT("acquire.cta", 1))
KERNEL(clean_block_fences_inside_a_cta) HAND_INSIDE(__threadfence_block(); SET("volatile", 1), AWAIT("volatile", 1); __threadfence_block())
KERNEL(hazard_cluster_scope) HAND(SET("release.cluster", 1), AWAIT("acquire.cluster", 1))
KERNEL(hazard_cluster_fences) HAND(PTX("fence.acq_rel.cluster"); SET("relaxed.gpu", 1), AWAIT("relaxed.gpu", 1); PTX("fence.acq_rel.cluster"))
KERNEL(hazard_fences_face_the_wrong_way) HAND(PTX("fence.acquire.gpu"); SET("relaxed.gpu", 1), AWAIT("relaxed.gpu", 1); PTX("fence.release.gpu"))
KERNEL(hazard_fence_for_shared_memory) HAND(PTX("fence.release.sync_restrict::shared::cta.cluster"); SET("relaxed.gpu", 1), AWAIT("acquire.gpu", 1))
KERNEL(hazard_store_after_the_flag) HAND(SET("release.gpu", 1); *(volatile int*)data = 6, AWAIT("acquire.gpu", 1))
KERNEL(hazard_flag_moves_past_the_wait) HAND(SET("release.gpu", 1); SET("release.gpu", 2), AWAIT("acquire.gpu", 1))
KERNEL(hazard_poll_gives_up) HAND(SET("release.gpu", 1), for (int tries = 0; tries < 3 && !LOOK("acquire.gpu"); ++tries) {})

template <bool BEFORE, bool AFTER>
__device__ void one_thread_signals(int* data, int* flag, int* out) {
  const int t = threadIdx.x;
  if (blockIdx.x == 0) {
    data[t] = t;
    if (BEFORE) __syncthreads();
    if (t == 0) { __threadfence(); atomicExch(flag, 1); }
  } else {
    if (t == 0) { while (!atomicAdd(flag, 0)) {} __threadfence(); }
    if (AFTER) __syncthreads();
    out[t] = data[t];
  }
}
KERNEL(clean_one_thread_signals) { one_thread_signals<true, true>(data, flag, out); }
KERNEL(hazard_no_barrier_before_the_flag) { one_thread_signals<false, true>(data, flag, out); }
KERNEL(hazard_no_barrier_after_the_flag) { one_thread_signals<true, false>(data, flag, out); }

__device__ void add_under_lock(int* data, int* lock, int without_fence) {
  if (threadIdx.x) return;
  while (atomicCAS(lock, 0, 1)) {}
  if (blockIdx.x != without_fence) __threadfence();
  *data += blockIdx.x + 1;
  __threadfence();
  atomicExch(lock, 0);
}
KERNEL(clean_lock) { add_under_lock(data, flag, -1); }
KERNEL(hazard_first_cta_locks_with_no_fence) { add_under_lock(data, flag, 0); }
KERNEL(hazard_second_cta_locks_with_no_fence) { add_under_lock(data, flag, 1); }

KERNEL(clean_device_atomics) { atomicAdd(data, 1); }
KERNEL(hazard_block_atomics) { atomicAdd_block(data, 1); }
KERNEL(hazard_volatile_store_meets_an_atomic) {
  if (threadIdx.x == 0) { if (blockIdx.x) *(volatile int*)data = 1; else atomicAdd(data, 2); }
}

KERNEL(hazard_counter_reset_while_others_wait) {
  if (threadIdx.x) return;
  atomicAdd(flag, 1);
  while (atomicAdd(flag, 0) < gridDim.x) {}
  if (blockIdx.x == 0) atomicExch(flag, 0);
}

KERNEL(clean_last_cta_adds_up_and_resets) {
  __shared__ bool is_last;
  data[blockIdx.x * 64 + threadIdx.x] = threadIdx.x;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) is_last = atomicAdd(flag, 1) == gridDim.x - 1;
  __syncthreads();
  if (!is_last) return;
  __threadfence();
  out[threadIdx.x] = data[threadIdx.x] + data[64 + threadIdx.x];
  if (threadIdx.x == 0) *flag = 0;
}

KERNEL(clean_grid_sync) {
  if (threadIdx.x == 1) data[blockIdx.x] = 1;
  cooperative_groups::this_grid().sync();
  if (threadIdx.x == 2) out[blockIdx.x] = data[(blockIdx.x + 1) % gridDim.x];
}
KERNEL(hazard_a_cta_skips_the_grid_sync) {
  if (blockIdx.x == 0) cooperative_groups::this_grid().sync();
}

// Each raises its own flag, and writes only if the other's is down.
#define EXCLUDE(fence) { if (threadIdx.x) return; flag += blockIdx.x; SET("relaxed.gpu", 1); PTX(fence); flag += 1 - 2 * (int)blockIdx.x; if (!LOOK("relaxed.gpu")) *data = blockIdx.x; }
KERNEL(clean_exclusion_with_sequential_fences) EXCLUDE("fence.sc.gpu")
KERNEL(incomplete_exclusion_with_weaker_fences) EXCLUDE("fence.acq_rel.gpu")

template <bool ACQUIRES>
__device__ void add_by_ticket(int* data, int* flag) {
  if (threadIdx.x) return;
  const int mine = atomicAdd(flag + 1, 1);
  if (ACQUIRES) AWAIT("acquire.gpu", mine) else AWAIT("relaxed.gpu", mine)
  *data += blockIdx.x + 1;
  __threadfence();
  atomicAdd(flag, 1);
}
KERNEL(clean_ticket_lock) { add_by_ticket<true>(data, flag); }
KERNEL(hazard_ticket_lock_with_no_acquire) { add_by_ticket<false>(data, flag); }

KERNEL(clean_compaction) {
  const int value = data[blockIdx.x * blockDim.x + threadIdx.x];
  if (value > 0) out[atomicAdd(flag, 1)] = value;
}
