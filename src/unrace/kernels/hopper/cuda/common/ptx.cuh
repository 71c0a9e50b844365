// One function for each PTX instruction that the kernels use. Needs no header, so NVRTC can compile it.
// Shared memory is addressed by its 32-bit offset throughout.
#pragma once

#define DEVICE __device__ __forceinline__

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct alignas(64) TensorMap {
    u64 opaque[16];
};

DEVICE constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }

// Divides numbers under 2^31 in a few cycles, not a hundred. The host passes 2^62 / divisor, rounded up.
struct Divisor {
    u64 reciprocal;

    DEVICE int divide(u32 value) const { return __umul64hi(u64(value) * 4, reciprocal); }
};

// ---- Threads and clusters

DEVICE int lane_index() { return threadIdx.x % 32; }

// Nothing computed from this is hoisted out of a loop, where it would take up registers throughout.
DEVICE int fresh_lane_index() {
    int lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
}

// Called by a whole warp. The compiler then keeps the value in a uniform register, and does not compute it again.
DEVICE u32 uniform(u32 value) { return __shfl_sync(~0u, value, 0); }

DEVICE int warp_index() { return uniform(threadIdx.x / 32); }

DEVICE bool elect_one() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

DEVICE u32 address_in_cta(u32 address, int rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.aligned;" ::: "memory"); }
DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

DEVICE void cluster_sync() { __syncwarp(), cluster_arrive(), cluster_wait(); }

DEVICE void named_barrier_sync(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void named_barrier_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void wait_for_previous_grid() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void let_next_grid_start() { asm volatile("griddepcontrol.launch_dependents;"); }

template <int COUNT>
DEVICE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// ---- Counters in global memory

DEVICE void increment_relaxed(int* counter) { asm volatile("red.relaxed.gpu.global.add.u32 [%0], 1;" ::"l"(counter)); }

DEVICE int load_relaxed(const int* counter) {
    int count;
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter));
    return count;
}

// ---- mbarrier

DEVICE void mbarrier_init(u32 barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void mbarrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void mbarrier_arrive_in_cta(u32 barrier, int rank, int count = 1) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0], %1;" ::"r"(address_in_cta(barrier, rank)), "r"(count)
                 : "memory");
}

DEVICE void mbarrier_arrive_expecting(u32 barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
    asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }"
                 ::"r"(barrier), "r"(parity)
                 : "memory");
}

// For what other CTAs stored.
DEVICE void mbarrier_wait_for_cluster(u32 barrier, u32 parity) {
    asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], %1;"
                 " @!p bra AGAIN; }" ::"r"(barrier), "r"(parity)
                 : "memory");
}

// ---- Asynchronous copies

DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// The lines of data that IS_STREAMED, as it is not needed again, are the first to leave L2.
DEVICE u64 streaming_policy() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

#define TMA_LOAD "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define BIND_TMA_LOAD "r"(target), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier)

template <bool IS_STREAMED = false>
DEVICE void tma_load(u32 target, const TensorMap& map, int x, int y, int z, u32 barrier) {
    if constexpr (IS_STREAMED)
        asm volatile(TMA_LOAD ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;"
                     ::BIND_TMA_LOAD, "l"(streaming_policy())
                     : "memory");
    else
        asm volatile(TMA_LOAD " [%0], [%1, {%2, %3, %4}], [%5];" ::BIND_TMA_LOAD : "memory");
}

template <bool IS_STREAMED = false>
DEVICE void tma_multicast(u32 target, const TensorMap& map, int x, int y, int z, u32 barrier, unsigned short ranks) {
    if constexpr (IS_STREAMED)
        asm volatile(TMA_LOAD ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;"
                     ::BIND_TMA_LOAD, "h"(ranks), "l"(streaming_policy())
                     : "memory");
    else
        asm volatile(TMA_LOAD ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;"
                     ::BIND_TMA_LOAD, "h"(ranks)
                     : "memory");
}

DEVICE void tma_prefetch(const TensorMap& map, int x, int y, int z) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(x), "r"(y), "r"(z));
}

DEVICE void tma_store(const TensorMap& map, int x, int y, int z, u32 source) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
                 ::"l"(&map), "r"(x), "r"(y), "r"(z), "r"(source)
                 : "memory");
}

DEVICE void tma_commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Afterwards the sources of all but the newest PENDING groups of stores may be overwritten.
template <int PENDING>
DEVICE void tma_wait_for_sources() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

DEVICE void copy_float_async(u32 target, const float* source) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}

DEVICE void copy_float_or_zero_async(u32 target, const float* source, bool is_copied) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(target), "l"(source), "r"(4 * is_copied)
                 : "memory");
}

// The FP32 scales of an FP8 operand, one for every 128 values of K.
struct Scales {
    const float* values;
    i64 row_stride, k_block_stride;
    int rows;
};

DEVICE void mbarrier_arrive_after_copies(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// ---- Shared memory

// Call it once, from a whole warp: without the shuffle ptxas would read a slow special register at each use.
DEVICE u32 shared_base() {
    extern __shared__ __align__(1024) unsigned char dynamic_shared[];
    return uniform(static_cast<u32>(__cvta_generic_to_shared(dynamic_shared)));
}

// Where a 16-byte chunk lies in a tile of 128-byte rows under the 128-byte swizzle.
DEVICE u32 swizzled(int row, int chunk) { return row * 128 + ((chunk ^ (row % 8)) * 16); }

DEVICE float load_shared(u32 address) {
    float value;
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
    return value;
}

DEVICE float2 load_shared_pair(u32 address) {
    float2 pair;
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "r"(address) : "memory");
    return pair;
}

DEVICE uint4 load_shared_chunk(u32 address) {
    uint4 chunk;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
                 : "r"(address)
                 : "memory");
    return chunk;
}

DEVICE float4 load_shared_quad(u32 address) {
    float4 quad;
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(quad.x), "=f"(quad.y), "=f"(quad.z), "=f"(quad.w)
                 : "r"(address)
                 : "memory");
    return quad;
}

// The sum, in order, of `count` quads that lie `stride_bytes` apart.
template <int MOST>
DEVICE float4 add_quads(u32 first, int count, int stride_bytes) {
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < MOST; ++i) {
        const float4 part = i < count ? load_shared_quad(first + i * stride_bytes) : float4{};
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    return sum;
}

DEVICE void store_shared(u32 address, float value) {
    asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

DEVICE void store_shared_pair(u32 address, float2 pair) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(pair.x), "f"(pair.y) : "memory");
}

// Its bytes count towards `barrier` in the same CTA.
DEVICE void store_quad_async(u32 address, int rank, const float* quad, u32 barrier) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
                 ::"r"(address_in_cta(address, rank)), "f"(quad[0]), "f"(quad[1]), "f"(quad[2]), "f"(quad[3]),
                 "r"(address_in_cta(barrier, rank))
                 : "memory");
}

DEVICE void clear_shared_chunk(u32 address) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %1, %1, %1};" ::"r"(address), "r"(0) : "memory");
}

// Four 8x8 matrices of 16-bit values: a warp's share of a 16x16 tensor-core operand.
using Fragment = u32[4];

#define DEFINE_MATRIX_MOVES(SUFFIX, MODIFIER)                                                       \
    DEVICE void load_fragment##SUFFIX(Fragment& f, u32 address) {                                   \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" MODIFIER ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                     : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])                               \
                     : "r"(address)                                                                 \
                     : "memory");                                                                   \
    }                                                                                               \
    DEVICE void store_fragment##SUFFIX(u32 address, const Fragment& f) {                            \
        asm volatile("stmatrix.sync.aligned.m8n8.x4" MODIFIER ".shared.b16 [%0], {%1, %2, %3, %4};" \
                     ::"r"(address), "r"(f[0]), "r"(f[1]), "r"(f[2]), "r"(f[3])                     \
                     : "memory");                                                                   \
    }
DEFINE_MATRIX_MOVES(, "")
DEFINE_MATRIX_MOVES(_transposed, ".trans")

// Where this lane points ldmatrix or stmatrix to move its warp's 16 columns of rows 16 i to 16 i + 15, transposed.
DEVICE u32 transposed_offset(int warp, int i) {
    const int lane = lane_index();
    return 16 * 128 * i + swizzled(lane / 16 * 8 + lane % 8, warp % 4 * 2 + lane / 8 % 2);
}

// ---- Pairs of 16-bit floats. IS_FP16 chooses between FP16 and BF16.

#if IS_FP16
#define HALF_TYPE "f16"
#else
#define HALF_TYPE "bf16"
#endif

DEVICE u32 pack_halves(float low, float high) {
    u32 pair;
    asm("cvt.rn." HALF_TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE float2 unpack_halves(u32 pair) {
    float2 values;
#if IS_FP16
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
#else
    values = {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
#endif
    return values;
}

// Sixteen columns of an accumulator, rounded, in the layout of an A operand.
DEVICE void pack_fragment(Fragment& fragment, const float* values) {
#pragma unroll
    for (int i = 0; i < 4; ++i) fragment[i] = pack_halves(values[2 * i], values[2 * i + 1]);
}
