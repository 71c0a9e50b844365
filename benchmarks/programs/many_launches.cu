// many_launches.py in C++, with a stream-ordered allocation and an event for each launch.
#include <cstdlib>

__global__ void advance(const float* source, float* target, int step) {
  int at = blockIdx.x * blockDim.x + threadIdx.x;
  target[at] = source[at] + (step >= 0);
}

int main(int count, char** arguments) {
  const int launches = atoi(arguments[1]);
  cudaStream_t streams[2];
  float *state, *fresh, last;
  for (auto& each : streams) cudaStreamCreateWithFlags(&each, cudaStreamNonBlocking);
  cudaMallocAsync(&state, 4096, streams[1]), cudaMemsetAsync(state, 0, 4096, streams[1]);
  for (int step = 0; step < launches; ++step, state = fresh) {
    cudaStream_t now = streams[step % 2];
    cudaEvent_t done;
    cudaEventCreate(&done), cudaEventRecord(done, streams[1 - step % 2]), cudaStreamWaitEvent(now, done);
    cudaMallocAsync(&fresh, 4096, now);
    advance<<<4, 256, 0, now>>>(state, fresh, count > 2 ? step : 0);
    cudaFreeAsync(state, now), cudaEventDestroy(done);
  }
  cudaDeviceSynchronize(), cudaMemcpy(&last, state, 4, cudaMemcpyDeviceToHost);
  return last != launches;
}
