"""An extension behind TVM-FFI, as FlashInfer's are. With `racy`, a freed tensor is reused in flight."""

import sys

import torch
import tvm_ffi.cpp

SOURCE = r"""
__global__ void reverse_rows(const float* in, float* out) {
  __shared__ float row[64];
  row[threadIdx.x] = in[64 * blockIdx.x + threadIdx.x];
  __syncthreads();
  out[64 * blockIdx.x + threadIdx.x] = row[63 - threadIdx.x];
}
tvm::ffi::Tensor reversed(tvm::ffi::TensorView in) {
  TVM_FFI_ICHECK(in.device().device_type == kDLCUDA) << "needs a CUDA tensor";
  auto out = tvm::ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, in.shape(), in.dtype(), in.device());
  auto stream = (cudaStream_t)TVMFFIEnvGetStream(kDLCUDA, in.device().device_id);
  reverse_rows<<<in.size(0), 64, 0, stream>>>((float*)in.data_ptr(), (float*)out.data_ptr());
  return out;
}
"""
reverse = tvm_ffi.cpp.load_inline("reverse", cuda_sources=SOURCE, functions=["reversed"]).reversed
given, graph = torch.arange(256.0, device="cuda").view(4, 64), torch.cuda.CUDAGraph()
print(reverse(given[1:]).device, torch.equal(reverse(given), given.flip(1)))

with torch.cuda.graph(graph):
    twice = reverse(reverse(given + 1) * 2)
given.neg_()
graph.replay()
print(torch.equal(twice, (given + 1) * 2))

try:
    reverse(given.cpu())
except RuntimeError as error:
    print("needs a CUDA tensor" in str(error))

rows = torch.zeros(4, 64, device="cuda")
torch.cuda.synchronize()
with torch.cuda.stream(side := torch.cuda.Stream()):
    kept = reverse(rows)
if "racy" not in sys.argv:
    rows.record_stream(side)
del rows
torch.ones(200, device="cuda")
