// Races between launches, copies and the host, as C++ programs have them. With the argument `fixed`, each has its
// missing step. The two lines that a finding must name are marked with the twin's name.
#include <cstdio>
#include <thread>

bool fixed;
cudaStream_t one, other, blocking;
cudaEvent_t done;
__device__ int counter;
__constant__ int scale[2];

__global__ void fill(int* target) {
  target[threadIdx.x] = 1;  // @ default_stream threads managed_read graph_edges file_write
}
__global__ void copy(const int* source, int* target) {
  int value = source[threadIdx.x];  // @ default_stream threads graph_edges early_free no_wait relaunched pointer_table
  target[threadIdx.x] = value + 1;
}
__global__ void bump() { counter += 1; }  // @ variable
__global__ void scaled(int* target) { target[threadIdx.x] = scale[threadIdx.x % 2]; }
__global__ void total(int* sum) { atomicAdd(sum, 1); }  // @ managed_sum
__global__ void mark(int* target) { *target = 2; }      // @ early_use

__global__ void indirect(int** table) { table[0][threadIdx.x] = 1; }  // @ pointer_table

__global__ void early_trigger(int* target) {
  cudaTriggerProgrammaticLaunchCompletion();
  target[threadIdx.x] = 1;  // @ read_only no_wait chain_of_three
}
__global__ void middle(int* target) {
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
  target[threadIdx.x] = 3;
}
__global__ void idle() {}
__global__ void prefetch(const volatile int* weights, int* out) {
  int early = weights[threadIdx.x];  // @ chain_of_three
  cudaGridDependencySynchronize();
  out[threadIdx.x] = early;
}
__global__ void read_only(const int* __restrict__ source, int* __restrict__ target) {
  cudaGridDependencySynchronize();
  target[threadIdx.x] = source[threadIdx.x];  // @ read_only
}
__global__ void coherent(const volatile int* source, int* target) {
  cudaGridDependencySynchronize();
  target[threadIdx.x] = source[threadIdx.x];
}

template <class... Parameters, class... Arguments>
void dependent(void (*kernel)(Parameters...), Arguments... arguments) {
  cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {1, 32, 0, one, &overlap, 1};
  cudaLaunchKernelEx(&config, kernel, arguments...);
}

void order(cudaStream_t first, cudaStream_t second) {
  cudaEventRecord(done, first), cudaStreamWaitEvent(second, done);
}

int shown(const int* on_device) {
  int value;
  cudaDeviceSynchronize(), cudaMemcpy(&value, on_device, 4, cudaMemcpyDeviceToHost);
  return value;
}

int default_stream(int* x, int* y) {
  fill<<<1, 32>>>(x);
  copy<<<1, 32, 0, fixed ? blocking : one>>>(x, y);
  return shown(y);
}

int threads(int* x, int* y) {
  cudaStream_t stream = fixed ? cudaStreamLegacy : cudaStreamPerThread;
  std::thread([=] { fill<<<1, 32, 0, stream>>>(x); }).join();
  std::thread([=] { copy<<<1, 32, 0, cudaStreamPerThread>>>(x, y); }).join();
  return shown(y);
}

int cleared(int* x, int* y) {
  cudaMemset(x, 1, 128);  // @ cleared
  if (fixed) order(0, one);
  cudaMemcpyAsync(y, x, 128, cudaMemcpyDeviceToDevice, one);  // @ cleared
  return shown(y);
}

int variable(int*, int*) {
  bump<<<1, 1, 0, one>>>();
  if (fixed) order(one, other);
  bump<<<1, 1, 0, other>>>();
  return 0;
}

int constant(int* x, int* y) {
  void* address;
  cudaGetSymbolAddress(&address, scale);
  scaled<<<1, 32, 0, one>>>(y);  // @ constant
  if (fixed) order(one, other);
  cudaMemcpyAsync(address, x, 8, cudaMemcpyDeviceToDevice, other);  // @ constant
  return shown(y);
}

int pointer_table(int* x, int* y) {
  int **table, *half = fixed ? x + 32 : x + 31;
  cudaMalloc(&table, 8), cudaMemcpy(table, &half, 8, cudaMemcpyHostToDevice);
  indirect<<<1, 32, 0, one>>>(table);
  copy<<<1, 32, 0, other>>>(x, y);
  return 0;
}

int pinned_read(int* x, int*) {
  int* pinned;
  cudaMallocHost(&pinned, 128);
  cudaMemcpyAsync(pinned, x, 128, cudaMemcpyDeviceToHost, one);  // @ pinned_read
  cudaStreamSynchronize(fixed ? one : other);
  return pinned[5];  // @ pinned_read
}

int double_buffer(int* x, int*) {
  int* pinned;
  cudaMallocHost(&pinned, 2 << 16);
  cudaEvent_t copied[2];
  for (auto& each : copied) cudaEventCreate(&each);
  for (int step = 0; step < 4; ++step) {
    int* half = pinned + (step % 2 << 14);
    if (fixed) cudaEventSynchronize(copied[step % 2]);
    half[3] = step;                                              // @ double_buffer
    cudaMemcpyAsync(x, half, 128, cudaMemcpyHostToDevice, one);  // @ double_buffer
    cudaEventRecord(copied[step % 2], one);
  }
  return shown(x + 3);
}

int managed_read(int*, int*) {
  int* managed;
  cudaMallocManaged(&managed, 1 << 16);
  fill<<<1, 32>>>(managed);
  managed[10000] = 4;  // which the kernel leaves alone
  if (fixed) cudaDeviceSynchronize();
  return managed[7];  // @ managed_read
}

int managed_sum(int*, int*) {
  int* sum;
  cudaMallocManaged(&sum, 4), *sum = 0;
  total<<<2, 32>>>(sum);
  if (fixed) cudaStreamSynchronize(0);
  return *sum;  // @ managed_sum
}

int file_write(int*, int*) {
  int* pinned;
  cudaMallocHost(&pinned, 1 << 16);
  fill<<<1, 32, 0, one>>>(pinned);
  if (fixed) cudaStreamSynchronize(one);
  return fwrite(pinned, 4, 1 << 14, tmpfile());  // @ file_write
}

int early_use(int*, int*) {
  int* fresh;
  cudaMallocAsync((void**)&fresh, 128, one);  // @ early_use
  if (fixed) order(one, other);
  mark<<<1, 1, 0, other>>>(fresh);
  return shown(fresh);
}

int early_free(int*, int* y) {
  int* fresh;
  cudaMallocAsync((void**)&fresh, 128, one), cudaMemsetAsync(fresh, 0, 128, one), order(one, other);
  copy<<<1, 32, 0, other>>>(fresh, y);
  if (fixed) order(other, one);
  cudaFreeAsync(fresh, one);  // @ early_free
  return shown(y);
}

int graph_edges(int* x, int* y) {
  cudaGraph_t graph;
  cudaGraphExec_t instance;
  cudaGraphNode_t first, second;
  void* arguments[] = {&x, &y};
  cudaKernelNodeParams filling = {(void*)fill, 1, 32, 0, arguments}, copying = {(void*)copy, 1, 32, 0, arguments};
  cudaGraphCreate(&graph, 0);
  cudaGraphAddKernelNode(&second, graph, nullptr, 0, &copying);
  cudaGraphAddKernelNode(&first, graph, nullptr, 0, &filling);
  if (fixed) cudaGraphAddDependencies(graph, &first, &second, nullptr, 1);
  cudaGraphInstantiate(&instance, graph), cudaGraphLaunch(instance, one);
  return shown(y);
}

int relaunched(int* x, int* y) {
  cudaGraph_t graph;
  cudaGraphExec_t instance;
  cudaStreamBeginCapture(one, cudaStreamCaptureModeGlobal);
  cudaMemsetAsync(x, 1, 128, one);  // @ relaunched
  cudaStreamEndCapture(one, &graph);
  cudaGraphInstantiate(&instance, graph);
  cudaGraphLaunch(instance, one);
  cudaGraphLaunch(instance, other);  // An instance follows its own earlier launches.
  copy<<<1, 32, 0, fixed ? other : one>>>(x, y);
  return shown(y);
}

int no_wait(int* x, int* y) {
  early_trigger<<<1, 32, 0, one>>>(x);
  fixed ? dependent(coherent, x, y) : dependent(copy, x, y);
  return shown(y);
}

int read_only(int* x, int* y) {
  early_trigger<<<1, 32, 0, one>>>(x);
  fixed ? dependent(coherent, x, y) : dependent(read_only, x, y);
  return shown(y);
}

int chain_of_three(int* x, int* y) {
  early_trigger<<<1, 32, 0, one>>>(x);
  fixed ? dependent(middle, x + 32) : dependent(idle);
  dependent(prefetch, x, y);
  return shown(y);
}

int main(int count, char**) {
  fixed = count > 1;
  cudaStreamCreateWithFlags(&one, cudaStreamNonBlocking), cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking);
  cudaStreamCreate(&blocking), cudaEventCreate(&done);
  using Twin = int (*)(int*, int*);
  for (Twin twin : (Twin[]){default_stream, threads, cleared, variable, constant, pinned_read, double_buffer,
                            managed_read, managed_sum, file_write, early_use, early_free, graph_edges, relaunched,
                            no_wait, read_only, chain_of_three, pointer_table}) {
    int *x, *y;
    cudaMalloc(&x, 256), cudaMalloc(&y, 256), cudaMemset(x, 0, 256), cudaDeviceSynchronize();
    printf("%d ", twin(x, y));
    if (cudaError_t status = cudaDeviceSynchronize() ?: cudaGetLastError()) return puts(cudaGetErrorName(status));
  }
}
