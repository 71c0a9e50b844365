"""The hyper-connection pre-norm GEMM, with the name and layouts of DeepGEMM."""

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
from unrace.kernels.hopper.parameters import is_aligned
from unrace.kernels.operators import opaque
from unrace.kernels.target import target_of
from unrace.model.errors import InputError

SPLIT_K = 64  # Splits begin at multiples of this.
MAX_GRID = 65535  # The limit of a grid's second and third dimensions, which count splits and columns.

_uses_pdl = False


def set_pdl(enabled: bool) -> None:
    """Turn programmatic dependent launch on or off for `tf32_hc_prenorm_gemm`, in the whole process."""
    global _uses_pdl
    _uses_pdl = bool(enabled)


def get_pdl() -> bool:
    return _uses_pdl


def tf32_hc_prenorm_gemm(
    a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, sqr_sum: torch.Tensor, num_splits: int | None = None
) -> None:
    """`d = a @ b.T` in TF32 and `sqr_sum = (a * a).sum(1)`, for BF16 a [M, K] and FP32 b [N, K].

    With `num_splits`, d is [splits, M, N] and sqr_sum [splits, M]: each split holds one range of K.
    """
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
    _prenorm_gemm(a, b, d, sqr_sum)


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


@opaque("tf32_hc_prenorm_gemm", mutates=("d", "sqr_sum"))
def _prenorm_gemm(a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, sqr_sum: torch.Tensor) -> None:
    target = target_of(a.device)
    require_distinct_elements("d", d)
    require_apart("d", d, a=a, b=b, sqr_sum=sqr_sum)
    require_apart("sqr_sum", sqr_sum, a=a, b=b)
    if a.numel() == 0:
        d.zero_()
        sqr_sum.zero_()
        return
    if d.ndim == 2:
        d = d[None]
    if target.is_tuned and a.shape[1] % SPLIT_K == 0 and is_aligned(a, b):
        prenorm.run(a, b, d, sqr_sum, target.sm_count, _uses_pdl)
    else:
        portable.load("prenorm").run(a, b, d, sqr_sum, SPLIT_K, _uses_pdl and target.capability >= 90)
