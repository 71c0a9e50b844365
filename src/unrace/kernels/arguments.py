"""Checks of the operations' arguments. Each failure names the argument and what it should have been."""

from collections.abc import Sequence

import torch

from unrace.model.errors import InputError

HALVES = (torch.float16, torch.bfloat16)
FP8 = torch.float8_e4m3fn
# Coordinates are 32-bit, and a tile may hang over the edge. Offsets, their products, are 64-bit.
MAX_EXTENT = 2**31 - 2**16


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def require_tensor(
    name: str,
    tensor: object,
    dtype: torch.dtype | tuple[torch.dtype, ...],
    shape: Sequence[int | str] | None,
    *,
    contiguous: bool = False,
) -> None:
    """A string in `shape` names a dimension of any size. With no `shape`, any will do."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        kind = tensor.layout if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        raise InputError(f"{name} must be a dense torch.Tensor, not {kind}")
    dtypes = dtype if isinstance(dtype, tuple) else (dtype,)
    if tensor.dtype not in dtypes:
        raise InputError(f"{name} must be {' or '.join(str(each) for each in dtypes)}, not {tensor.dtype}")
    if shape is not None:
        _require_shape(name, tensor, shape)
    if contiguous and not tensor.is_contiguous():
        raise InputError(f"{name} must be contiguous, but has strides {tensor.stride()}")


def _require_shape(name: str, tensor: torch.Tensor, shape: Sequence[int | str]) -> None:
    if tensor.ndim != len(shape) or any(
        not isinstance(wanted, str) and wanted != size
        for wanted, size in zip(shape, tensor.shape, strict=True)
    ):
        raise InputError(f"{name} must have shape [{', '.join(map(str, shape))}], not {list(tensor.shape)}")
    if any(size > MAX_EXTENT for size in tensor.shape):
        raise InputError(f"{name} has shape {list(tensor.shape)}; no dimension may exceed {MAX_EXTENT}")


def require_rows(name: str, tensor: torch.Tensor) -> None:
    if tensor.shape[-1] > 1 and tensor.stride(-1) != 1 and tensor.numel() > 0:
        raise InputError(
            f"{name} must have stride 1 in its last dimension, but has strides {tensor.stride()}"
        )


def require_distinct_elements(name: str, tensor: torch.Tensor) -> None:
    """Threads would race on an output whose elements share memory, as those of an expanded tensor do."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach and tensor.numel() > 0:
            raise InputError(f"{name} has elements that share memory: its strides are {tensor.stride()}")
        reach += stride * (size - 1)


def require_apart(name: str, output: torch.Tensor, **others: torch.Tensor | None) -> None:
    """Refuses contiguous tensors that overlap. Strided views may interleave, and are taken on trust."""
    for other_name, other in others.items():
        if other is not None and torch._C._is_alias_of(output, other) and _overlap(output, other):
            raise InputError(f"{name} overlaps {other_name} in memory")


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not (first.is_contiguous() and second.is_contiguous()):
        return False
    starts = first.data_ptr(), second.data_ptr()
    return max(starts) < min(starts[0] + first.nbytes, starts[1] + second.nbytes)


def require_one_device(**tensors: torch.Tensor | None) -> None:
    given = [(name, tensor.device) for name, tensor in tensors.items() if tensor is not None]
    for name, device in given[1:]:
        if device != given[0][1]:
            raise InputError(f"{name} is on {device}, but {given[0][0]} is on {given[0][1]}")
