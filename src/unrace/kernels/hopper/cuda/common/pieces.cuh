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
};

// The CTA's first `threads` threads share out the 16-byte chunks of some rows of a piece, and `visit` their offsets.
// An MN_MAJOR piece is 64 lines of K, each `span` values long and swizzled by as many bytes.
template <class Visit>
DEVICE void for_chunks(int begin, int end, Layout layout, int span, int threads, Visit visit) {
#pragma unroll 1
    for (u32 i = 8 * begin + threadIdx.x; i < 8 * end; i += threads) {
        u32 offset = 16 * i;
        if (layout == MN_MAJOR) {
            offset = i % 64 * 2 * span + i / 64 * 16;
            offset ^= offset >> 3 & (2 * span - 16);
        }
        visit(offset);
    }
}

// An operand as it lies in memory, in bytes. A SHUFFLED one has a line for every 16 rows.
struct Lines {
    const char* start;
    i64 pitch, length, count;

    // THREADS threads ask L2 for one K block of a tile of up to ROWS rows.
    template <Layout LAYOUT, int ROWS, int THREADS>
    DEVICE void prefetch(int row, int rows, int block, u32 thread) const {
        constexpr int HEIGHT = LAYOUT == K_MAJOR ? ROWS : LAYOUT == MN_MAJOR ? 64 : ceil_div(ROWS, 16);
        constexpr int WIDTH = LAYOUT == K_MAJOR ? 1 : LAYOUT == MN_MAJOR ? ceil_div(ROWS, 64) : 16;  // in lines of L2
#pragma unroll
        for (u32 i = thread, turn = 0; turn < ceil_div(HEIGHT * WIDTH, THREADS); i += THREADS, ++turn) {
            const int down = i / WIDTH, across = i % WIDTH * ROW_BYTES;
            if (LAYOUT == MN_MAJOR ? down >= 64 : down * (LAYOUT == SHUFFLED ? 16 : 1) >= rows) break;
            const int line = down + (LAYOUT == K_MAJOR ? row : LAYOUT == MN_MAJOR ? 64 * block : u32(row) / 16);
            const i64 place = across + (LAYOUT == MN_MAJOR ? 2 * i64(row) : i64(block) * WIDTH * ROW_BYTES);
            if (line < count && place < length) prefetch_line(start + line * pitch + place);
        }
    }
};
