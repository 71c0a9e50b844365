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

DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

template <int COUNT>
DEVICE void pin(Fragment (&fragments)[COUNT]) {
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i) pin(fragments[i / 4][i % 4]);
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
#define OPERANDS_20 OPERANDS_16 ", %16, %17, %18, %19"
#define OPERANDS_24 OPERANDS_20 ", %20, %21, %22, %23"
#define OPERANDS_32 OPERANDS_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define OPERANDS_36 OPERANDS_32 ", %32, %33, %34, %35"
#define OPERANDS_40 OPERANDS_36 ", %36, %37, %38, %39"
#define OPERANDS_44 OPERANDS_40 ", %40, %41, %42, %43"
#define OPERANDS_48 OPERANDS_44 ", %44, %45, %46, %47"
#define OPERANDS_56 OPERANDS_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define OPERANDS_64 OPERANDS_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define OPERANDS_72 OPERANDS_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define OPERANDS_80 OPERANDS_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define OPERANDS_88 OPERANDS_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define OPERANDS_96 OPERANDS_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define OPERANDS_104 OPERANDS_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define OPERANDS_112 OPERANDS_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define OPERANDS_120 OPERANDS_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define OPERANDS_128 OPERANDS_120 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define BIND_AT(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define BIND_4(d) BIND_AT(d, 0)
#define BIND_8(d) BIND_4(d), BIND_AT(d, 4)
#define BIND_16(d) BIND_8(d), BIND_AT(d, 8), BIND_AT(d, 12)
#define BIND_20(d) BIND_16(d), BIND_AT(d, 16)
#define BIND_24(d) BIND_20(d), BIND_AT(d, 20)
#define BIND_32(d) BIND_24(d), BIND_AT(d, 24), BIND_AT(d, 28)
#define BIND_36(d) BIND_32(d), BIND_AT(d, 32)
#define BIND_40(d) BIND_36(d), BIND_AT(d, 36)
#define BIND_44(d) BIND_40(d), BIND_AT(d, 40)
#define BIND_48(d) BIND_44(d), BIND_AT(d, 44)
#define BIND_56(d) BIND_48(d), BIND_AT(d, 48), BIND_AT(d, 52)
#define BIND_64(d) BIND_56(d), BIND_AT(d, 56), BIND_AT(d, 60)
#define BIND_72(d) BIND_64(d), BIND_AT(d, 64), BIND_AT(d, 68)
#define BIND_80(d) BIND_72(d), BIND_AT(d, 72), BIND_AT(d, 76)
#define BIND_88(d) BIND_80(d), BIND_AT(d, 80), BIND_AT(d, 84)
#define BIND_96(d) BIND_88(d), BIND_AT(d, 88), BIND_AT(d, 92)
#define BIND_104(d) BIND_96(d), BIND_AT(d, 96), BIND_AT(d, 100)
#define BIND_112(d) BIND_104(d), BIND_AT(d, 104), BIND_AT(d, 108)
#define BIND_120(d) BIND_112(d), BIND_AT(d, 112), BIND_AT(d, 116)
#define BIND_128(d) BIND_120(d), BIND_AT(d, 120), BIND_AT(d, 124)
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
                     : BIND_##COUNT(d)                                                                           \
                     : "r"(accumulate), "l"(a), "l"(b), "n"(A_IS_MN_MAJOR), "n"(B_IS_MN_MAJOR));                 \
    }                                                                                                            \
    template <int B_IS_MN_MAJOR>                                                                                 \
    DEVICE void wgmma_half(float (&d)[COUNT], const Fragment& a, u64 b, int accumulate) {                        \
        asm volatile(WGMMA(N, COUNT, HALVES, I0, "{" I1 ", " I2 ", " I3 ", " I4 "}, " I5 ", p, 1, 1, " I6)       \
                     : BIND_##COUNT(d)                                                                           \
                     : "r"(accumulate), BIND_FRAGMENT(a), "l"(b), "n"(B_IS_MN_MAJOR));                           \
    }                                                                                                            \
    DEVICE void wgmma_fp8(float (&d)[COUNT], u64 a, u64 b, int accumulate) {                                     \
        asm volatile(WGMMA(N, COUNT, FP8S, I0, I1 ", " I2 ", p, 1, 1")                                           \
                     : BIND_##COUNT(d)                                                                           \
                     : "r"(accumulate), "l"(a), "l"(b));                                                         \
    }                                                                                                            \
    DEVICE void wgmma_fp8(float (&d)[COUNT], const Fragment& a, u64 b, int accumulate) {                         \
        asm volatile(WGMMA(N, COUNT, FP8S, I0, "{" I1 ", " I2 ", " I3 ", " I4 "}, " I5 ", p, 1, 1")              \
                     : BIND_##COUNT(d)                                                                           \
                     : "r"(accumulate), BIND_FRAGMENT(a), "l"(b));                                               \
    }

DEFINE_WGMMAS(8, 4, "%4", "%5", "%6", "%7", "%8", "%9", "%10")
DEFINE_WGMMAS(16, 8, "%8", "%9", "%10", "%11", "%12", "%13", "%14")
DEFINE_WGMMAS(32, 16, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
DEFINE_WGMMAS(40, 20, "%20", "%21", "%22", "%23", "%24", "%25", "%26")
DEFINE_WGMMAS(48, 24, "%24", "%25", "%26", "%27", "%28", "%29", "%30")
DEFINE_WGMMAS(64, 32, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
DEFINE_WGMMAS(72, 36, "%36", "%37", "%38", "%39", "%40", "%41", "%42")
DEFINE_WGMMAS(80, 40, "%40", "%41", "%42", "%43", "%44", "%45", "%46")
DEFINE_WGMMAS(88, 44, "%44", "%45", "%46", "%47", "%48", "%49", "%50")
DEFINE_WGMMAS(96, 48, "%48", "%49", "%50", "%51", "%52", "%53", "%54")
DEFINE_WGMMAS(112, 56, "%56", "%57", "%58", "%59", "%60", "%61", "%62")
DEFINE_WGMMAS(128, 64, "%64", "%65", "%66", "%67", "%68", "%69", "%70")
DEFINE_WGMMAS(144, 72, "%72", "%73", "%74", "%75", "%76", "%77", "%78")
DEFINE_WGMMAS(160, 80, "%80", "%81", "%82", "%83", "%84", "%85", "%86")
DEFINE_WGMMAS(176, 88, "%88", "%89", "%90", "%91", "%92", "%93", "%94")
DEFINE_WGMMAS(192, 96, "%96", "%97", "%98", "%99", "%100", "%101", "%102")
DEFINE_WGMMAS(208, 104, "%104", "%105", "%106", "%107", "%108", "%109", "%110")
DEFINE_WGMMAS(224, 112, "%112", "%113", "%114", "%115", "%116", "%117", "%118")
DEFINE_WGMMAS(240, 120, "%120", "%121", "%122", "%123", "%124", "%125", "%126")
DEFINE_WGMMAS(256, 128, "%128", "%129", "%130", "%131", "%132", "%133", "%134")
