// Prints what CUDA's calls answer. documented_calls.txt holds what an H200 printed.
#include <cuda.h>

#include <cstdio>
#include <vector>

#define SHOW(call) printf("%s: %d\n", #call, (int)(call))
#define DRIVER(name) driver<decltype(&name)>(#name)

template <class Function>
Function driver(const char* name) {
  void* found;
  cudaGetDriverEntryPointByVersion(name, &found, 13000, cudaEnableDefault, nullptr);
  return (Function)found;
}

__global__ void add(int* values, int amount) { values[threadIdx.x] += amount; }
__global__ void count_down(int* left, cudaGraphConditionalHandle more) { cudaGraphSetConditional(more, --*left > 2); }
__global__ void choose(cudaGraphConditionalHandle which, int value) { cudaGraphSetConditional(which, value); }

cudaStream_t stream, other;
cudaEvent_t event, later;
cudaGraph_t graph;
cudaGraphExec_t instance;
int* x;

int at(const int* place) {
  int value = -1;
  cudaDeviceSynchronize(), cudaMemcpy(&value, place, 4, cudaMemcpyDeviceToHost);
  return value;
}

int launched() {
  cudaMemsetAsync(x, 0, 4, stream), cudaGraphLaunch(instance, stream);
  return at(x);
}

template <class Calls>
int captured(Calls calls, cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal) {
  cudaStreamBeginCapture(stream, mode);
  add<<<1, 1, 0, stream>>>(x, 1);
  int status = calls(), end = cudaStreamEndCapture(stream, &graph);
  cudaGetLastError();
  return 1000 * status + end;
}

int fork_other() { return cudaEventRecord(event, stream), cudaStreamWaitEvent(other, event); }
int add_on_other() { return add<<<1, 1, 0, other>>>(x + 1, 1), 0; }
int join_other() { return cudaEventRecord(event, other), cudaStreamWaitEvent(stream, event); }

void captures() {
  void* p;
  int value;
  SHOW(captured([&] { return cudaMalloc(&p, 4); }));
  SHOW(captured([&] { return cudaMalloc(&p, 4); }, cudaStreamCaptureModeRelaxed));
  SHOW(captured([&] { return cudaMallocHost(&p, 4); }));
  SHOW(captured([&] { return cudaStreamSynchronize(stream); }));
  SHOW(captured([&] { return cudaStreamSynchronize(other); }));
  SHOW(captured([&] { return cudaStreamQuery(other); }));
  SHOW(captured([&] { return cudaEventQuery(later); }));
  SHOW(captured([&] { return cudaDeviceSynchronize(); }));
  SHOW(captured([&] { return cudaDeviceSynchronize(); }, cudaStreamCaptureModeRelaxed));
  SHOW(captured([&] { return cudaMemcpy(&value, x, 4, cudaMemcpyDeviceToHost); }));
  SHOW(captured([&] { return cudaMemsetAsync(x, 0, 4, 0); }));
  SHOW(captured([&] { return cudaEventRecord(event, stream), cudaEventSynchronize(event); }));
  SHOW(captured([&] { return cudaStreamWaitEvent(stream, later); }));
  SHOW(captured([&] { return cudaMalloc(&p, 4), cudaMemsetAsync(x, 0, 4, stream); }));
  SHOW(captured([&] { return fork_other(); }));
  SHOW(captured([&] { return fork_other() + add_on_other(); }));
  SHOW(captured([&] { return fork_other() + add_on_other() + join_other(); }));
  size_t nodes, edges;
  SHOW((cudaGraphGetNodes(graph, nullptr, &nodes), nodes));
  SHOW((cudaGraphGetEdges(graph, nullptr, nullptr, nullptr, &edges), edges));
  SHOW(cudaStreamEndCapture(stream, &graph));
}

void updates() {
  captured([] { return 0; }), cudaGraphInstantiate(&instance, graph);
  cudaGraphNode_t node;
  cudaKernelNodeParams parameters;
  size_t count = 1;
  int five = 5;
  cudaGraphGetNodes(graph, &node, &count), cudaGraphKernelNodeGetParams(node, &parameters);
  SHOW(*(int*)parameters.kernelParams[1]);
  void* arguments[] = {parameters.kernelParams[0], &five};
  parameters.kernelParams = arguments;
  SHOW((cudaGraphKernelNodeSetParams(node, &parameters), launched()));
  cudaGraphExecUpdateResultInfo outcome;
  SHOW((cudaGraphExecUpdate(instance, graph, &outcome), launched()));
  SHOW((cudaGraphNodeSetEnabled(instance, node, 0), launched()));
  cudaGraph_t child = graph;
  captured([] { return cudaMemsetAsync(x + 1, 0, 4, stream); });
  SHOW(cudaGraphExecUpdate(instance, graph, &outcome));
  SHOW(outcome.result);
  cudaGraphNode_t last[2];
  cudaGraphGetNodes(graph, last, &(count = 2)), cudaGraphAddChildGraphNode(&node, graph, last, 2, child);
  SHOW((cudaGraphInstantiate(&instance, graph), launched()));
}

void conditional(cudaGraphConditionalNodeType type, unsigned bodies, int value) {
  cudaGraphConditionalHandle handle;
  cudaGraphNode_t first, node;
  cudaGraphCreate(&graph, 0), cudaGraphConditionalHandleCreate(&handle, graph, 1, cudaGraphCondAssignDefault);
  void* arguments[] = {&handle, &value};
  cudaKernelNodeParams choosing = {(void*)choose, 1, 1, 0, arguments};
  cudaGraphAddKernelNode(&first, graph, nullptr, 0, &choosing);
  cudaGraphNodeParams parameters = {cudaGraphNodeTypeConditional};
  parameters.conditional = {handle, type, bodies};
  cudaGraphAddNode(&node, graph, &first, nullptr, 1, &parameters);
  for (unsigned body = 0; body < bodies; ++body) {
    cudaStreamBeginCaptureToGraph(stream, parameters.conditional.phGraph_out[body], nullptr, nullptr, 0,
                                  cudaStreamCaptureModeGlobal);
    add<<<1, 1, 0, stream>>>(x, 10 + body);
    if (type == cudaGraphCondTypeWhile) count_down<<<1, 1, 0, stream>>>(x + 1, handle);
    cudaStreamEndCapture(stream, nullptr);
  }
  int left = 5;
  cudaMemcpy(x + 1, &left, 4, cudaMemcpyHostToDevice), cudaGraphInstantiate(&instance, graph);
  printf("conditional of type %d on %d: %d\n", type, value, launched());
}

void pools() {
  cudaMemPool_t pool;
  int* p;
  uint64_t used;
  cudaDeviceGetDefaultMemPool(&pool, 0), cudaMallocAsync(&p, 1024, stream), cudaStreamSynchronize(stream);
  SHOW((cudaMemPoolGetAttribute(pool, cudaMemPoolAttrUsedMemCurrent, &used), used));
  cudaFreeAsync(p, stream), cudaStreamSynchronize(stream);
  SHOW((cudaMemPoolGetAttribute(pool, cudaMemPoolAttrUsedMemCurrent, &used), used));
  SHOW(captured([&] {
    cudaMallocAsync(&p, 4, stream), cudaMemcpyAsync(p, x, 4, cudaMemcpyDefault, stream);
    add<<<1, 1, 0, stream>>>(p, 6);
    return cudaMemcpyAsync(x, p, 4, cudaMemcpyDefault, stream), cudaFreeAsync(p, stream);
  }));
  SHOW((cudaGraphInstantiate(&instance, graph), launched() + launched()));
}

void slices() {
  std::vector<int> host(4 * 3 * 2), back(host.size());
  for (size_t i = 0; i < host.size(); ++i) host[i] = i;
  cudaPitchedPtr volume;
  cudaMalloc3D(&volume, {16, 3, 2}), cudaMemset3D(volume, 1, {16, 3, 2});
  cudaMemcpy3DParms copy = {nullptr, {4, 1, 0}, {host.data(), 16, 4, 3}, nullptr, {0, 0, 0}, volume, {8, 2, 2}};
  copy.kind = cudaMemcpyDefault;
  SHOW(cudaMemcpy3D(&copy));
  cudaMemcpy2D(back.data(), 16, volume.ptr, volume.pitch, 16, 6, cudaMemcpyDeviceToHost);
  for (int value : back) printf("%d ", value);
  copy.extent.width = 16;
  SHOW(cudaMemcpy3D(&copy));
}

void mappings() {
  CUmemAllocationProp kind = {CU_MEM_ALLOCATION_TYPE_PINNED, {}, {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  CUmemAccessDesc access = {kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle pieces[2];
  CUdeviceptr start;
  size_t size;
  DRIVER(cuMemGetAllocationGranularity)(&size, &kind, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  SHOW(DRIVER(cuMemCreate)(pieces, size - 1, &kind, 0));
  DRIVER(cuMemAddressReserve)(&start, 3 * size, 0, 0, 0);
  for (int i : {0, 1}) {
    DRIVER(cuMemCreate)(pieces + i, size, &kind, 0), DRIVER(cuMemMap)(start + i * size, size, 0, pieces[i], 0);
    SHOW(DRIVER(cuMemSetAccess)(start + i * size, size, &access, 1));
  }
  int* seam = (int*)(start + size);
  cudaMemset(seam - 16, 0, 128), add<<<1, 32>>>(seam - 16, 7);
  SHOW(at(seam - 1) + at(seam));
  DRIVER(cuMemUnmap)(start + size, size), DRIVER(cuMemMap)(start + 2 * size, size, 0, pieces[1], 0);
  DRIVER(cuMemSetAccess)(start + 2 * size, size, &access, 1);
  SHOW(at((int*)(start + 2 * size)));
  SHOW(DRIVER(cuMemAddressFree)(start, 3 * size));
}

void odds_and_ends() {
  float time;
  int value, *pinned;
  cudaEvent_t unused, untimed;
  cudaEventCreate(&unused), cudaEventCreateWithFlags(&untimed, cudaEventDisableTiming);
  cudaEventRecord(untimed), cudaDeviceSynchronize();
  SHOW(cudaEventElapsedTime(&time, later, unused));
  SHOW(cudaEventElapsedTime(&time, later, untimed));
  cudaStream_t urgent;
  SHOW((cudaStreamCreateWithPriority(&urgent, 0, -99), cudaStreamGetPriority(urgent, &value), value));
  cudaMallocHost(&pinned, 4);
  SHOW(cudaFree(pinned));
  SHOW(cudaFreeHost(x));
  std::vector<char> plain(1 << 14, 3);
  SHOW(cudaHostRegister(plain.data(), plain.size(), 0));
  SHOW(cudaHostRegister(plain.data(), plain.size(), 0));
  SHOW(cudaHostUnregister(plain.data()));
  SHOW(cudaHostUnregister(plain.data()));
  cudaLaunchHostFunc(stream, [](void* seen) { *(int*)seen = 42; }, &value), cudaStreamSynchronize(stream);
  SHOW(value);
  for (int status : {0, 1, 2, 101, 400, 801, 900}) puts(cudaGetErrorString((cudaError_t)status));
  for (int status : {2, 712, 901, 904, 906, 907, 910}) puts(cudaGetErrorName((cudaError_t)status));
}

int main() {
  setvbuf(stdout, nullptr, _IOLBF, 0);
  cudaStreamCreate(&stream), cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking);
  cudaEventCreate(&event), cudaEventCreate(&later), cudaEventRecord(later, other);
  cudaMalloc(&x, 256), cudaMemset(x, 0, 256), add<<<1, 1>>>(x, 0), cudaDeviceSynchronize();
  updates();
  conditional(cudaGraphCondTypeIf, 1, 0), conditional(cudaGraphCondTypeIf, 2, 0);
  conditional(cudaGraphCondTypeSwitch, 3, 2), conditional(cudaGraphCondTypeWhile, 1, 1);
  pools(), slices(), mappings(), odds_and_ends(), captures();
}
