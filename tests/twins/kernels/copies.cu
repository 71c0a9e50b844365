// cp.async and bulk copies: waits, wait counts and proxy fences.
#include "twin.cuh"

TWIN copy_not_awaited(const float* in, float* out) {
  __shared__ alignas(16) float tile[512];
  const int t = threadIdx.x;
  COPY_16(tile + 4 * t, in + 4 * t);  // reported
  COPY_COMMIT();
  if (FIXED) COPY_WAIT(0);
  __syncthreads();
  out[t] = tile[127 - t];  // reported
}

TWIN copy_awaited_after_barrier(const float* in, float* out) {
  __shared__ alignas(16) float tile[512];
  const int t = threadIdx.x;
  COPY_16(tile + 4 * t, in + 4 * t);  // reported
  COPY_COMMIT();
  __syncthreads();
  COPY_WAIT(0);
  if (FIXED) __syncthreads();
  out[t] = tile[127 - t];  // reported
}

TWIN copy_wait_count(const float* in, float* out) {
  __shared__ alignas(16) float first[512], second[512];
  const int t = threadIdx.x;
  COPY_16(first + 4 * t, in + 4 * t);  // reported
  COPY_COMMIT();
  COPY_16(second + 4 * t, in + 512 + 4 * t);
  COPY_COMMIT();
  COPY_WAIT(FIXED ? 1 : 2);
  __syncthreads();
  out[t] = first[127 - t];  // reported
  COPY_WAIT(0);
  __syncthreads();
  out[128 + t] = second[127 - t];
}

TWIN bulk_load_not_awaited(const float* in, float* out) {
  __shared__ alignas(16) float tile[128];
  __shared__ Barrier full;
  const int t = threadIdx.x;
  if (t == 0) {
    INIT(&full, 1);
    EXPECT(&full, 512);
    BULK_LOAD(tile, in, 512, &full);  // reported
  }
  __syncthreads();
  if (FIXED) WAIT(&full, 0);
  out[t] = tile[127 - t];  // reported
  WAIT(&full, 0);
}

TWIN bulk_store_unfenced(const float* in, float* out) {
  __shared__ alignas(16) float tile[128];
  const int t = threadIdx.x;
  tile[127 - t] = in[t];  // reported
  if (FIXED) FENCE_PROXY();
  __syncthreads();
  if (t == 0) {
    BULK_STORE(out, tile, 512);  // reported
    BULK_WAIT(0);
  }
}

// A fence that the issuer runs before the barrier is not on the path from the other threads' stores.
TWIN fence_off_the_path(const float* in, float* out) {
  __shared__ alignas(16) float tile[128];
  const int t = threadIdx.x;
  tile[127 - t] = in[t];  // reported
  if (FIXED || t == 0) FENCE_PROXY();
  __syncthreads();
  if (t == 0) {
    BULK_STORE(out, tile, 512);  // reported
    BULK_WAIT(0);
  }
}

TWIN store_source_reused(const float* in, float* out) {
  __shared__ alignas(16) float tile[128];
  const int t = threadIdx.x;
#pragma unroll 1
  for (int row = 0; row < 4; ++row) {
    tile[127 - t] = in[128 * row + t];  // reported
    FENCE_PROXY();
    __syncthreads();
    if (t == 0) BULK_STORE(out + 128 * row, tile, 512);  // reported
    if (FIXED) BULK_WAIT_READ(0);
    __syncthreads();
  }
  BULK_WAIT(0);
}

// Bulk groups belong to the thread that issued them.
TWIN store_awaited_by_another_lane(const float* in, float* out) {
  __shared__ alignas(16) float tile[128];
  const int t = threadIdx.x;
#pragma unroll 1
  for (int row = 0; row < 4; ++row) {
    tile[127 - t] = in[128 * row + t];  // reported
    FENCE_PROXY();
    __syncthreads();
    if (t == 0) BULK_STORE(out + 128 * row, tile, 512);  // reported
    if (t == (FIXED ? 0 : 1)) BULK_WAIT_READ(0);
    __syncthreads();
  }
  BULK_WAIT(0);
}

TWIN store_wait_count(const float* in, float* out) {
  __shared__ alignas(16) float tiles[2][128];
  const int t = threadIdx.x;
#pragma unroll 1
  for (int row = 0; row < 4; ++row) {
    tiles[row % 2][127 - t] = in[128 * row + t];  // reported
    FENCE_PROXY();
    __syncthreads();
    if (t == 0) BULK_STORE(out + 128 * row, tiles[row % 2], 512);  // reported
    BULK_WAIT_READ(FIXED ? 1 : 2);
    __syncthreads();
  }
  BULK_WAIT(0);
}

TWIN refill_after_read(const float* in, float* out) {
  __shared__ alignas(16) float tile[128];
  __shared__ Barrier full;
  const int t = threadIdx.x;
  if (t == 0) INIT(&full, 1);
  __syncthreads();
#pragma unroll 1
  for (int row = 0; row < 4; ++row) {
    if (t == 0) {
      EXPECT(&full, 512);
      BULK_LOAD(tile, in + 128 * row, 512, &full);  // reported
    }
    WAIT(&full, row % 2);
    const float value = tile[127 - t];  // reported
    if (FIXED) FENCE_PROXY();
    __syncthreads();
    out[128 * row + t] = value;
  }
}

TWIN exit_under_store(const float* in, float* out) {
  __shared__ alignas(16) float tile[128];
  const int t = threadIdx.x;
  tile[127 - t] = in[t];
  FENCE_PROXY();
  __syncthreads();
  if (t == 0) BULK_STORE(out, tile, 512);  // reported
  if (FIXED) BULK_WAIT(0);
}
