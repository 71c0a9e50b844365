// Decoupled look-back: each tile packs a status beside its sum, and a warp reads a window of earlier tiles.
enum : unsigned { EMPTY, OWN_SUM, PREFIX };

__device__ void post(unsigned long long* word, unsigned status, float sum) {
  const unsigned long long packed = (unsigned long long)__float_as_uint(sum) << 32 | status;
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(word), "l"(packed) : "memory");
}

extern "C" __global__ void scan(const float* in, unsigned long long* tiles, float* out) {
  __shared__ float before;
  const int t = threadIdx.x, tile = blockIdx.x;
  const float own = in[tile];
  if (t == 0) post(tiles + tile, tile ? OWN_SUM : PREFIX, own);
  if (t < 32) {
    float sum = 0;
    for (int last = tile - 1; last >= 0; last -= 32) {
      unsigned long long word = PREFIX;
      do {
        if (last >= t)
          asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(tiles + last - t) : "memory");
      } while (__any_sync(~0u, (unsigned)word == EMPTY));
      const unsigned prefixes = __ballot_sync(~0u, (unsigned)word == PREFIX);
      float part = !prefixes || t < __ffs(prefixes) ? __uint_as_float(word >> 32) : 0;
      for (int step = 16; step; step /= 2) part += __shfl_xor_sync(~0u, part, step);
      sum += part;
      if (prefixes) break;
    }
    if (t == 0 && tile) post(tiles + tile, PREFIX, sum + own);
    if (t == 0) before = sum;
  }
#ifdef FIXED
  __syncthreads();
#endif
  out[tile * blockDim.x + t] = before;
}
