// A persistent k-grouped BF16 GEMM for sm_90: d[g] = a[:, ks of g] @ b[:, ks of g]^T for each group g.
// The two CTAs of a cluster share a tile of B by multicast. Its scheduler has a fault: see k_grouped.md.
#include <cuda.h>

constexpr int BLOCK_M = 64, BLOCK_N = 72, BLOCK_K = 32, STAGES = 3, CONSUMER_THREADS = 128;

struct Stage {
  alignas(512) unsigned short a[BLOCK_M * BLOCK_K], b[BLOCK_N * BLOCK_K];
};

struct Tile {
  int group, row, column, first_k, k_blocks;
  bool shares_b;
};

// The groups' tiles are numbered back to back, down each column.
__device__ Tile schedule(int index, int tiles_m, int tiles_n, const int* ks, bool has_peer) {
  const int group = index / (tiles_m * tiles_n), local = index % (tiles_m * tiles_n);
  int first_k = 0;
  for (int earlier = 0; earlier < group; ++earlier) first_k += ks[earlier];
  // The fault: this takes a cluster to hold tiles 2i and 2i + 1 of one group. After a group with an odd
  // number of tiles, it does not.
  const int leader = (index & ~1) % (tiles_m * tiles_n);
  const bool shares_b = has_peer && (leader ^ 1) / tiles_m == leader / tiles_m;
  return {group, local % tiles_m * BLOCK_M, local / tiles_m * BLOCK_N, first_k, ks[group] / BLOCK_K, shares_b};
}

#define SHARED(pointer) static_cast<unsigned>(__cvta_generic_to_shared(pointer))
#define PTX(text, ...) asm volatile(text ";" ::__VA_ARGS__ : "memory")
#define CLUSTER_SYNC() PTX("barrier.cluster.arrive; barrier.cluster.wait")
#define WAIT(barrier, parity)                                                                   \
  PTX("{ .reg .pred p; RETRY: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra RETRY; }" \
      "// ", "r"(SHARED(barrier)), "r"(parity))
#define ARRIVE_AT(rank, barrier)                                                     \
  asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"      \
               "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [remote]; }"  \
               ::"r"(SHARED(barrier)), "r"(rank) : "memory")
#define TILE_COPY "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define LOAD(to, map, k, row, barrier) \
  PTX(TILE_COPY " [%0], [%1, {%2, %3}], [%4]", "r"(SHARED(to)), "l"(map), "r"(k), "r"(row), "r"(SHARED(barrier)))
#define MULTICAST(to, map, k, row, barrier)                                                    \
  PTX(TILE_COPY ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5", "r"(SHARED(to)), "l"(map), \
      "r"(k), "r"(row), "r"(SHARED(barrier)), "h"(static_cast<unsigned short>(3)))

// Rows of 64 bytes, swizzled; eight of them take 512.
#define OPERAND(tile) ((SHARED(tile) >> 4 & 0x3fffull) | 32ull << 32 | 2ull << 62)
#define SIX(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5])
#define ALL(d) SIX(d, 0), SIX(d, 6), SIX(d, 12), SIX(d, 18), SIX(d, 24), SIX(d, 30)
#define WGMMA(d, a, b)                                                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n72k16.f32.bf16.bf16 {"                         \
               "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, " \
               "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35" \
               "}, %36, %37, 1, 1, 1, 0, 0;" : ALL(d) : "l"(OPERAND(a)), "l"(OPERAND(b)) : "memory")

extern "C" __global__ void __launch_bounds__(CONSUMER_THREADS + 32) k_grouped_gemm(
    const __grid_constant__ CUtensorMap a, const __grid_constant__ CUtensorMap b, float* d, const int* ks,
    int groups, int m, int n) {
  __shared__ Stage stages[STAGES];
  __shared__ unsigned long long full[STAGES], empty[STAGES];
  const int t = threadIdx.x, ctas = __clusterSizeInBlocks(), rank = __clusterRelativeBlockRank();
  const int tiles_m = (m + BLOCK_M - 1) / BLOCK_M, tiles_n = (n + BLOCK_N - 1) / BLOCK_N;
  const int tiles = groups * tiles_m * tiles_n;

  // A stage is free once every CTA of the cluster has released it.
  if (t < STAGES) {
    PTX("mbarrier.init.shared::cta.b64 [%0], 1", "r"(SHARED(full + t)));
    PTX("mbarrier.init.shared::cta.b64 [%0], %1", "r"(SHARED(empty + t)), "r"(ctas));
  }
  CLUSTER_SYNC();

  int step = 0;
  for (int index = blockIdx.x; index - rank < tiles; index += gridDim.x) {
    // A CTA that is left without a tile keeps step with its peer, and stores nothing.
    const Tile tile = schedule(min(index, tiles - 1), tiles_m, tiles_n, ks, ctas == 2);
    if (t == CONSUMER_THREADS) {
      for (int block = 0; block < tile.k_blocks; ++block, ++step) {
        const int stage = step % STAGES, k = tile.first_k + block * BLOCK_K;
        WAIT(empty + stage, step / STAGES % 2 ^ 1);
        PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1", "r"(SHARED(full + stage)), "n"(sizeof(Stage)));
        LOAD(stages[stage].a, &a, k, tile.row, full + stage);
        if (!tile.shares_b) LOAD(stages[stage].b, &b, k, tile.column, full + stage);
        else if (rank == 0) MULTICAST(stages[stage].b, &b, k, tile.column, full + stage);
      }
    } else if (t < CONSUMER_THREADS) {
      float sums[BLOCK_N / 2] = {};
      for (int block = 0; block < tile.k_blocks; ++block, ++step) {
        const int stage = step % STAGES;
        WAIT(full + stage, step / STAGES % 2);
        PTX("wgmma.fence.sync.aligned");
        WGMMA(sums, stages[stage].a, stages[stage].b);
        WGMMA(sums, stages[stage].a + 16, stages[stage].b + 16);
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" : ALL(sums)::"memory");
        PTX("bar.sync 1, %0", "n"(CONSUMER_THREADS));
        if (t < ctas) ARRIVE_AT(t, empty + stage);
      }
#pragma unroll
      for (int i = 0; i < BLOCK_N / 2; ++i) {
        const int row = tile.row + t / 32 * 16 + t % 32 / 4 + i / 2 % 2 * 8;
        const int column = tile.column + i / 4 * 8 + t % 4 * 2 + i % 2;
        if (index < tiles && row < m && column < n) d[(size_t(tile.group) * m + row) * n + column] = sums[i];
      }
    }
  }
  CLUSTER_SYNC();  // The peer may still be releasing this CTA's stages.
}
