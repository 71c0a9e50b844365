"""`matmul`: the product of two FP16 or BF16 matrices."""

from collections.abc import Callable
from functools import partial

import torch

from unrace.kernels import portable
from unrace.kernels.arguments import HALVES, require_one_device, require_tensor
from unrace.kernels.hopper.copying import after_copies, readable
from unrace.kernels.hopper.gemm import planning
from unrace.kernels.operators import operation
from unrace.kernels.target import Target, target_of


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b` for a [M, K] and b [K, N] of any strides, summed in FP32 and rounded once.

    A row of the result has the same bits whatever other rows `a` has.
    """
    return _matmul((a, b), ())


def reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.double() @ b.double()


def _require_operands(a: torch.Tensor, b: torch.Tensor) -> None:
    require_tensor("a", a, HALVES, ("M", "K"))
    require_tensor("b", b, a.dtype, (a.shape[1], "N"))
    require_one_device(a=a, b=b)


def _empty_result(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.new_empty((a.shape[0], b.shape[1]))


@operation("matmul", require=_require_operands, fake=_empty_result)
def _matmul(a: torch.Tensor, b: torch.Tensor) -> Callable[..., torch.Tensor]:
    target = target_of(a.device)
    if a.numel() == 0 or b.numel() == 0:
        return lambda a, b: _empty_result(a, b).zero_()
    if not target.is_tuned:
        return partial(_run_portable, target)
    (left, copy_a), (right, copy_b) = readable(a, 0), readable(b.T, 1)
    run = planning.multiply(left, right, {}, a.dtype, a.device, target.sm_count)
    return after_copies(run, copy_a, copy_b, a.dtype, a.device)


def _run_portable(target: Target, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    d = _empty_result(a, b)
    portable.load("gemm").half_gemm(a, b.T, None, d, target)
    return d
