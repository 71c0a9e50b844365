// Clusters of two CTAs: distributed shared memory, lifetime and multicast.
#include "twin.cuh"

#define PEER(pointer) static_cast<float*>(__cluster_map_shared_rank(pointer, blockIdx.x % 2 ^ 1))

TWIN PAIR peer_read_unsynchronised(const float* in, float* out) {
  __shared__ float tile[128];
  const int t = threadIdx.x, own = 128 * blockIdx.x + t;
  CLUSTER_SYNC();
  tile[t] = in[own];  // reported
  if (FIXED) CLUSTER_SYNC(); else __syncthreads();
  out[own] = PEER(tile)[t];  // reported
  CLUSTER_SYNC();
}

TWIN PAIR relaxed_arrival_carries_no_data(const float* in, float* out) {
  __shared__ float tile[128];
  const int t = threadIdx.x, own = 128 * blockIdx.x + t;
  tile[t] = in[own];  // reported
  if (FIXED) CLUSTER_ARRIVE(); else PTX("barrier.cluster.arrive.relaxed.aligned");
  CLUSTER_WAIT();
  out[own] = PEER(tile)[t];  // reported
  CLUSTER_SYNC();
}

TWIN PAIR exit_under_peer_read(const float* in, float* out) {
  __shared__ float tile[128];
  const int t = threadIdx.x, own = 128 * blockIdx.x + t;
  tile[t] = in[own];
  CLUSTER_SYNC();
  out[own] = PEER(tile)[t];  // reported
  if (FIXED) CLUSTER_SYNC();
}

TWIN PAIR exit_under_peer_arrival(const float* in, float* out) {
  __shared__ Barrier done;
  const int t = threadIdx.x, own = 128 * blockIdx.x + t;
  if (t == 0) INIT(&done, 1);
  CLUSTER_SYNC();
  out[own] = in[own];
  if (t == 0) ARRIVE_AT(blockIdx.x ^ 1, &done);  // reported
  if (FIXED) WAIT(&done, 0);
}

TWIN PAIR write_before_peer_starts(const float* in, float* out) {
  __shared__ float tile[128];
  const int t = threadIdx.x, own = 128 * blockIdx.x + t;
  if (FIXED) CLUSTER_SYNC();
  PEER(tile)[t] = in[own];  // reported
  CLUSTER_SYNC();
  out[own] = tile[t];
}

TWIN PAIR multicast_skips_peer(const float* in, float* out) {
  __shared__ alignas(16) float tile[128];
  __shared__ Barrier full;
  const int t = threadIdx.x;
  if (t == 0) {
    INIT(&full, 1);
    EXPECT(&full, 512);
  }
  CLUSTER_SYNC();
  if (t == 0 && blockIdx.x == 0) BULK_MULTICAST(tile, in, 512, &full, FIXED ? 3 : 1);
  WAIT(&full, 0);  // reported
  out[128 * blockIdx.x + t] = tile[t];
  CLUSTER_SYNC();
}

// The sender must hear from both CTAs before it refills their tiles.
TWIN PAIR multicast_over_peer_read(const float* in, float* out) {
  __shared__ alignas(16) float tile[128];
  __shared__ Barrier full[2];
  const int t = threadIdx.x;
  if (t < 2) {
    INIT(full + t, 1);
    EXPECT(full + t, 512);
  }
  CLUSTER_SYNC();
#pragma unroll 1
  for (int row = 0; row < 2; ++row) {
    if (t == 0 && blockIdx.x == 0) BULK_MULTICAST(tile, in + 128 * row, 512, full + row, 3);  // reported
    WAIT(full + row, 0);
    out[256 * blockIdx.x + 128 * row + t] = tile[t];  // reported
    FENCE_PROXY();
    if (FIXED) CLUSTER_SYNC(); else __syncthreads();
  }
  CLUSTER_SYNC();
}
