"""Plans `matmul` and the block-scale GEMM for Hopper."""

from collections.abc import Callable, Mapping

import torch

from unrace.kernels.hopper import gemm_choice, persistent, swapped
from unrace.kernels.hopper.gemm_costs import Product
from unrace.kernels.hopper.launching import starter
from unrace.kernels.hopper.operands import Matrix, aligned_pitch
from unrace.kernels.hopper.parameters import Parameter, Pointer


def multiply(
    a: Matrix,
    b: Matrix,
    scales: Mapping[str, Parameter],
    dtype: torch.dtype,
    device: torch.device,
    sm_count: int,
) -> Callable[..., torch.Tensor]:
    """A function that takes the tensors of a, b and any scales, and returns a b^T in a 16-bit type."""
    m, n, d, is_fp16 = a.rows, b.rows, 2 + len(scales), dtype == torch.float16
    segment_blocks = gemm_choice.segment_blocks(n, a.k_blocks, bool(scales))
    layouts = a.layout, b.layout, a.misalignment, b.misalignment
    product = Product(m, n, a.k_blocks, segment_blocks, bool(scales), *layouts)
    plan, pitch = gemm_choice.choose(product, sm_count), n
    if isinstance(plan, swapped.Plan):
        call = swapped.call(plan, a, b, scales, d, is_fp16, segment_blocks)
    else:
        pitch = aligned_pitch(n, 2)
        output, group = Matrix(Pointer(d), 2, m, n, pitch, "K_MAJOR"), persistent.Group(a, b)
        call = persistent.rounded(plan, group, scales, output, is_fp16, segment_blocks, sm_count)
    start, pattern = starter([call], device), torch.empty(0, dtype=dtype, device=device)

    def run(*tensors: torch.Tensor) -> torch.Tensor:
        result = pattern.new_empty(m, pitch)
        start(*tensors, result)
        return result if pitch == n else result[:, :n].clone(memory_format=torch.contiguous_format)

    return run
