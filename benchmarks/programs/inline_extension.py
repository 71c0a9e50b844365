"""A torch extension in CUDA C++, through `load_inline`, for `unrace run`. Needs a CUDA build of torch.

With `racy`, a tensor is cleared while the extension's kernel may still read it.
"""

import sys

import torch
from torch.utils.cpp_extension import load_inline

KERNELS = r"""
__global__ void reverse_rows(const float* in, float* out) {
  __shared__ float row[64];
  row[threadIdx.x] = in[64 * blockIdx.x + threadIdx.x];
  __syncthreads();
  out[64 * blockIdx.x + threadIdx.x] = row[63 - threadIdx.x];
}
void start(const float* in, float* out, int rows, cudaStream_t stream) {
  reverse_rows<<<rows, 64, 0, stream>>>(in, out);
}
"""
HOST = r"""
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
void start(const float* in, float* out, int rows, cudaStream_t stream);
at::Tensor flipped(const at::Tensor& given) {
  TORCH_CHECK(given.is_cuda(), "needs a CUDA tensor");
  const c10::cuda::CUDAGuard guard(given.device());
  const auto in = given.contiguous();
  auto out = at::empty_like(in);
  start(in.data_ptr<float>(), out.data_ptr<float>(), in.size(0), c10::cuda::getCurrentCUDAStream());
  return out;
}
at::Tensor reversed(const at::Tensor& given) {
  return flipped(given).add_(given.max().item<float>()) * 2;
}
TORCH_LIBRARY(inline_extension, library) {
  library.def("on_any_device", reversed);
  library.def("on_cuda(Tensor given) -> Tensor");
  library.impl("on_cuda", c10::DispatchKey::CUDA, reversed);
}
"""

module = load_inline(
    "inline_extension",
    "#include <torch/extension.h>" + HOST,
    KERNELS,
    functions=["flipped", "reversed"],
    no_implicit_headers=True,
)
operators, given = torch.ops.inline_extension, torch.arange(256.0, device="cuda").view(64, 4).T
expected, side = (given.flip(1) + 255) * 2, torch.cuda.Stream()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    for function in (module.reversed, operators.on_any_device, operators.on_cuda):
        result = function(given)
        print(result.device, torch.equal(result, expected))

rows, graph = given.contiguous(), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    twice = module.flipped(module.flipped(rows + 1) * 2)
rows.neg_()
graph.replay()
print(twice.device, torch.equal(twice, (rows + 1) * 2))

with torch.cuda.stream(side):
    kept = module.flipped(rows)
if "racy" not in sys.argv:
    torch.cuda.current_stream().wait_stream(side)
rows.zero_()
