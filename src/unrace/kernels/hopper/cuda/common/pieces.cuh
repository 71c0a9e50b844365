// How a K block of a GEMM's operand is fetched: in pieces of rows, each one TMA copy.
//
// TMA takes several times as long to fill in a row that lies outside the matrix as to fetch one. So the piece that
// crosses the edge has a tensor map of its own, with a shorter box, and a piece past the edge is left out. The missing
// rows are zero at first and stale later on; they reach only results that are never stored. A SHUFFLED operand has
// no such map, as a shorter box would change its layout.
#pragma once

#include "common/wgmma.cuh"

// `edge_rows` are left for the piece that crosses the edge, and its box has `edge_box_rows`. Zero if it has no map.
struct Extent {
    int rows, edge_rows, edge_box_rows;
};

// Of `height` rows from `row` on, `fetched` are.
struct Piece {
    int row, height, fetched;

    DEVICE Piece(const Extent& extent, int row, int height)
        : row(row),
          height(height),
          fetched(row >= extent.rows ? 0 : extent.rows - row == extent.edge_rows ? extent.edge_box_rows : height) {}

    DEVICE bool is_short() const { return fetched < height; }

    // The CTA's first `threads` threads share out the 16-byte chunks of some rows, and `visit` their offsets.
    template <class Visit>
    DEVICE void for_chunks(int begin, int end, Layout layout, int threads, Visit visit) const {
#pragma unroll 1
        for (u32 i = 8 * begin + threadIdx.x; i < 8 * end; i += threads) {
            u32 offset = 16 * i;
            if (layout == MN_MAJOR) {  // 64 lines of K, each `height` values long and swizzled by as many bytes
                offset = i % 64 * 2 * height + i / 64 * 16;
                offset ^= offset >> 3 & (2 * height - 16);
            }
            visit(offset);
        }
    }
};
