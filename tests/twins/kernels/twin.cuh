// Every kernel here is compiled twice, with -DFIXED=0 and -DFIXED=1. A finding must name the lines
// marked "reported". These wrappers are macros so that the line table points at their use.
#pragma once

#define TWIN extern "C" __global__ void
#define PAIR __cluster_dims__(2, 1, 1)
#define SHARED(pointer) static_cast<unsigned>(__cvta_generic_to_shared(pointer))
#define PTX(text, ...) asm volatile(text ";" ::__VA_ARGS__ : "memory")

using Barrier = unsigned long long;
struct alignas(128) TensorMap { unsigned char bytes[128]; };

#define BAR_SYNC(id, threads) PTX("bar.sync %0, %1", "r"(id), "r"(threads))
#define BAR_ARRIVE(id, threads) PTX("bar.arrive %0, %1", "r"(id), "r"(threads))
#define FENCE_PROXY() PTX("fence.proxy.async.shared::cta")

#define CLUSTER_ARRIVE() PTX("barrier.cluster.arrive.aligned")
#define CLUSTER_WAIT() PTX("barrier.cluster.wait.aligned")
#define CLUSTER_SYNC() PTX("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned")

#define INIT(barrier, count) PTX("mbarrier.init.shared::cta.b64 [%0], %1", "r"(SHARED(barrier)), "r"(count))
#define ARRIVE(barrier) PTX("mbarrier.arrive.shared::cta.b64 _, [%0]", "r"(SHARED(barrier)))
#define ARRIVE_AT(rank, barrier)                                                       \
  asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"        \
               "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [remote]; }"    \
               ::"r"(SHARED(barrier)), "r"(rank) : "memory")
#define EXPECT(barrier, bytes) \
  PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1", "r"(SHARED(barrier)), "r"(bytes))

// The spin is bounded, so that a broken twin traps instead of hanging a GPU.
#define WAIT(barrier, parity)                                                        \
  asm volatile("{ .reg .pred p; .reg .u32 tries; mov.u32 tries, 0;\n"                \
               "RETRY: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"      \
               "@p bra DONE; add.u32 tries, tries, 1; setp.lt.u32 p, tries, 65536;\n" \
               "@p bra RETRY; trap;\nDONE: }" ::"r"(SHARED(barrier)), "r"(parity) : "memory")

#define COPY_16(to, from) PTX("cp.async.cg.shared.global [%0], [%1], 16", "r"(SHARED(to)), "l"(from))
#define COPY_COMMIT() PTX("cp.async.commit_group")
#define COPY_WAIT(pending) PTX("cp.async.wait_group %0", "n"(pending))

#define BULK_LOAD(to, from, bytes, barrier)                                                     \
  PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3]", \
      "r"(SHARED(to)), "l"(from), "r"(bytes), "r"(SHARED(barrier)))
#define BULK_MULTICAST(to, from, bytes, barrier, mask)                                       \
  PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster" \
      " [%0], [%1], %2, [%3], %4",                                                           \
      "r"(SHARED(to)), "l"(from), "r"(bytes), "r"(SHARED(barrier)), "h"(static_cast<unsigned short>(mask)))
#define BULK_STORE(to, from, bytes)                                                        \
  PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group", \
      "l"(to), "r"(SHARED(from)), "r"(bytes))
#define BULK_WAIT(pending) PTX("cp.async.bulk.wait_group %0", "n"(pending))
#define BULK_WAIT_READ(pending) PTX("cp.async.bulk.wait_group.read %0", "n"(pending))

#define TILE_LOAD(to, map, x, y, barrier)                                                                  \
  PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4]", \
      "r"(SHARED(to)), "l"(map), "r"(x), "r"(y), "r"(SHARED(barrier)))
#define TILE_MULTICAST(to, map, x, y, barrier)                                                          \
  PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster" \
      " [%0], [%1, {%2, %3}], [%4], %5",                                                                \
      "r"(SHARED(to)), "l"(map), "r"(x), "r"(y), "r"(SHARED(barrier)), "h"(static_cast<unsigned short>(3)))

// An unswizzled K-major TF32 operand with K = 8: blocks of 8 rows by 4 elements, two blocks along K.
#define OPERAND(tile) ((SHARED(tile) >> 4 & 0x3fffull) | 8ull << 16 | 16ull << 32)

// d += a b^T for a 64 by 8 `a` and an 8 by 8 `b`, as one group.
#define WGMMA(d, a, b)                                                                    \
  asm volatile("wgmma.fence.sync.aligned;\n"                                              \
               "wgmma.mma_async.sync.aligned.m64n8k8.f32.tf32.tf32 {%0, %1, %2, %3}, %4, %5, 1, 1, 1;\n" \
               "wgmma.commit_group.sync.aligned;"                                         \
               : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w) : "l"(OPERAND(a)), "l"(OPERAND(b)) : "memory")
#define WGMMA_WAIT(pending) PTX("wgmma.wait_group.sync.aligned %0", "n"(pending))
#define WGMMA_RESULT(d) \
  asm volatile("wgmma.wait_group.sync.aligned 0;" : "+f"(d.x), "+f"(d.y), "+f"(d.z), "+f"(d.w)::"memory")
