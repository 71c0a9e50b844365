// Warpgroup matrix instructions. The accumulator's length picks the shape: N / 2 floats a thread.
//
// Thread t of warp w holds, for each block j of 8 columns, d[4j] and d[4j + 1] in row 16w + t / 4 at columns
// 8j + 2 (t % 4) and the next, and d[4j + 2] and d[4j + 3] eight rows below.
#pragma once

#include "common/ptx.cuh"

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

enum Layout { K_MAJOR, MN_MAJOR, SHUFFLED };
enum Swizzle { NO_SWIZZLE, SWIZZLE_128, SWIZZLE_64, SWIZZLE_32 };

constexpr int ROW_BYTES = 128;  // of K in a block of a GEMM, which is STEPS wgmmas deep
constexpr int STEPS = 4;

// A shared-memory operand (PTX ISA, "Matrix Descriptor Format").
struct Descriptor {
    u32 low, high;

    DEVICE Descriptor(u32 address, u32 leading_bytes, u32 stride_bytes, u32 swizzle)
        : low((address & 0x3ffff) / 16 | leading_bytes / 16 << 16), high(stride_bytes / 16 | swizzle << 30) {}

    DEVICE u64 at(u32 offset_bytes) const { return u64(high) << 32 | (low + offset_bytes / 16); }
};

// One K block of a GEMM's operand, as TMA left it. An MN_MAJOR one is in slabs of up to 64 rows.
template <Layout LAYOUT, int ROWS>
class StagedOperand {
    static constexpr bool IS_SHUFFLED = LAYOUT == SHUFFLED;
    static constexpr int SPAN_BYTES = IS_SHUFFLED ? 16 : LAYOUT == MN_MAJOR && ROWS < 64 ? 2 * ROWS : 128;
    static constexpr int LEADING_BYTES = LAYOUT == K_MAJOR ? 16 : IS_SHUFFLED ? 16 * ROWS : 64 * SPAN_BYTES;
    static constexpr int STEP_BYTES = LAYOUT == K_MAJOR ? 32 : IS_SHUFFLED ? 2 * LEADING_BYTES : 16 * SPAN_BYTES;
    static constexpr Swizzle SWIZZLE = SPAN_BYTES == 128  ? SWIZZLE_128
                                       : SPAN_BYTES == 64 ? SWIZZLE_64
                                       : SPAN_BYTES == 32 ? SWIZZLE_32
                                                          : NO_SWIZZLE;
    Descriptor descriptor;

public:
    DEVICE explicit StagedOperand(u32 address) : descriptor(address, LEADING_BYTES, 8 * SPAN_BYTES, SWIZZLE) {}

    DEVICE u64 at(int step, int row = 0) const {
        return descriptor.at(step * STEP_BYTES + row * (IS_SHUFFLED ? 16 : ROW_BYTES));
    }
};

#define OPERANDS_4 "%0, %1, %2, %3"
#define OPERANDS_8 OPERANDS_4 ", %4, %5, %6, %7"
#define OPERANDS_16 OPERANDS_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define OPERANDS_24 OPERANDS_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define OPERANDS_32 OPERANDS_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define OPERANDS_40 OPERANDS_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define OPERANDS_48 OPERANDS_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define OPERANDS_56 OPERANDS_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define OPERANDS_64 OPERANDS_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define OPERANDS_72 OPERANDS_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define OPERANDS_80 OPERANDS_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define OPERANDS_96 OPERANDS_80 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define OPERANDS_112 OPERANDS_96 \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define OPERANDS_128 OPERANDS_112 \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define BIND_4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define BIND_8(d, i) BIND_4(d, i), BIND_4(d, i + 4)
#define BIND_16(d, i) BIND_8(d, i), BIND_8(d, i + 8)
#define BIND_24(d, i) BIND_16(d, i), BIND_8(d, i + 16)
#define BIND_32(d, i) BIND_24(d, i), BIND_8(d, i + 24)
#define BIND_40(d, i) BIND_32(d, i), BIND_8(d, i + 32)
#define BIND_48(d, i) BIND_40(d, i), BIND_8(d, i + 40)
#define BIND_56(d, i) BIND_48(d, i), BIND_8(d, i + 48)
#define BIND_64(d, i) BIND_56(d, i), BIND_8(d, i + 56)
#define BIND_72(d, i) BIND_64(d, i), BIND_8(d, i + 64)
#define BIND_80(d, i) BIND_72(d, i), BIND_8(d, i + 72)
#define BIND_96(d, i) BIND_80(d, i), BIND_16(d, i + 80)
#define BIND_112(d, i) BIND_96(d, i), BIND_16(d, i + 96)
#define BIND_128(d, i) BIND_112(d, i), BIND_16(d, i + 112)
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

DEFINE_WGMMAS(8, 4, "%4", "%5", "%6", "%7", "%8", "%9", "%10")
DEFINE_WGMMAS(16, 8, "%8", "%9", "%10", "%11", "%12", "%13", "%14")
DEFINE_WGMMAS(32, 16, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
DEFINE_WGMMAS(48, 24, "%24", "%25", "%26", "%27", "%28", "%29", "%30")
DEFINE_WGMMAS(64, 32, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
DEFINE_WGMMAS(80, 40, "%40", "%41", "%42", "%43", "%44", "%45", "%46")
DEFINE_WGMMAS(96, 48, "%48", "%49", "%50", "%51", "%52", "%53", "%54")
DEFINE_WGMMAS(112, 56, "%56", "%57", "%58", "%59", "%60", "%61", "%62")
DEFINE_WGMMAS(128, 64, "%64", "%65", "%66", "%67", "%68", "%69", "%70")
DEFINE_WGMMAS(144, 72, "%72", "%73", "%74", "%75", "%76", "%77", "%78")
DEFINE_WGMMAS(160, 80, "%80", "%81", "%82", "%83", "%84", "%85", "%86")
DEFINE_WGMMAS(192, 96, "%96", "%97", "%98", "%99", "%100", "%101", "%102")
DEFINE_WGMMAS(224, 112, "%112", "%113", "%114", "%115", "%116", "%117", "%118")
DEFINE_WGMMAS(256, 128, "%128", "%129", "%130", "%131", "%132", "%133", "%134")
