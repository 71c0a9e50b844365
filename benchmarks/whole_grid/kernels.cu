// Ordinary kernels whose CTAs differ from one another, or whose loops never repeat a state soon.

// A border test falls on other lanes in each CTA, and guards a read of a shared table.
extern "C" __global__ void convolution(const float* image, const float* weights, float* out, int side) {
  __shared__ volatile int offsets[128];
  __shared__ float patch[128];
  const int t = threadIdx.x, pixel = blockIdx.x * 128 + t;
  offsets[t] = t / 8 * side + t % 8;
  __syncthreads();
  float sum = 0;
#pragma unroll 1
  for (int tap = 0; tap < 64; ++tap) {
    const bool is_inside = pixel % side + tap % 8 < side && pixel / side % side + tap / 8 < side;
    patch[t] = is_inside ? image[pixel + offsets[tap]] : 0;
    __syncthreads();
    sum += patch[t ^ 64] * weights[tap];
    __syncthreads();
  }
  out[pixel] = sum;
}

// Each CTA makes one more trip than the one before.
extern "C" __global__ void causal_loop(const float* in, float* out) {
  __shared__ float tile[128];
  const int t = threadIdx.x;
  float sum = 0;
#pragma unroll 1
  for (int block = 0; block <= blockIdx.x; ++block) {
    tile[t] = in[block * 128 + t];
    __syncthreads();
    sum += tile[127 - t];
    __syncthreads();
  }
  out[blockIdx.x * 128 + t] = sum;
}

extern "C" __global__ void reduction(const float* in, float* out, unsigned n) {
  __shared__ float partial[256];
  const unsigned t = threadIdx.x, i = blockIdx.x * 256 + t;
  partial[t] = i < n ? in[i] : 0;
  for (int half = 128; half; half /= 2) {
    __syncthreads();
    if (t < half) partial[t] += partial[t + half];
  }
  if (t == 0) out[blockIdx.x] = partial[0];
}

extern "C" __global__ void rotating_index(const float* in, float* out, int trips) {
  __shared__ float ring[4099];
  const int t = threadIdx.x;
  float sum = 0;
#pragma unroll 1
  for (int trip = 0; trip < trips; ++trip) {
    ring[(t + trip) % 4099] = in[t];
    __syncthreads();
    sum += ring[(127 - t + trip) % 4099];
    __syncthreads();
  }
  out[blockIdx.x * 128 + t] = sum;
}
