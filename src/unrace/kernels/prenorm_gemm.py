"""The hyper-connection pre-norm GEMM, with the name and layouts of DeepGEMM."""

from collections.abc import Callable
from functools import partial

import torch

from unrace.kernels import portable
from unrace.kernels.arguments import (
    ceil_div,
    require_apart,
    require_distinct_elements,
    require_one_device,
    require_rows,
    require_tensor,
)
from unrace.kernels.hopper import prenorm
from unrace.kernels.hopper.launching import starter
from unrace.kernels.hopper.operands import is_aligned
from unrace.kernels.operators import forget_plans, operation
from unrace.kernels.target import target_of
from unrace.model.errors import InputError

SPLIT_K = 64  # Splits begin at multiples of this.
MAX_GRID = 65535  # The limit of a grid's second and third dimensions, which count splits and columns.

_uses_pdl = False


def set_pdl(enabled: bool) -> None:
    """Turn programmatic dependent launch on or off for `tf32_hc_prenorm_gemm`, in the whole process."""
    global _uses_pdl
    if _uses_pdl != bool(enabled):
        _uses_pdl = bool(enabled)
        forget_plans()


def get_pdl() -> bool:
    return _uses_pdl


def tf32_hc_prenorm_gemm(
    a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, sqr_sum: torch.Tensor, num_splits: int | None = None
) -> None:
    """`d = a @ b.T` in TF32 and `sqr_sum = (a * a).sum(1)`, for BF16 a [M, K] and FP32 b [N, K].

    With `num_splits`, d is [splits, M, N] and sqr_sum [splits, M]: each split holds one range of K.
    """
    _prenorm_gemm((a, b, d, sqr_sum), (num_splits,))


def reference(
    a: torch.Tensor, b: torch.Tensor, num_splits: int | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """d and sqr_sum in FP64. The first splits take one more block of K each, if the blocks do not divide."""
    if num_splits is None:
        return a.double() @ b.double().T, a.double().square().sum(1)
    each, spare = divmod(ceil_div(a.shape[1], SPLIT_K), num_splits)
    cuts = [SPLIT_K * (split * each + min(split, spare)) for split in range(1, num_splits)]
    products, squares = zip(*map(reference, a.tensor_split(cuts, 1), b.tensor_split(cuts, 1)), strict=True)
    return torch.stack(products), torch.stack(squares)


def _require_operands(
    a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, sqr_sum: torch.Tensor, num_splits: int | None
) -> None:
    if num_splits is not None and not (isinstance(num_splits, int) and 1 <= num_splits <= MAX_GRID):
        raise InputError(f"num_splits must be None or an integer from 1 to {MAX_GRID}, not {num_splits!r}")
    splits = () if num_splits is None else (num_splits,)
    require_tensor("a", a, torch.bfloat16, ("M", "K"))
    require_tensor("b", b, torch.float32, ("N", a.shape[1]))
    if not 1 <= b.shape[0] <= MAX_GRID:
        raise InputError(f"b must have from 1 to {MAX_GRID} rows, not {b.shape[0]}")
    require_tensor("d", d, torch.float32, (*splits, a.shape[0], b.shape[0]))
    require_tensor("sqr_sum", sqr_sum, torch.float32, (*splits, a.shape[0]), contiguous=True)
    for name, tensor in (("a", a), ("b", b), ("d", d)):
        require_rows(name, tensor)
    require_one_device(a=a, b=b, d=d, sqr_sum=sqr_sum)


def _no_result(
    a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, sqr_sum: torch.Tensor, num_splits: int | None
) -> None:
    pass


def _require_outputs_apart(a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, sqr_sum: torch.Tensor) -> None:
    require_apart("d", d, a=a, b=b, sqr_sum=sqr_sum)
    require_apart("sqr_sum", sqr_sum, a=a, b=b)


@operation("tf32_hc_prenorm_gemm", require=_require_operands, fake=_no_result, mutates=("d", "sqr_sum"))
def _prenorm_gemm(
    a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, sqr_sum: torch.Tensor, num_splits: int | None
) -> Callable[..., None]:
    target = target_of(a.device)
    require_distinct_elements("d", d)
    _require_outputs_apart(a, b, d, sqr_sum)
    if a.numel() == 0:
        return _write_zeros
    if target.is_tuned and a.shape[1] % SPLIT_K == 0 and is_aligned(a, b):
        call = prenorm.call(a, b, d if num_splits else d[None], target.sm_count, _uses_pdl)
        return starter([call], a.device, _require_outputs_apart)
    return partial(_run_portable, _uses_pdl and target.capability >= 90)


def _write_zeros(a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, sqr_sum: torch.Tensor) -> None:
    d.detach().zero_()
    sqr_sum.detach().zero_()


def _run_portable(
    is_dependent: bool, a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, sqr_sum: torch.Tensor
) -> None:
    _require_outputs_apart(a, b, d, sqr_sum)
    portable.load("prenorm").run(a, b, d if d.ndim == 3 else d[None], sqr_sum, SPLIT_K, is_dependent)
