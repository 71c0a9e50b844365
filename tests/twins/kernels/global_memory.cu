// Global memory, inside a CTA and between CTAs. `out` starts as zeros; its far end is scratch.
#include "twin.cuh"

#define SCRATCH(out) (out + 8192)
#define FLAG(out) (out + 12288)
#define RELEASE(flag, value) PTX("st.release.gpu.global.u32 [%0], %1", "l"(flag), "r"(value))
#define BULK_ADD(to, from, bytes)                                                   \
  PTX("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" \
      "cp.async.bulk.commit_group", "l"(to), "r"(SHARED(from)), "r"(bytes))

// A bounded spin until the flag holds `value`.
#define AWAIT(order, flag, value)                                                               \
  asm volatile("{ .reg .pred p; .reg .u32 seen, tries; mov.u32 tries, 0;\n"                     \
               "RETRY: ld." order ".gpu.global.u32 seen, [%0]; setp.eq.u32 p, seen, %1;\n"      \
               "@p bra DONE; add.u32 tries, tries, 1; setp.lt.u32 p, tries, 1048576;\n"         \
               "@p bra RETRY; trap;\nDONE: }" ::"l"(flag), "r"(value) : "memory")

TWIN exchange_through_global(const float* in, float* out) {
  const int t = threadIdx.x;
  SCRATCH(out)[t] = in[t];  // reported
  if (FIXED) __syncthreads();
  out[t] = SCRATCH(out)[127 - t];  // reported
}

TWIN tiles_overlap(const float* in, float* out) {
  const int t = threadIdx.x;
  out[(FIXED ? 128 : 120) * blockIdx.x + t] = in[128 * blockIdx.x + t];  // reported
}

// The read-only cache may keep the first value.
TWIN reread_through_cache(const float* in, float* out) {
  const int t = threadIdx.x;
  float value = 0;
  for (int round = 0; round < 2; ++round) {
    float* cell = SCRATCH(out) + 127 - t;
    if (FIXED) asm volatile("ld.global.f32 %0, [%1];" : "=f"(value) : "l"(cell) : "memory");
    else asm volatile("ld.global.nc.f32 %0, [%1];" : "=f"(value) : "l"(cell) : "memory");  // reported
    __syncthreads();
    SCRATCH(out)[t] = in[t];  // reported
    __syncthreads();
  }
  out[t] = value;
}

TWIN flag_not_acquired(const float* in, float* out) {
  const int t = threadIdx.x;
  if (blockIdx.x == 0) {
    SCRATCH(out)[t] = in[t];  // reported
    __syncthreads();
    if (t == 0) RELEASE(FLAG(out), 1);
  } else {
    if (t == 0) {
      if (FIXED) AWAIT("acquire", FLAG(out), 1); else AWAIT("relaxed", FLAG(out), 1);
    }
    __syncthreads();
    out[t] = SCRATCH(out)[127 - t];  // reported
  }
}

// `wait_group.read` frees the source; only the full wait says that the data has reached global memory.
TWIN flag_before_store_lands(const float* in, float* out) {
  __shared__ alignas(16) float tile[128];
  const int t = threadIdx.x;
  if (blockIdx.x == 0) {
    tile[t] = in[t];
    FENCE_PROXY();
    __syncthreads();
    if (t == 0) {
      BULK_STORE(SCRATCH(out), tile, 512);  // reported
      if (FIXED) BULK_WAIT(0); else BULK_WAIT_READ(0);
      RELEASE(FLAG(out), 1);  // reported
    }
  } else {
    if (t == 0) AWAIT("acquire", FLAG(out), 1);
    __syncthreads();
    out[t] = SCRATCH(out)[127 - t];
  }
}

TWIN read_before_grid_wait(const float* in, float* out) {
  const int t = threadIdx.x;
  if (FIXED) PTX("griddepcontrol.wait");
  const float value = *static_cast<const volatile float*>(in + t);  // reported
  PTX("griddepcontrol.wait");
  out[t] = value;
}

// Float addition is not associative, so the CTAs must take turns.
TWIN ctas_add_in_any_order(const float* in, float* out) {
  const int t = threadIdx.x;
  if (FIXED && t == 0) AWAIT("acquire", FLAG(out), blockIdx.x);
  __syncthreads();
  PTX("red.global.add.f32 [%0], %1", "l"(out + t), "f"(in[128 * blockIdx.x + t]));  // reported
  __syncthreads();
  if (t == 0) RELEASE(FLAG(out), blockIdx.x + 1);
}

TWIN bulk_reductions_in_any_order(const float* in, float* out) {
  __shared__ alignas(16) float tile[128];
  const int t = threadIdx.x;
  tile[t] = in[128 * blockIdx.x + t];
  FENCE_PROXY();
  __syncthreads();
  if (t == 0) {
    if (FIXED) AWAIT("acquire", FLAG(out), blockIdx.x);
    PTX("fence.proxy.async.global");
    BULK_ADD(out, tile, 512);  // reported
    BULK_WAIT(0);
    RELEASE(FLAG(out), blockIdx.x + 1);
  }
}
