"""Calls of strided_copy.cu, for the matrices that TMA cannot read or write in place."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from unrace.kernels.arguments import ceil_div
from unrace.kernels.hopper.build import Variant
from unrace.kernels.hopper.launching import starter
from unrace.kernels.hopper.operands import Matrix, in_place, line_pitch
from unrace.kernels.hopper.parameters import TMA_ALIGNMENT, Field, Int64, KernelCall, Pointer, divisor
from unrace.kernels.hopper.results import allocator

_THREADS = 256
_FEW_ROWS = 64  # A copy with fewer is made K-major, for which there are narrower tiles.


class Copy(NamedTuple):
    """Reads `lines` of `length` elements from a tensor's start, and puts them `pitch` apart."""

    lines: int
    length: int
    strides: tuple[int, ...]
    pitch: int

    def fields(self, source: int, target: int) -> list[Field]:
        numbers = *self.strides, self.lines * self.pitch, self.pitch, self.length
        return [Pointer(source), Pointer(target), divisor(self.pitch), *map(Int64, numbers)]


def copier(
    copies: Sequence[Copy], dtype: torch.dtype, device: torch.device
) -> Callable[..., list[torch.Tensor]]:
    """A function that makes one or two copies in one launch, each from a tensor of its own."""
    count = len(copies)
    ctas = [ceil_div(each.lines * each.pitch * dtype.itemsize, TMA_ALIGNMENT * _THREADS) for each in copies]
    problems = [*copies[0].fields(0, count), *copies[-1].fields(count - 1, 2 * count - 1), Int64(ctas[0])]
    variant = Variant.of("strided_copy", ELEMENT_BYTES=dtype.itemsize)
    start = starter([KernelCall(variant, (sum(ctas), 1, 1), _THREADS, 0, {"problems": problems})], device)
    allocators = [allocator((each.lines, each.pitch), dtype, device) for each in copies]

    def copy(*sources: torch.Tensor) -> list[torch.Tensor]:
        targets = [allocate() for allocate in allocators]
        start(*sources, *targets)
        return targets

    return copy


def readable(tensor: torch.Tensor, number: int) -> tuple[Matrix, Copy | None]:
    """A tensor [rows, k] as an operand, and the copy that must be made first, if one must."""
    if matrix := in_place(tensor, number):
        return matrix, None
    (rows, k), strides, size = tensor.shape, tensor.stride(), tensor.element_size()
    if size == 2 and strides[0] == 1 and rows >= _FEW_ROWS:  # A copy that transposes is slow.
        copy = Copy(k, rows, strides[::-1], line_pitch(rows, size))
        return Matrix(Pointer(number), size, rows, k, copy.pitch, "MN_MAJOR"), copy
    copy = Copy(rows, k, strides, line_pitch(k, size))
    return Matrix(Pointer(number), size, rows, k, copy.pitch, "K_MAJOR"), copy


def after_copies(
    run: Callable[..., Any], of_a: Copy | None, of_b: Copy | None, dtype: torch.dtype, device: torch.device
) -> Callable[..., Any]:
    """`run`, on these copies of its first two tensors."""
    if not (of_a or of_b):
        return run
    copy = copier([each for each in (of_a, of_b) if each], dtype, device)
    if not of_b:
        return lambda a, *rest: run(*copy(a), *rest)
    if not of_a:
        return lambda a, b, *rest: run(a, *copy(b), *rest)
    return lambda a, b, *rest: run(*copy(a, b), *rest)
