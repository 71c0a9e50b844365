// cub's block sort and scan, for `unrace run`: nvcc -arch=sm_90 -lineinfo -cudart shared
#include <algorithm>
#include <cstdio>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>
#include <numeric>
#include <vector>

constexpr int THREADS = 128, EACH = 4, CTAS = 4, TILE = THREADS * EACH;

__global__ void sort_tiles(int* keys) {
  using Sort = cub::BlockRadixSort<int, THREADS, EACH>;
  __shared__ Sort::TempStorage room;
  int mine[EACH], *at = keys + TILE * blockIdx.x + EACH * threadIdx.x;
  for (int i = 0; i < EACH; ++i) mine[i] = at[i];
  Sort(room).Sort(mine);
  for (int i = 0; i < EACH; ++i) at[i] = mine[i];
}

__global__ void scan_tiles(int* keys) {
  using Scan = cub::BlockScan<int, THREADS>;
  __shared__ Scan::TempStorage room;
  int mine[EACH], *at = keys + TILE * blockIdx.x + EACH * threadIdx.x;
  for (int i = 0; i < EACH; ++i) mine[i] = at[i];
  Scan(room).InclusiveSum(mine, mine);
  for (int i = 0; i < EACH; ++i) at[i] = mine[i];
}

int main() {
  std::vector<int> expected(CTAS * TILE), found(CTAS * TILE);
  std::generate(expected.begin(), expected.end(), [] { return rand() % 100000; });
  int* keys;
  cudaMalloc(&keys, sizeof(int) * found.size());
  cudaMemcpy(keys, expected.data(), sizeof(int) * found.size(), cudaMemcpyHostToDevice);
  sort_tiles<<<CTAS, THREADS>>>(keys);
  scan_tiles<<<CTAS, THREADS>>>(keys);
  cudaMemcpy(found.data(), keys, sizeof(int) * found.size(), cudaMemcpyDeviceToHost);
  for (auto tile = expected.begin(); tile != expected.end(); tile += TILE)
    std::sort(tile, tile + TILE), std::partial_sum(tile, tile + TILE, tile);
  puts(found == expected ? "right" : "wrong");
  return found != expected;
}
