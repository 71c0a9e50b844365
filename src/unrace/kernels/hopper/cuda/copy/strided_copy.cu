// Copies one or two matrices of any strides to new tensors whose lines are `pitch` apart: operands that TMA cannot read
// as they are, or a result that it cannot write. A thread gathers 16 bytes. The gaps between lines become zero.
//
// Set by the host: ELEMENT_BYTES.
#include "common/ptx.cuh"

#if ELEMENT_BYTES == 1
using Element = unsigned char;
#else
using Element = unsigned short;
#endif

constexpr int THREADS = 256, PER_WORD = 4 / ELEMENT_BYTES, PER_THREAD = 4 * PER_WORD;

struct Problem {
    const Element* source;
    Element* target;
    Divisor by_pitch;
    i64 line_stride, element_stride, elements, pitch, length;
};

// The first `ctas_of_first` make the first copy.
struct Problems {
    Problem first, second;
    i64 ctas_of_first;
};

DEVICE void gather_within_line(u32 (&values)[PER_THREAD], const Problem& p, const Element* first) {
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) values[i] = __ldg(first + i * p.element_stride);
}

DEVICE void gather_across_lines(u32 (&values)[PER_THREAD], const Problem& p, const Element* line, i64 place, i64 left) {
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
        values[i] = place < p.length && i < left ? __ldg(line + place * p.element_stride) : 0;
        if (++place == p.pitch) place = 0, line += p.line_stride;
    }
}

DEVICE void copy(const Problem& p, i64 cta) {
    const i64 first = (cta * THREADS + threadIdx.x) * PER_THREAD, left = p.elements - first;
    if (left <= 0) return;
    i64 index = __umul64hi(4 * first, p.by_pitch.reciprocal);
    index -= index * p.pitch > first;  // Past 2^31 the quotient may be one too large.
    const Element* line = p.source + index * p.line_stride;
    const i64 place = first - index * p.pitch;
    u32 values[PER_THREAD];
    if (place + PER_THREAD <= p.length)
        gather_within_line(values, p, line + place * p.element_stride);
    else
        gather_across_lines(values, p, line, place, left);
    if (left >= PER_THREAD) {
        uint4 chunk = {};
#pragma unroll
        for (int i = 0; i < PER_THREAD; ++i) (&chunk.x)[i / PER_WORD] |= values[i] << i % PER_WORD * 8 * ELEMENT_BYTES;
        *reinterpret_cast<uint4*>(p.target + first) = chunk;
        return;
    }
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i)
        if (i < left) p.target[first + i] = values[i];
}

extern "C" __global__ void __launch_bounds__(THREADS) strided_copy(const __grid_constant__ Problems p) {
    blockIdx.x < p.ctas_of_first ? copy(p.first, blockIdx.x) : copy(p.second, blockIdx.x - p.ctas_of_first);
}
