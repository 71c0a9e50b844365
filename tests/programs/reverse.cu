// Runs the steps that its arguments name, for the tests of compiled programs.
#include <cuda.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>

__constant__ int use_barrier = 1;

__global__ void reverse(const int* rounds, float* out) {
  __shared__ float tile[64];
  for (int round = 0; round < *rounds; ++round) {
    tile[threadIdx.x] = out[64 * blockIdx.x + threadIdx.x];
    if (use_barrier) __syncthreads();
    out[64 * blockIdx.x + threadIdx.x] = tile[63 - threadIdx.x];
    if (round == 0) __syncthreads();  // so that only a third round races
  }
}

__global__ void count(int* rounds) { *rounds += 1; }

struct Parameters {
  char flag;
  float* out;
  CUtensorMap map;
};

__global__ void clustered(const __grid_constant__ Parameters parameters) {
  if (parameters.flag && parameters.out) asm volatile("prefetch.tensormap [%0];" ::"l"(&parameters.map));
}

void launch_clustered(float* out, int rubbish) {
  Parameters parameters;
  memset(&parameters, rubbish, sizeof parameters);
  parameters.flag = 1, parameters.out = out + 4;
  void* found;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault, nullptr);
  const cuuint64_t shape[] = {64, 32}, strides[] = {256};
  const cuuint32_t box[] = {32, 8}, steps[] = {1, 1};
  reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found)(
      &parameters.map, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 2, out, shape, strides, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, {}, {});
  cudaDeviceProp card;
  cudaGetDeviceProperties(&card, 0);
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {2, 1, 1};
  const cudaLaunchConfig_t config = {dim3(card.multiProcessorCount), dim3(32, 2), 512, nullptr, &cluster, 1};
  cudaLaunchKernelEx(&config, clustered, parameters);
}

int main(int, char** arguments) {
  int *rounds, number;
  float* out;
  cudaGraph_t graph;
  cudaGraphExec_t instance;
  cudaMalloc(&rounds, 4);
  cudaMalloc(&out, 40ull << 30);
  while (*++arguments) {
    const std::string step = *arguments;
    if (isdigit(step[0])) {
      number = atoi(*arguments);
      cudaMemcpy(rounds, &number, 4, cudaMemcpyHostToDevice);
    }
    if (step == "reverse") reverse<<<2, 64>>>(rounds, out);
    if (step == "clear") cudaMemsetAsync(rounds, 0, 4);
    if (step == "count") count<<<1, 1>>>(rounds);
    if (step == "clustered") launch_clustered(out, (uintptr_t)arguments & 0xFF);
    if (step == "unfence") cudaMemcpyToSymbol(use_barrier, &(number = 0), 4);
    if (step == "read") cudaMemcpy(&number, rounds, 4, cudaMemcpyDeviceToHost), printf("%d\n", number);
    if (step == "managed") cudaMallocManaged(&rounds, 4), *rounds = 3;
    if (step == "begin") cudaStreamBeginCapture(nullptr, cudaStreamCaptureModeGlobal);
    if (step == "end") cudaStreamEndCapture(nullptr, &graph), cudaGraphInstantiate(&instance, graph);
    if (step == "replay") cudaGraphLaunch(instance, nullptr);
    if (step == "unknown") cudaGraphCreate(&graph, 0);
    if (step == "overflow") cudaMemset(rounds, 0, 8), puts(cudaGetErrorName(cudaGetLastError()));
    if (step == "fork" && !fork()) reverse<<<2, 64>>>(rounds, out);
    if (step == "fork") wait(nullptr);
    if (step == "crash") abort();
  }
}
