// The pre-norm GEMM for many rows, where bandwidth is the limit: a ninth warp keeps a ring of TMA loads in flight.
//
// Shared memory: STAGES stages of STAGE_BLOCKS blocks of K, which the results later overwrite; the barriers; the inbox.
#include "prenorm/sums.cuh"

constexpr int THREADS = 32 * (WARPS + 1);
constexpr int A_BYTES = ROWS * 128, B_HALF_BYTES = COLUMNS * 128;  // A block of b is two halves of 32 values.
constexpr int BLOCK_BYTES = A_BYTES + 2 * B_HALF_BYTES;
constexpr int RING_BYTES = STAGES * STAGE_BLOCKS * BLOCK_BYTES;
static_assert(K_WARPS * RESULT_BYTES <= RING_BYTES && 2 * STAGE_BLOCKS % K_WARPS == 0 && STAGES <= WARPS);

struct Operands {
    TensorMap a, b;
    const unsigned short* a_values;
    i64 a_stride;
    int streams_a;
};

struct Stage {
    u32 blocks, full, empty, parity;

    DEVICE Stage(const Work& work, u32 turn)
        : blocks(work.base + turn % STAGES * STAGE_BLOCKS * BLOCK_BYTES),
          full(work.base + RING_BYTES + turn % STAGES * 16),
          empty(full + 8),
          parity(turn / STAGES % 2) {}
};

DEVICE void load_blocks(const Operands& operands, const Work& work) {
#pragma unroll 1
    for (int turn = 0; turn * STAGE_BLOCKS < work.blocks; ++turn) {
        const Stage stage(work, turn);
        const int count = min(STAGE_BLOCKS, work.blocks - turn * STAGE_BLOCKS);
        if (turn >= STAGES) {
            mbarrier_wait(stage.empty, stage.parity ^ 1);
            fence_async_proxy();  // The math warps read through the other proxy.
        }
        mbarrier_arrive_expecting(stage.full, count * BLOCK_BYTES);
#pragma unroll
        for (int i = 0; i < STAGE_BLOCKS; ++i) {
            const int block = work.first_block + turn * STAGE_BLOCKS + i;
            if (i >= count) break;
            const u32 target = stage.blocks + i * BLOCK_BYTES;
            if (operands.streams_a)
                tma_load<true>(target, operands.a, block * BLOCK_K, work.first_row, 0, stage.full);
            else
                tma_load(target, operands.a, block * BLOCK_K, work.first_row, 0, stage.full);
            tma_load(target + A_BYTES, operands.b, 0, work.first_column, 2 * block, stage.full);
        }
    }
}

// A block is two steps. Which eight values a lane takes in each is chosen so that no load has a bank conflict.
DEVICE Step read_step(u32 block, int half, int first_row) {
    const int row = lane_index() / 4, quarter = lane_index() % 4, eight = 2 * quarter + (half ^ quarter / 2);
    Step step;
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; ++i)
        step.a[i] = load_shared_chunk(block + (first_row + 8 * i) * 128 + swizzled(row, eight));
#pragma unroll
    for (int j = 0; j < 2 * COLUMN_TILES; ++j) {
        const uint4 b = load_shared_chunk(block + A_BYTES + eight / 4 * B_HALF_BYTES + j / 2 * 8 * 128 +
                                          swizzled(row, eight % 4 * 2 + j % 2));
        step.b[j / 2][j % 2] = {__uint_as_float(b.x), __uint_as_float(b.y), __uint_as_float(b.z), __uint_as_float(b.w)};
    }
    return step;
}

DEVICE void accumulate_blocks(Sums& sums, const Work& work, int warp) {
#pragma unroll 1
    for (int turn = 0; turn * STAGE_BLOCKS < work.blocks; ++turn) {
        const Stage stage(work, turn);
        mbarrier_wait(stage.full, stage.parity);
#pragma unroll
        for (int i = 0; i < 2 * STAGE_BLOCKS; i += K_WARPS) {
            const int step = i + warp / ROW_WARPS;
            if (turn * STAGE_BLOCKS + step / 2 < work.blocks)
                accumulate(sums,
                           read_step(stage.blocks + step / 2 * BLOCK_BYTES, step % 2, warp % ROW_WARPS * WARP_ROWS));
        }
        __syncwarp();
        if (lane_index() == 0) mbarrier_arrive(stage.empty);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    prenorm_staged(const __grid_constant__ Operands operands, const __grid_constant__ Problem p) {
    const int warp = warp_index();
    if (warp == WARPS) prefetch_tensor_map(operands.a), prefetch_tensor_map(operands.b);
    const Work work(p);
    // DRAM can be asked for the first block sooner than TMA gets to it.
    if (const int row = work.first_row + threadIdx.x; threadIdx.x < ROWS && row < p.m && work.blocks > 0)
        prefetch_line(operands.a_values + row * operands.a_stride + work.first_block * BLOCK_K);
    __syncwarp();
    const Inbox inbox{work.base + RING_BYTES + 16 * STAGES};
    inbox.set_up(p, work);
    if (const int index = WARPS - 1 - warp; index >= 0 && index < STAGES && elect_one()) {
        const Stage stage(work, index);
        mbarrier_init(stage.full, 1);
        mbarrier_init(stage.empty, WARPS);
    }
    __syncwarp();
    __syncthreads();
    wait_for_previous_grid();
    let_next_grid_start();
    if (warp == WARPS) {
        if (elect_one()) load_blocks(operands, work);
        __syncwarp();
    } else {
        Sums sums = {};
        accumulate_blocks(sums, work, warp);
        named_barrier_sync(1, 32 * WARPS);
        publish(sums, work.base + warp * WARP_ROWS * PITCH_BYTES);
    }
    reduce<THREADS>(p, work, inbox, warp);
}
