// Each CTA reverses 256 numbers through shared memory. -D FIXED adds the barrier that it lacks.
__global__ void reverse(const float* in, float* out, int n) {
    __shared__ float tile[256];
    int at = blockIdx.x * 256 + threadIdx.x;
    tile[threadIdx.x] = at < n ? in[at] : 0;
#ifdef FIXED
    __syncthreads();
#endif
    if (at < n) out[at] = tile[255 - threadIdx.x];
}
