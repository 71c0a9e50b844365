// The mbarrier protocol: counts, transaction bytes, phases and lifetime.
#include "twin.cuh"

TWIN bytes_never_come(const float* in, float* out) {
  __shared__ alignas(16) float tile[128];
  __shared__ Barrier full;
  const int t = threadIdx.x;
  if (t == 0) {
    INIT(&full, 1);
    EXPECT(&full, FIXED ? 512 : 1024);
    BULK_LOAD(tile, in, 512, &full);
  }
  __syncthreads();
  WAIT(&full, 0);  // reported
  out[t] = tile[127 - t];
}

TWIN arrival_never_comes(const float* in, float* out) {
  __shared__ float tile[64];
  __shared__ Barrier full;
  const int t = threadIdx.x;
  if (t == 0) INIT(&full, FIXED ? 64 : 128);
  __syncthreads();
  if (t < 64) {
    tile[t] = in[t];
    ARRIVE(&full);
  } else {
    WAIT(&full, 0);  // reported
    out[t - 64] = tile[t - 64];
  }
}

// On a fresh barrier a wait on parity 1 passes at once.
TWIN wrong_parity(const float* in, float* out) {
  __shared__ float tile[64];
  __shared__ Barrier full;
  const int t = threadIdx.x;
  if (t == 0) INIT(&full, 64);
  __syncthreads();
  if (t < 64) {
    tile[t] = in[t];
    ARRIVE(&full);
  } else {
    WAIT(&full, FIXED ? 0 : 1);  // reported
    out[t - 64] = tile[t - 64];
  }
}

// Every row has a buffer of its own, yet the producer must not get two phases ahead.
TWIN producer_laps_consumer(const float* in, float* out) {
  __shared__ float tiles[4][64];
  __shared__ Barrier full, empty;
  const int t = threadIdx.x;
  if (t == 0) {
    INIT(&full, 64);
    INIT(&empty, 64);
  }
  __syncthreads();
#pragma unroll 1
  for (int row = 0; row < 4; ++row) {
    if (t < 64) {
      tiles[row][t] = in[64 * row + t];
      BAR_SYNC(1, 64);
      if (FIXED) WAIT(&empty, row % 2 ^ 1);
      ARRIVE(&full);  // reported
    } else {
      WAIT(&full, row % 2);  // reported
      out[64 * row + t - 64] = tiles[row][t - 64];
      ARRIVE(&empty);
    }
  }
}

// Two producer warps arrive on a barrier that counts one.
TWIN count_too_small(const float* in, float* out) {
  __shared__ float tile[64];
  __shared__ Barrier full;
  const int t = threadIdx.x;
  if (t == 0) INIT(&full, FIXED ? 2 : 1);
  __syncthreads();
  if (t < 64) {
    tile[t] = in[t];
    __syncwarp();
    if (t % 32 == 0) ARRIVE(&full);  // reported
  } else {
    WAIT(&full, 0);
    out[t - 64] = tile[127 - t];
  }
}

// The phase ends when either half has landed.
TWIN too_few_bytes_expected(const float* in, float* out) {
  __shared__ alignas(16) float tile[128];
  __shared__ Barrier full;
  const int t = threadIdx.x;
  if (t == 0) {
    INIT(&full, 1);
    EXPECT(&full, FIXED ? 512 : 256);
    BULK_LOAD(tile, in, 256, &full);
    BULK_LOAD(tile + 64, in + 64, 256, &full);  // reported
  }
  __syncthreads();
  WAIT(&full, 0);
  out[t] = tile[127 - t];
}

TWIN used_before_init(const float* in, float* out) {
  __shared__ float tile[128];
  __shared__ Barrier full;
  const int t = threadIdx.x;
  if (t == 0) INIT(&full, 128);  // reported
  if (FIXED) __syncthreads();
  tile[t] = in[t];
  ARRIVE(&full);  // reported
  WAIT(&full, 0);
  out[t] = tile[127 - t];
}

TWIN invalidated_under_a_waiter(const float* in, float* out) {
  __shared__ float tile[128];
  __shared__ Barrier full;
  const int t = threadIdx.x;
  if (t == 0) INIT(&full, 128);
  __syncthreads();
  tile[t] = in[t];
  ARRIVE(&full);
  WAIT(&full, 0);  // reported
  if (FIXED) __syncthreads();
  if (t == 0) PTX("mbarrier.inval.shared::cta.b64 [%0]", "r"(SHARED(&full)));  // reported
  out[t] = tile[127 - t];
}
