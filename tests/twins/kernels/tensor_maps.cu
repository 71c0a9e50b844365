// Tensor copies. Every map views `in` as rows of 4 floats, with boxes of 16 rows.
#include "twin.cuh"

#define POINT_MAP_AT(map, address) \
  PTX("tensormap.replace.tile.global_address.global.b1024.b64 [%0], %1", "l"(map), "l"(address))
#define RELEASE_MAP() PTX("fence.proxy.tensormap::generic.release.gpu")
#define ACQUIRE_MAP(map) PTX("fence.proxy.tensormap::generic.acquire.gpu [%0], 128", "l"(map))

TWIN tile_load_not_awaited(const float*, float* out, const __grid_constant__ TensorMap map) {
  __shared__ alignas(128) float tile[64];
  __shared__ Barrier full;
  const int t = threadIdx.x;
  if (t == 0) {
    INIT(&full, 1);
    EXPECT(&full, 256);
    TILE_LOAD(tile, &map, 0, 0, &full);  // reported
  }
  __syncthreads();
  if (FIXED) WAIT(&full, 0);
  out[t] = tile[t % 64];  // reported
  WAIT(&full, 0);
}

TWIN map_changed_in_flight(const float* in, float* out, TensorMap* map) {
  __shared__ alignas(128) float tiles[128];
  __shared__ Barrier full[2];
  const int t = threadIdx.x;
  if (t == 0) {
    for (int i = 0; i < 2; ++i) {
      INIT(full + i, 1);
      EXPECT(full + i, 256);
    }
    POINT_MAP_AT(map, in);
    RELEASE_MAP();
    ACQUIRE_MAP(map);
    TILE_LOAD(tiles, map, 0, 0, full);  // reported
    if (FIXED) WAIT(full, 0);
    POINT_MAP_AT(map, in + 64);  // reported
    RELEASE_MAP();
    ACQUIRE_MAP(map);
    TILE_LOAD(tiles + 64, map, 0, 0, full + 1);
  }
  __syncthreads();
  WAIT(full, 0);
  WAIT(full + 1, 0);
  out[t] = tiles[t];
}

TWIN map_not_acquired(const float* in, float* out, TensorMap* map) {
  __shared__ alignas(128) float tile[64];
  __shared__ Barrier full;
  const int t = threadIdx.x;
  if (t == 0) {
    INIT(&full, 1);
    EXPECT(&full, 256);
    POINT_MAP_AT(map, in + 64);  // reported
    RELEASE_MAP();
    if (FIXED) ACQUIRE_MAP(map);
    TILE_LOAD(tile, map, 0, 0, &full);  // reported
  }
  __syncthreads();
  WAIT(&full, 0);
  out[t] = tile[t % 64];
}

// An acquire covers only the 128 bytes that it names.
TWIN another_map_acquired(const float* in, float* out, TensorMap* map) {
  __shared__ alignas(128) float tile[64];
  __shared__ Barrier full;
  const int t = threadIdx.x;
  if (t == 0) {
    INIT(&full, 1);
    EXPECT(&full, 256);
    POINT_MAP_AT(map, in + 64);  // reported
    RELEASE_MAP();
    ACQUIRE_MAP(FIXED ? static_cast<void*>(map) : out + 8192);
    TILE_LOAD(tile, map, 0, 0, &full);  // reported
  }
  __syncthreads();
  WAIT(&full, 0);
  out[t] = tile[t % 64];
}

// The two CTAs share A and need different Bs, so it is A that should be multicast.
TWIN PAIR multicast_of_the_wrong_operand(const float*, float4* out, const __grid_constant__ TensorMap map) {
  __shared__ alignas(128) float a[512], b[64];
  __shared__ Barrier full;
  const int t = threadIdx.x, rank = blockIdx.x;
  if (t == 0) {
    INIT(&full, 1);
    EXPECT(&full, 2304);
  }
  CLUSTER_SYNC();
  if (t == 0) {
#pragma unroll 1
    for (int box = 0; box < 8; ++box) {
      if (!FIXED) TILE_LOAD(a + 64 * box, &map, 0, 16 * box, &full);
      if (FIXED && rank == 0) TILE_MULTICAST(a + 64 * box, &map, 0, 16 * box, &full);
    }
    if (FIXED) TILE_LOAD(b, &map, 0, 128 + 16 * rank, &full);
    if (!FIXED && rank == 0) TILE_MULTICAST(b, &map, 0, 128 + 16 * rank, &full);  // reported
  }
  WAIT(&full, 0);
  float4 d = {};
  WGMMA(d, a, b);
  WGMMA_RESULT(d);
  out[128 * rank + t] = d;
  CLUSTER_SYNC();
}
