"""GEMMs whose groups lie back to back along K, with the names and layouts of DeepGEMM."""

import itertools
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch

from unrace.kernels import portable
from unrace.kernels.arguments import (
    FP8,
    MAX_EXTENT,
    ceil_div,
    require_apart,
    require_one_device,
    require_tensor,
)
from unrace.kernels.blockscale_gemm import BLOCK, dequantize
from unrace.kernels.hopper.copying import Copy, after_copies
from unrace.kernels.hopper.gemm import choice, persistent
from unrace.kernels.hopper.launching import Start, starter
from unrace.kernels.hopper.operands import Matrix, is_aligned, line_pitch, scales
from unrace.kernels.hopper.parameters import TMA_ALIGNMENT, Parameter, Pointer
from unrace.kernels.operators import operation
from unrace.kernels.target import Target, target_of
from unrace.model.errors import InputError

Scaled = tuple[torch.Tensor, torch.Tensor]
A, B, D, C, A_SCALES, B_SCALES = range(6)


def k_grouped_bf16_gemm_tn_contiguous(
    a: torch.Tensor,
    b: torch.Tensor,
    d: torch.Tensor,
    ks: Sequence[int],
    grouped_layout: torch.Tensor | None = None,
    c: torch.Tensor | None = None,
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
) -> None:
    """`d[g] = c[g] + a_g.T @ b_g`, where a_g and b_g are the next `ks[g]` rows of a [K, M] and b [K, N].

    c may be d, another tensor, or None. `grouped_layout`, the copy of `ks` on the GPU, is never read.
    """
    _require_plain_layout(use_psum_layout)
    _grouped_gemm(
        (a, b, d, c, None, None, grouped_layout), (tuple(ks) if isinstance(ks, list) else ks, False)
    )


def k_grouped_fp8_gemm_nt_contiguous(
    a: Scaled,
    b: Scaled,
    d: torch.Tensor,
    ks: Sequence[int],
    grouped_layout: torch.Tensor | None = None,
    c: torch.Tensor | None = None,
    recipe: tuple[int, int, int] = (1, 1, BLOCK),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
) -> None:
    """`d[g] = c[g] + a_g @ b_g.T`. a is (values, scales), and so is b.

    The values are each group's [M, ks[g]] matrix, flattened and joined. The scales are [M, sum(ks) / 128].
    """
    _require_plain_layout(use_psum_layout)
    if recipe not in ((1, 1, BLOCK), [1, 1, BLOCK]):
        raise InputError(f"recipe must be (1, 1, {BLOCK}), not {recipe}")
    for name, operand in (("a", a), ("b", b)):
        if not isinstance(operand, (list, tuple)) or len(operand) != 2:
            raise InputError(f"{name} must be a pair of tensors, (values, scales)")
    _grouped_gemm(
        (a[0], b[0], d, c, a[1], b[1], grouped_layout), (tuple(ks) if isinstance(ks, list) else ks, True)
    )


def reference_bf16(a: torch.Tensor, b: torch.Tensor, ks: Sequence[int], c: torch.Tensor) -> torch.Tensor:
    pairs = zip(a.split(list(ks)), b.split(list(ks)), strict=True)
    return c + torch.stack([left.double().T @ right.double() for left, right in pairs])


def reference_fp8(a: Scaled, b: Scaled, ks: Sequence[int], c: torch.Tensor) -> torch.Tensor:
    left, right = (
        dequantize(torch.cat([group.float() for group in _matrices(values, len(factors), ks)], 1), factors)
        for values, factors in (a, b)
    )
    return reference_bf16(left.T, right.T, ks, c)


def _matrices(values: torch.Tensor, rows: int, ks: Sequence[int]) -> list[torch.Tensor]:
    parts = values.view(-1).split([rows * k for k in ks])
    return [part.view(rows, k) for part, k in zip(parts, ks, strict=True)]


def _require_plain_layout(use_psum_layout: bool) -> None:
    if use_psum_layout:
        raise InputError("use_psum_layout is not supported: give each group's size in ks")


def _require_operands(
    a: torch.Tensor,
    b: torch.Tensor,
    d: torch.Tensor,
    c: torch.Tensor | None,
    a_scales: torch.Tensor | None,
    b_scales: torch.Tensor | None,
    layout: torch.Tensor | None,
    ks: Sequence[int],
    is_fp8: bool,
) -> None:
    if not isinstance(ks, list | tuple) or not all(isinstance(k, int) and k >= 0 for k in ks):
        raise InputError(f"ks must be a list of non-negative integers, not {ks!r}")
    if sum(ks) > MAX_EXTENT:
        raise InputError(f"ks adds up to {sum(ks)}, which exceeds {MAX_EXTENT}")
    require_tensor("d", d, torch.float32, (len(ks), "M", "N"), contiguous=True)
    if layout is not None:
        require_tensor("grouped_layout", layout, torch.int32, (len(ks),))
    if c is not None:
        require_tensor("c", c, torch.float32, d.shape, contiguous=True)
    if not is_fp8:
        require_tensor("a", a, torch.bfloat16, (sum(ks), d.shape[1]), contiguous=True)
        require_tensor("b", b, torch.bfloat16, (sum(ks), d.shape[2]), contiguous=True)
        require_one_device(a=a, b=b, d=d, c=c)
        return
    if any(k % BLOCK for k in ks):
        raise InputError(f"every size in ks must be a multiple of {BLOCK}, the span of a scale: {list(ks)}")
    _require_scaled("a", a, a_scales, d.shape[1], sum(ks))
    _require_scaled("b", b, b_scales, d.shape[2], sum(ks))
    require_one_device(d=d, c=c, **{"a[0]": a, "a[1]": a_scales, "b[0]": b, "b[1]": b_scales})


def _require_scaled(name: str, values: torch.Tensor, factors: torch.Tensor | None, rows: int, k: int) -> None:
    require_tensor(f"{name}[0]", values, FP8, None, contiguous=True)
    if values.numel() != rows * k:
        raise InputError(f"{name}[0] must hold {rows} x {k} values, not {values.numel()}")
    require_tensor(f"{name}[1]", factors, torch.float32, (rows, k // BLOCK))


def _is_in_place(d: torch.Tensor, c: torch.Tensor | None) -> bool:
    return c is d or (c is not None and torch._C._is_alias_of(c, d) and c.data_ptr() == d.data_ptr())


def _require_d_apart(
    a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, c: torch.Tensor | None, *factors: torch.Tensor | None
) -> None:
    require_apart("d", d, c=None if _is_in_place(d, c) else c, a=a, b=b)
    if factors[0] is not None:
        require_apart("d", d, **{"a[1]": factors[0], "b[1]": factors[1]})


def _no_result(
    a: torch.Tensor,
    b: torch.Tensor,
    d: torch.Tensor,
    c: torch.Tensor | None,
    a_scales: torch.Tensor | None,
    b_scales: torch.Tensor | None,
    layout: torch.Tensor | None,
    ks: Sequence[int],
    is_fp8: bool,
) -> None:
    pass


@operation("k_grouped_gemm", require=_require_operands, fake=_no_result, mutates=("d",))
def _grouped_gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    d: torch.Tensor,
    c: torch.Tensor | None,
    a_scales: torch.Tensor | None,
    b_scales: torch.Tensor | None,
    layout: torch.Tensor | None,
    ks: Sequence[int],
    is_fp8: bool,
) -> Start:
    target = target_of(d.device)
    _require_d_apart(a, b, d, c, a_scales, b_scales)
    if is_fp8:
        target.require_fp8()
    if d.numel() == 0:
        return lambda *_: None
    if not (target.is_tuned and is_aligned(d, d if c is None else c)):
        return partial(_run_portable, target, ks)
    factors: dict[str, Parameter] = {}
    if a_scales is not None and b_scales is not None:
        factors["a_scales"] = scales(A_SCALES, len(a_scales), a_scales.stride())
        factors["b_scales"] = scales(B_SCALES, len(b_scales), b_scales.stride())
    (left, copy_a), (right, copy_b) = _readable(a, A, d.shape[1]), _readable(b, B, d.shape[2])
    start = _tuned(left, right, ks, factors, c is not None, d.device, target.sm_count)
    return after_copies(start, copy_a, copy_b, a.dtype, a.device)


def _readable(operand: torch.Tensor, number: int, rows: int) -> tuple[Matrix, Copy | None]:
    """All the groups as one operand, and the copy that must be made first, if one must."""
    k = operand.numel() // rows
    is_misaligned = k > 0 and operand.data_ptr() % TMA_ALIGNMENT != 0
    if operand.dtype == FP8:
        copy = Copy(rows * k // BLOCK, BLOCK, (BLOCK, 1), BLOCK) if is_misaligned else None
        return Matrix(Pointer(number), 1, rows, k, k, "K_MAJOR"), copy
    pitch = line_pitch(rows, 2) if is_misaligned or rows % 8 else rows
    copy = Copy(k, rows, (rows, 1), pitch) if is_misaligned or (k > 0 and rows % 8) else None
    return Matrix(Pointer(number), 2, rows, k, pitch, "MN_MAJOR"), copy


def _tuned(
    a: Matrix,
    b: Matrix,
    ks: Sequence[int],
    factors: dict[str, Parameter],
    has_c: bool,
    device: torch.device,
    sm_count: int,
) -> Start:
    groups = list(map(persistent.Group, itertools.count(), itertools.accumulate(ks, initial=0), ks))

    @cache
    def start(skips_empty: bool) -> Start:
        busy = [group for group in groups if group.k > 0 or not skips_empty]
        depths = [ceil_div(group.k, a.block_k) for group in busy]
        tiling = choice.choose_grouped(bool(factors), depths, a.rows, b.rows, sm_count)
        calls = persistent.accumulated(
            tiling, a, b, busy, factors, C if has_c else None, D, len(ks), sm_count
        )
        return starter(calls, device, _require_d_apart)

    if has_c and 0 in ks:  # In place, an empty group changes nothing.
        return lambda *tensors: start(_is_in_place(tensors[D], tensors[C]))(*tensors)
    return start(False)


def _run_portable(target: Target, ks: Sequence[int], *tensors: Any) -> None:
    a, b, d, c, a_scales, b_scales, _ = tensors
    _require_d_apart(*tensors)
    kernels, addends = portable.load("gemm"), [None] * len(ks) if c is None else c
    if a_scales is None:
        for operands in zip(a.T.split(ks, 1), b.T.split(ks, 1), addends, d, strict=True):
            kernels.half_gemm(*operands, target)
        return
    blocks = [k // BLOCK for k in ks]
    values = _matrices(a, d.shape[1], ks), _matrices(b, d.shape[2], ks)
    for scaled in zip(*values, a_scales.split(blocks, 1), b_scales.split(blocks, 1), addends, d, strict=True):
        kernels.fp8_gemm(*scaled, target, b_scale_rows=1)
