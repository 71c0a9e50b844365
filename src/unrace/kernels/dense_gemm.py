"""`matmul`: the product of two FP16 or BF16 matrices."""

import torch

from unrace.kernels import portable
from unrace.kernels.arguments import HALVES, require_one_device, require_tensor
from unrace.kernels.hopper import gemm
from unrace.kernels.operators import opaque
from unrace.kernels.target import target_of


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b` for a [M, K] and b [K, N] of any strides, summed in FP32 and rounded once.

    A row of the result has the same bits whatever other rows `a` has.
    """
    require_tensor("a", a, HALVES, ("M", "K"))
    require_tensor("b", b, a.dtype, (a.shape[1], "N"))
    require_one_device(a=a, b=b)
    return _matmul(a, b)


def reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.double() @ b.double()


def _empty_result(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.new_empty((a.shape[0], b.shape[1]))


@opaque("matmul", fake=_empty_result)
def _matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    target = target_of(a.device)
    if a.numel() == 0 or b.numel() == 0:
        return _empty_result(a, b).zero_()
    if target.is_tuned:
        right = gemm.Operand([b.T], "K_MAJOR" if b.stride(0) == 1 else "MN_MAJOR")
        return gemm.multiply(gemm.Operand([a], "K_MAJOR"), right, a.dtype, target.sm_count)
    d = _empty_result(a, b)
    portable.load("gemm").half_gemm(a, b.T, None, d, target)
    return d
