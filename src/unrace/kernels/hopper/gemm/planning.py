"""Plans `matmul` and the block-scale GEMM for Hopper."""

from collections.abc import Callable, Mapping

import torch

from unrace.kernels.hopper import copying
from unrace.kernels.hopper.gemm import choice, persistent, swapped
from unrace.kernels.hopper.gemm.costs import Product
from unrace.kernels.hopper.launching import Start, starter
from unrace.kernels.hopper.operands import Matrix, line_pitch
from unrace.kernels.hopper.parameters import Parameter, Pointer
from unrace.kernels.hopper.results import allocator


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
    segment_blocks = choice.segment_blocks(n, a.k_blocks, bool(scales))
    layouts = a.layout, b.layout, a.misalignment, b.misalignment
    product = Product(m, n, a.k_blocks, segment_blocks, bool(scales), *layouts)
    plan, allocate = choice.choose(product, sm_count), allocator((m, n), dtype, device)
    if isinstance(plan, swapped.Plan):
        call = swapped.call(plan, a, b, scales, d, is_fp16, segment_blocks)
        return _into_new(allocate, starter([call], device))
    if plan.splits > 1:
        calls, sums = persistent.split(plan, a, b, d, is_fp16, segment_blocks, sm_count)
        start, room = starter(calls, device), allocator((sums,), torch.float32, device)
        return _into_new(allocate, lambda a, b, result: start(a, b, result, room()))
    output = Matrix(Pointer(d), 2, m, n, line_pitch(n, 2) if n % 8 else n, "K_MAJOR")
    start = starter(
        [persistent.rounded(plan, a, b, scales, output, is_fp16, segment_blocks, sm_count)], device
    )
    if output.pitch == n:
        return _into_new(allocate, start)
    run = _into_new(allocator((m, output.pitch), dtype, device), start)
    close_gaps = copying.copier([copying.Copy(m, n, (output.pitch, 1), n)], dtype, device)
    return lambda *tensors: close_gaps(run(*tensors))[0]


def _into_new(allocate: Callable[[], torch.Tensor], start: Start) -> Callable[..., torch.Tensor]:
    def run(*tensors: torch.Tensor) -> torch.Tensor:
        start(*tensors, result := allocate())
        return result

    return run
