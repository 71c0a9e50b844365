"""Triton's own C launcher and cubin, as a library that keeps compiled kernels calls them."""

import torch
import triton
import triton.language as tl
from triton.backends.nvidia.driver import CudaLauncher, CudaUtils


@triton.jit
def double(values):
    at = values + tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(at, 2 * tl.load(at))


kernel = triton.compile(source := triton.compiler.ASTSource(double, {"values": "*fp32"}))
_, function, *_ = CudaUtils().load_binary(kernel.name, kernel.asm["cubin"], kernel.metadata.shared, 0)
values = torch.ones(256, device="cuda")
CudaLauncher(source, kernel.metadata)(2, 1, 1, 0, function, kernel.packed_metadata, None, None, None, values)
print(values.sum().item())
