// What CUDA C++ programs do beyond Triton's kernels.
#include <cassert>
#include <cooperative_groups.h>
#include <cstdio>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>
#include <mma.h>

#define KERNEL extern "C" __global__ void
#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)

KERNEL sort_and_scan(int* keys, int* sums) {
  using Sort = cub::BlockRadixSort<int, 128, 4>;
  using Scan = cub::BlockScan<int, 128>;
  __shared__ union {
    Sort::TempStorage sort;
    Scan::TempStorage scan;
  } storage;
  int own[4];
  for (int i = 0; i < 4; ++i) own[i] = keys[4 * INDEX + i];
  Sort(storage.sort).Sort(own);
  for (int i = 0; i < 4; ++i) keys[4 * INDEX + i] = own[i];
  __syncthreads();
  Scan(storage.scan).InclusiveSum(own, own);
  for (int i = 0; i < 4; ++i) sums[4 * INDEX + i] = own[i];
}

KERNEL collatz(unsigned* numbers) {
  unsigned steps = 0;
  for (unsigned n = numbers[INDEX]; n > 1; ++steps) {
    if (n == 9232) return;
    n = n & 1 ? 3 * n + 1 : n / 2;
  }
  numbers[INDEX] = steps;
}

__constant__ short weights[4] = {3, -5, 7, -11};
__device__ int launches;
__device__ int* counter = &launches;

__noinline__ __device__ int weighed(const int* values, int at) { return values[at % 8] * weights[at % 4]; }

KERNEL every_memory(int* data) {
  __shared__ int shared[8];
  int local[8];
  for (int i = 0; i < 8; ++i) local[(i + threadIdx.x) % 8] = i;
  if (threadIdx.x < 8) shared[threadIdx.x] = 10 * threadIdx.x;
  __syncthreads();
  const int* sources[] = {local, shared, data + 128};
  data[threadIdx.x] = weighed(sources[threadIdx.x % 3], data[threadIdx.x]) + 1000 * *counter;
  __syncthreads();
  if (threadIdx.x == 0) ++launches;
}

__noinline__ __device__ int leaves(int depth) {
  int seen[2];
  for (int side = 0; side < 2; ++side) seen[(side + depth) % 2] = depth > side + 1 ? leaves(depth - 1 - side) : 1;
  return seen[0] + seen[1];
}
__noinline__ __device__ int twice(int x) { return 2 * x; }
__device__ int (*functions[])(int) = {leaves, twice};

KERNEL through_pointers(int* data) { data[INDEX] = functions[INDEX % 2](data[INDEX]); }

KERNEL report(const float* values) {
  if (threadIdx.x < 2) printf("%s %02d: %6.2f %llx %c%%\n", "lane", -int(threadIdx.x), values[threadIdx.x], 1ull << 40, 'a');
  assert(values[threadIdx.x] >= 0);
}

KERNEL rotate_after_grid_barrier(int* data, int* out) {
  data[INDEX] *= 2;
  cooperative_groups::this_grid().sync();
  out[INDEX] = data[(INDEX + 20000) % (gridDim.x * blockDim.x)];
}

KERNEL add_under_lock(int* lock, volatile int* total) {
  if (threadIdx.x % 16) return;
  while (atomicCAS(lock, 0, 1)) {}
  *total = *total + INDEX;
  __threadfence();
  atomicExch(lock, 0);
}

KERNEL histogram(const int* values, int* tickets, int* counts, float* sums) {
  tickets[INDEX] = atomicAdd(counts + values[INDEX], 1);
  atomicAdd(sums + values[INDEX], 0.5f);
}

KERNEL double_functions(double* x) { x[INDEX] = exp(x[INDEX]) * sin(1e6 * x[INDEX]) + round(x[INDEX]) / cbrt(x[INDEX]); }

template <int M, int N, class Layout>
__device__ void warp_product(const half* a, const half* b, float* c, nvcuda::wmma::layout_t order) {
  using namespace nvcuda::wmma;
  fragment<matrix_a, M, N, 16, half, Layout> left;
  fragment<matrix_b, M, N, 16, half, Layout> right;
  fragment<accumulator, M, N, 16, float> total;
  load_matrix_sync(left, a, 32);
  load_matrix_sync(right, b, 32);
  load_matrix_sync(total, c, 32, order);
  mma_sync(total, left, right, total);
  store_matrix_sync(c, total, 32, order);
}

KERNEL warp_products(const half* a, const half* b, float* c) {
  using namespace nvcuda::wmma;
  if (threadIdx.x < 32) warp_product<16, 16, row_major>(a, b, c, mem_row_major);
  else if (threadIdx.x < 64) warp_product<32, 8, col_major>(a, b, c + 1024, mem_col_major);
  else warp_product<8, 32, row_major>(a, b, c + 2048, mem_row_major);
}

__device__ __noinline__ int sum_of_squares(int count) {
  volatile int* squares = (int*)alloca(4 * count);
  for (int at = 0; at < count; ++at) squares[at] = at * at;
  int total = 0;
  for (int at = 0; at < count; ++at) total += squares[at];
  return total;
}

KERNEL on_the_stack(int* values) {
  const int count = values[INDEX];
  volatile int* sums = (int*)alloca(4 * count + 4);
  for (int round = 0; round < 200; ++round) sums[round % (count + 1)] = sum_of_squares(round % (count + 1));
  values[INDEX] = sums[count] + sums[count / 2];
}
