// tcgen05, tensor memory, CTA pairs and cluster launch control. Compiled for sm_100a, and never run.
#include "twin.cuh"

#define ALLOC(ctas, slot, columns) \
  PTX("tcgen05.alloc.cta_group::" #ctas ".sync.aligned.shared::cta.b32 [%0], %1", "r"(SHARED(slot)), "r"(columns))
#define DEALLOC(ctas, address, columns) \
  PTX("tcgen05.dealloc.cta_group::" #ctas ".sync.aligned.b32 %0, %1", "r"(address), "r"(columns))

// TF32 inputs and an FP32 result, with 128 rows for each CTA and 16 columns.
#define SHAPE(ctas) (1u << 4 | 2u << 7 | 2u << 10 | 2u << 17 | 8u * ctas << 24)
#define MMA(ctas, d, a, b, accumulate)                                                            \
  PTX("tcgen05.mma.cta_group::" #ctas ".kind::tf32 [%0], %1, %2, %3, " #accumulate, "r"(d),       \
      "l"(OPERAND(a) | 1ull << 46), "l"(OPERAND(b) | 1ull << 46), "r"(SHAPE(ctas)))
#define COMMIT(barrier) \
  PTX("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0]", "r"(SHARED(barrier)))
#define COMMIT_TO_PAIR(barrier)                                                                          \
  PTX("tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1", \
      "r"(SHARED(barrier)), "h"(static_cast<unsigned short>(3)))

#define OWN_LANES(address) ((address) + (threadIdx.x / 32 << 21))
#define LOAD(value, address)                                                           \
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%0}, [%1]; tcgen05.wait::ld.sync.aligned;" \
               : "=f"(value) : "r"(address) : "memory")
#define STORE(address, value) PTX("tcgen05.st.sync.aligned.32x32b.x1.b32 [%0], {%1}", "r"(address), "f"(value))

// A is tiles[0, 256) and B is tiles[256, 288).
#define SET_UP(ctas)                           \
  __shared__ alignas(128) float4 tiles[384];   \
  __shared__ Barrier done;                     \
  __shared__ unsigned slot;                    \
  const int t = threadIdx.x;                   \
  if (t == 32) INIT(&done, 1);                 \
  if (t < 32) ALLOC(ctas, &slot, 32);          \
  __syncthreads();                             \
  const unsigned accumulator = slot;           \
  float value
#define FILL_TILES() _Pragma("unroll 1") for (int i = t; i < 384; i += 128) tiles[i] = in[i]
#define TEAR_DOWN() \
  __syncthreads();  \
  if (t < 32) DEALLOC(1, accumulator, 32)

TWIN mma_unfenced(const float4* in, float* out) {
  SET_UP(1);
  FILL_TILES();  // reported
  if (FIXED) FENCE_PROXY();
  __syncthreads();
  if (t == 0) {
    MMA(1, accumulator, tiles, tiles + 256, 0);  // reported
    COMMIT(&done);
  }
  WAIT(&done, 0);
  LOAD(value, OWN_LANES(accumulator));
  out[t] = value;
  TEAR_DOWN();
}

TWIN accumulator_read_early(const float4* in, float* out) {
  SET_UP(1);
  FILL_TILES();
  FENCE_PROXY();
  __syncthreads();
  if (t == 0) {
    MMA(1, accumulator, tiles, tiles + 256, 0);  // reported
    COMMIT(&done);
  }
  __syncthreads();
  if (FIXED) WAIT(&done, 0);
  LOAD(value, OWN_LANES(accumulator));  // reported
  WAIT(&done, 0);
  out[t] = value;
  TEAR_DOWN();
}

TWIN mma_operand_refilled(const float4* in, float* out) {
  SET_UP(1);
  FILL_TILES();
  FENCE_PROXY();
  __syncthreads();
  if (t == 0) {
    MMA(1, accumulator, tiles, tiles + 256, 0);  // reported
    COMMIT(&done);
  }
  __syncthreads();
  if (FIXED) WAIT(&done, 0);
  tiles[t] = in[384 + t];  // reported
  WAIT(&done, 0);
  LOAD(value, OWN_LANES(accumulator));
  out[t] = value;
  TEAR_DOWN();
}

// The issuer's own load is finished when it starts the next product, but the other warps' are not.
TWIN accumulator_reused_under_load(const float4* in, float* out) {
  SET_UP(1);
  FILL_TILES();
  FENCE_PROXY();
  __syncthreads();
#pragma unroll 1
  for (int step = 0; step < 2; ++step) {
    if (t == 0) {
      MMA(1, accumulator, tiles, tiles + 256, 0);  // reported
      COMMIT(&done);
    }
    WAIT(&done, step);
    __syncthreads();
    LOAD(value, OWN_LANES(accumulator));  // reported
    out[128 * step + t] = value;
    if (FIXED) __syncthreads();
  }
  TEAR_DOWN();
}

TWIN tensor_store_not_awaited(const float4* in, float* out) {
  SET_UP(1);
  FILL_TILES();
  STORE(OWN_LANES(accumulator), 0.0f);  // reported
  if (FIXED) PTX("tcgen05.wait::st.sync.aligned");
  FENCE_PROXY();
  __syncthreads();
  if (t == 0) {
    MMA(1, accumulator, tiles, tiles + 256, 1);  // reported
    COMMIT(&done);
  }
  WAIT(&done, 0);
  LOAD(value, OWN_LANES(accumulator));
  out[t] = value;
  TEAR_DOWN();
}

TWIN another_warps_lanes(const float* in, float* out) {
  SET_UP(1);
  STORE(OWN_LANES(accumulator), in[t]);
  PTX("tcgen05.wait::st.sync.aligned");
  __syncthreads();
  LOAD(value, FIXED ? OWN_LANES(accumulator) : accumulator + (32 << 16));  // reported
  out[t] = value;
  TEAR_DOWN();
}

TWIN freed_under_load(const float* in, float* out) {
  SET_UP(1);
  STORE(OWN_LANES(accumulator), in[t]);
  PTX("tcgen05.wait::st.sync.aligned");
  __syncthreads();
  LOAD(value, OWN_LANES(accumulator));  // reported
  out[t] = value;
  if (FIXED) __syncthreads();
  if (t < 32) DEALLOC(1, accumulator, 32);  // reported
}

TWIN never_freed(const float*, unsigned* out) {
  __shared__ unsigned slot;
  if (threadIdx.x < 32) ALLOC(1, &slot, 32);  // reported
  __syncthreads();
  out[threadIdx.x] = slot;
  if (FIXED && threadIdx.x < 32) DEALLOC(1, slot, 32);
}

TWIN allocation_address_unpublished(const float*, unsigned* out) {
  __shared__ unsigned slot;
  if (threadIdx.x < 32) ALLOC(1, &slot, 32);  // reported
  if (FIXED) __syncthreads();
  if (threadIdx.x >= 32) out[threadIdx.x] = slot;  // reported
  __syncthreads();
  if (threadIdx.x < 32) DEALLOC(1, slot, 32);
}

TWIN no_columns_left(const float*, float*) {
  __shared__ unsigned slots[2];
  if (threadIdx.x >= 32) return;
  ALLOC(1, slots, 512);
  __syncwarp();
  if (FIXED) DEALLOC(1, slots[0], 512);
  ALLOC(1, slots + 1, 256);  // reported
  __syncwarp();
  DEALLOC(1, slots[1], 256);
}

// One thread's product reads both CTAs' tiles.
TWIN PAIR pair_operands_not_awaited(const float4* in, float* out) {
  CLUSTER_SYNC();
  SET_UP(2);
  CLUSTER_SYNC();
  FILL_TILES();  // reported
  FENCE_PROXY();
  if (FIXED) CLUSTER_SYNC(); else __syncthreads();
  if (t == 0 && blockIdx.x == 0) {
    MMA(2, accumulator, tiles, tiles + 256, 0);  // reported
    COMMIT_TO_PAIR(&done);
  }
  WAIT(&done, 0);
  LOAD(value, OWN_LANES(accumulator));
  out[128 * blockIdx.x + t] = value;
  CLUSTER_SYNC();
  if (t < 32) DEALLOC(2, accumulator, 32);
}

// One thread's product also writes both CTAs' tensor memory.
TWIN PAIR pair_accumulator_read_early(const float4* in, float* out) {
  CLUSTER_SYNC();
  SET_UP(2);
  FILL_TILES();
  FENCE_PROXY();
  CLUSTER_SYNC();
  if (t == 0 && blockIdx.x == 0) {
    MMA(2, accumulator, tiles, tiles + 256, 0);  // reported
    COMMIT_TO_PAIR(&done);
  }
  CLUSTER_SYNC();
  if (FIXED || blockIdx.x == 0) WAIT(&done, 0);
  LOAD(value, OWN_LANES(accumulator));  // reported
  out[128 * blockIdx.x + t] = value;
  WAIT(&done, 0);
  CLUSTER_SYNC();
  if (t < 32) DEALLOC(2, accumulator, 32);
}

#define TRY_CANCEL(response, barrier)                                                                 \
  PTX("clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [%0], [%1]", \
      "r"(SHARED(response)), "r"(SHARED(barrier)))
// The index of the cancelled CTA, or -1 if none was left.
#define STOLEN_TILE(tile, response)                                                                  \
  asm volatile("{ .reg .b128 answer; .reg .pred p; ld.shared.b128 answer, [%1]; mov.s32 %0, -1;\n"   \
               "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, answer;\n"                \
               "@p clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %0, answer; }"      \
               : "=r"(tile) : "r"(SHARED(response)) : "memory")

// A CTA takes over the tiles of CTAs that have not started. All must read an answer before the next request.
TWIN work_stealing_answer_reused(const float* in, float* out) {
  __shared__ uint4 response;
  __shared__ Barrier answered;
  const int t = threadIdx.x;
  if (t == 0) INIT(&answered, 1);
  __syncthreads();
#pragma unroll 1
  for (int tile = blockIdx.x, phase = 0; tile >= 0; phase ^= 1) {
    if (t == 0) {
      EXPECT(&answered, 16);
      TRY_CANCEL(&response, &answered);  // reported
    }
    out[128 * tile + t] = in[128 * tile + t];
    WAIT(&answered, phase);
    __syncthreads();
    STOLEN_TILE(tile, &response);  // reported
    FENCE_PROXY();
    if (FIXED) __syncthreads();
  }
}

// Each CTA would take on two more tiles.
TWIN work_stealing_asks_after_refusal(const float* in, float* out) {
  __shared__ uint4 response;
  __shared__ Barrier answered;
  const int t = threadIdx.x;
  if (t == 0) INIT(&answered, 1);
  __syncthreads();
  out[128 * blockIdx.x + t] = in[128 * blockIdx.x + t];
#pragma unroll 1
  for (int phase = 0, tile; phase < 2; ++phase) {
    if (t == 0) {
      EXPECT(&answered, 16);
      TRY_CANCEL(&response, &answered);  // reported
    }
    WAIT(&answered, phase);
    STOLEN_TILE(tile, &response);  // reported
    FENCE_PROXY();
    __syncthreads();
    if (tile >= 0) out[128 * tile + t] = in[128 * tile + t];
    else if (FIXED) break;
  }
}
