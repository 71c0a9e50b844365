// Questions that the PTX manual leaves open. No kernel here can hang: every wait has a deadline.
#include "../../tests/twins/kernels/twin.cuh"

constexpr long long DEADLINE_CYCLES = 20'000'000;
constexpr int TILE_WORDS = 4096, UNTOUCHED = 0x7fffffff;

__device__ bool phase_ends(Barrier* barrier) {
  for (const long long start = clock64(); clock64() - start < DEADLINE_CYCLES / 10;) {
    unsigned done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(SHARED(barrier)) : "memory");
    if (done) return true;
  }
  return false;
}

TWIN elected_lane(unsigned mask, int* lanes) {
  if (!(mask >> threadIdx.x % 32 & 1)) return;
  asm volatile("{ .reg .pred p; elect.sync %0|p, %1; }" : "=r"(lanes[threadIdx.x / 32]) : "r"(mask));
}

// In CTA 0 the first `waiting` threads wait on a barrier for `count`, the next `idle` stay alive, and the rest
// exit. CTA 1 ends the kernel with a trap if the barrier has not opened by the deadline.
TWIN barrier_with_exits(int waiting, int idle, int count, volatile int* opened) {
  const int t = threadIdx.x;
  if (blockIdx.x == 0 && t < waiting) {
    BAR_SYNC(1, count);
    *opened = 1;
  } else if (blockIdx.x == 0 ? t < waiting + idle : t == 0) {
    for (const long long start = clock64(); !*opened;)
      if (clock64() - start > DEADLINE_CYCLES) __trap();
  }
}

// Stores whether the barrier's phase ended on `bytes`, and then the shared memory.
TWIN load_box(const __grid_constant__ TensorMap map, int x, int y, int bytes, int* out) {
  __shared__ alignas(1024) int tile[TILE_WORDS];
  __shared__ Barrier full;
  for (int& word : tile) word = UNTOUCHED;
  INIT(&full, 1);
  FENCE_PROXY();
  EXPECT(&full, bytes);
  TILE_LOAD(tile, &map, x, y, &full);
  *out++ = phase_ends(&full);
  for (const volatile int& word : tile) *out++ = word;
}

TWIN store_box(const __grid_constant__ TensorMap map, int x, int y) {
  __shared__ alignas(1024) int tile[TILE_WORDS];
  for (int& word : tile) word = UNTOUCHED;
  FENCE_PROXY();
  PTX("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3]; cp.async.bulk.commit_group",
      "l"(&map), "r"(x), "r"(y), "r"(SHARED(tile)));
  BULK_WAIT(0);
}

constexpr int CHUNKS = 1024, SPARE_CHUNKS = 256;

#define SMALL_WGMMA(d, a, b, transposes)                                                                     \
  asm volatile("wgmma.fence.sync.aligned;\n"                                                                 \
               "wgmma.mma_async.sync.aligned.m64n24k16.f32.f16.f16 "                                         \
               "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11}, %12, %13, 1, 1, 1, " transposes ";\n"    \
               "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"                           \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]),         \
                 "+f"(d[7]), "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]) : "l"(a), "l"(b) : "memory")

// One operand of a wgmma is laid out by `layout`. CTA c fills 16-byte chunk c with NaN and stores which warps
// saw it. A second warpgroup, if there is one, writes the chunks that `racing` marks, with no ordering.
TWIN wgmma_footprint(unsigned long long layout, int is_b, int transposed, const char* racing, int* warps) {
  __shared__ alignas(1024) uint4 chunks[CHUNKS + SPARE_CHUNKS];
  const int t = threadIdx.x;
  for (int i = t; i < CHUNKS + SPARE_CHUNKS; i += blockDim.x) {
    const unsigned fill = i == blockIdx.x ? ~0u : 0;
    chunks[i] = {fill, fill, fill, fill};
  }
  FENCE_PROXY();
  __syncthreads();
  if (t >= 128) {
    for (int i = t - 128; i < CHUNKS; i += 128)
      if (racing[i]) chunks[i] = {1, 1, 1, 1};
    return;
  }
  const unsigned long long probed = layout + (SHARED(chunks) >> 4 & 0x3fff), other = OPERAND(chunks + CHUNKS);
  const unsigned long long a = is_b ? other : probed, b = is_b ? probed : other;
  float d[12] = {}, sum = 0;
  if (!transposed) SMALL_WGMMA(d, a, b, "0, 0");
  else if (is_b) SMALL_WGMMA(d, a, b, "0, 1");
  else SMALL_WGMMA(d, a, b, "1, 0");
  for (float each : d) sum += each;
  if (sum != sum) atomicOr(warps + blockIdx.x, 1 << t / 32);
}
