// Warpgroup matrix instructions. The accumulator's length picks the shape: N / 2 floats a thread.
//
// Thread t of warp w holds, for each block j of 8 columns, d[4j] and d[4j + 1] in row 16w + t / 4 at columns
// 8j + 2 (t % 4) and the next, and d[4j + 2] and d[4j + 3] eight rows below.
#pragma once

#include "ptx.cuh"

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving accesses to these registers across a neighbouring fence or wait.
template <int COUNT>
DEVICE void pin(float (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int COUNT>
DEVICE void pin(Fragment (&fragments)[COUNT]) {
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i) asm volatile("" : "+r"(fragments[i / 4][i % 4])::"memory");
}

// A shared-memory operand (PTX ISA, "Matrix Descriptor Format").
struct Descriptor {
    u32 low, high;

    DEVICE Descriptor(u32 address, u32 leading_bytes, u32 stride_bytes, bool is_swizzled)
        : low((address & 0x3ffff) / 16 | leading_bytes / 16 << 16), high(stride_bytes / 16 | is_swizzled << 30) {}

    DEVICE u64 at(int offset_bytes) const { return u64(high) << 32 | (low + offset_bytes / 16); }
};

#define OPERANDS_32 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
    ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define OPERANDS_48 OPERANDS_32 \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define OPERANDS_64 OPERANDS_48 \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define OPERANDS_128 OPERANDS_64 \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define BIND_4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define BIND_16(d, i) BIND_4(d, i), BIND_4(d, i + 4), BIND_4(d, i + 8), BIND_4(d, i + 12)
#define BIND_32(d, i) BIND_16(d, i), BIND_16(d, i + 16)
#define BIND_48(d, i) BIND_32(d, i), BIND_16(d, i + 32)
#define BIND_64(d, i) BIND_32(d, i), BIND_32(d, i + 32)
#define BIND_128(d, i) BIND_64(d, i), BIND_64(d, i + 64)
#define BIND_FRAGMENT(a) "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])

#define WGMMA(N, COUNT, K_AND_TYPES, ACCUMULATE, REST)                             \
    "{ .reg .pred p; setp.ne.b32 p, " ACCUMULATE ", 0;\n"                          \
    "wgmma.mma_async.sync.aligned.m64n" #N K_AND_TYPES " {" OPERANDS_##COUNT "}, " REST "; }"
#define HALVES "k16.f32." HALF_TYPE "." HALF_TYPE
#define FP8S "k32.f32.e4m3.e4m3"

// d = a b, plus d if `accumulate`. I0 to I6 are the numbers of the asm operands after the accumulator.
#define DEFINE_WGMMAS(N, COUNT, I0, I1, I2, I3, I4, I5, I6)                                                      \
    template <int A_IS_MN_MAJOR, int B_IS_MN_MAJOR>                                                              \
    DEVICE void wgmma_half(float (&d)[COUNT], u64 a, u64 b, int accumulate) {                                    \
        asm volatile(WGMMA(N, COUNT, HALVES, I0, I1 ", " I2 ", p, 1, 1, " I3 ", " I4)                            \
                     : BIND_##COUNT(d, 0)                                                                        \
                     : "r"(accumulate), "l"(a), "l"(b), "n"(A_IS_MN_MAJOR), "n"(B_IS_MN_MAJOR));                 \
    }                                                                                                            \
    template <int B_IS_MN_MAJOR>                                                                                 \
    DEVICE void wgmma_half(float (&d)[COUNT], const Fragment& a, u64 b, int accumulate) {                        \
        asm volatile(WGMMA(N, COUNT, HALVES, I0, "{" I1 ", " I2 ", " I3 ", " I4 "}, " I5 ", p, 1, 1, " I6)       \
                     : BIND_##COUNT(d, 0)                                                                        \
                     : "r"(accumulate), BIND_FRAGMENT(a), "l"(b), "n"(B_IS_MN_MAJOR));                           \
    }                                                                                                            \
    DEVICE void wgmma_fp8(float (&d)[COUNT], u64 a, u64 b, int accumulate) {                                     \
        asm volatile(WGMMA(N, COUNT, FP8S, I0, I1 ", " I2 ", p, 1, 1")                                           \
                     : BIND_##COUNT(d, 0)                                                                        \
                     : "r"(accumulate), "l"(a), "l"(b));                                                         \
    }                                                                                                            \
    DEVICE void wgmma_fp8(float (&d)[COUNT], const Fragment& a, u64 b, int accumulate) {                         \
        asm volatile(WGMMA(N, COUNT, FP8S, I0, "{" I1 ", " I2 ", " I3 ", " I4 "}, " I5 ", p, 1, 1")              \
                     : BIND_##COUNT(d, 0)                                                                        \
                     : "r"(accumulate), BIND_FRAGMENT(a), "l"(b));                                               \
    }

DEFINE_WGMMAS(64, 32, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
DEFINE_WGMMAS(96, 48, "%48", "%49", "%50", "%51", "%52", "%53", "%54")
DEFINE_WGMMAS(128, 64, "%64", "%65", "%66", "%67", "%68", "%69", "%70")
DEFINE_WGMMAS(256, 128, "%128", "%129", "%130", "%131", "%132", "%133", "%134")
