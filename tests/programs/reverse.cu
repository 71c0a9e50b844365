// Runs the steps that its arguments name, for the tests of compiled programs.
#include <cuda.h>

#include <cassert>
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

__managed__ int calls = 10;

__global__ void speak(const int* rounds) {
  printf("call %d sees %d\n", ++calls, *rounds);
  assert(*rounds < 9);
}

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

// Prints the status of calls that a card refuses, each followed by its legal twin's.
void try_refused_calls(float* out) {
  void* found;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault, nullptr);
  const auto encode = [&](int offset, cuuint64_t pitch, cuuint32_t x, cuuint32_t y) {
    CUtensorMap map;
    const cuuint64_t shape[] = {256, 512};
    const cuuint32_t box[] = {x, y}, steps[] = {1, 1};
    printf("%d ", reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found)(
                      &map, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2, out + offset, shape, &pitch, box, steps,
                      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, {}, {}));
  };
  encode(0, 512, 128, 8), encode(0, 512, 64, 8);
  encode(0, 520, 64, 8), encode(0, 528, 64, 8);
  encode(1, 512, 64, 8), encode(4, 512, 64, 8);
  encode(0, 512, 64, 512), encode(0, 512, 64, 256);
  const auto launch = [&](int threads, int smem) {
    count<<<1, threads, smem>>>(reinterpret_cast<int*>(out));
    printf("%d ", cudaGetLastError());
  };
  launch(1025, 0), launch(1, 0);
  launch(1, 100000), cudaFuncSetAttribute(count, cudaFuncAttributeMaxDynamicSharedMemorySize, 100000);
  launch(1, 100000);
}

int main(int, char** arguments) {
  int *rounds, number;
  float* out;
  cudaGraph_t graph;
  cudaGraphExec_t instance;
  cudaStream_t stream, aside;
  cudaStreamCreate(&stream), cudaStreamCreateWithFlags(&aside, cudaStreamNonBlocking);
  cudaMalloc(&rounds, 4);
  cudaMalloc(&out, 40ull << 30);
  while (*++arguments) {
    const std::string step = *arguments;
    if (isdigit(step[0])) {
      number = atoi(*arguments);
      cudaMemcpy(rounds, &number, 4, cudaMemcpyHostToDevice);
    }
    if (step == "reverse") reverse<<<2, 64, 0, stream>>>(rounds, out);
    if (step == "clear") cudaMemsetAsync(rounds, 0, 4, stream);
    if (step == "count") count<<<1, 1>>>(rounds);
    if (step == "clustered") launch_clustered(out, (uintptr_t)arguments & 0xFF);
    if (step == "unfence") cudaMemcpyToSymbol(use_barrier, &(number = 0), 4);
    if (step == "read") cudaMemcpy(&number, rounds, 4, cudaMemcpyDeviceToHost), printf("%d\n", number);
    if (step == "managed") cudaMallocManaged(&rounds, 4), *rounds = 3;
    if (step == "begin") cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    if (step == "end") cudaStreamEndCapture(stream, &graph), cudaGraphInstantiate(&instance, graph);
    if (step == "replay") cudaGraphLaunch(instance, stream);
    if (step == "unknown") cudaDestroyTextureObject(0);
    if (step == "aside") count<<<1, 1, 0, aside>>>(rounds);
    if (step == "sync") printf("%s\n", cudaGetErrorName(cudaDeviceSynchronize()));
    if (step == "speak") speak<<<1, 1>>>(rounds);
    if (step == "peek") printf("%d %d\n", *rounds, calls);
    if (step == "refused") try_refused_calls(out);
    if (step == "overflow") cudaMemset(rounds, 0, 8), puts(cudaGetErrorName(cudaGetLastError()));
    if (step == "crash") abort();
  }
}
