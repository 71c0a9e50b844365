"""GEMMs whose groups lie back to back along K, with the names and layouts of DeepGEMM."""

import itertools
from collections.abc import Sequence

import torch

from unrace.kernels import portable
from unrace.kernels.arguments import FP8, MAX_EXTENT, require_apart, require_one_device, require_tensor
from unrace.kernels.blockscale_gemm import BLOCK, dequantize
from unrace.kernels.hopper import gemm
from unrace.kernels.hopper.parameters import is_aligned
from unrace.kernels.operators import opaque
from unrace.kernels.target import Target, target_of
from unrace.model.errors import InputError

Scaled = tuple[torch.Tensor, torch.Tensor]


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
    _require_groups(d, ks, grouped_layout, c, use_psum_layout)
    require_tensor("a", a, torch.bfloat16, (sum(ks), d.shape[1]), contiguous=True)
    require_tensor("b", b, torch.bfloat16, (sum(ks), d.shape[2]), contiguous=True)
    require_one_device(a=a, b=b, d=d, c=c)
    _bf16_gemm(a, b, d, list(ks), c)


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
    _require_groups(d, ks, grouped_layout, c, use_psum_layout)
    if recipe not in ((1, 1, BLOCK), [1, 1, BLOCK]):
        raise InputError(f"recipe must be (1, 1, {BLOCK}), not {recipe}")
    if any(k % BLOCK for k in ks):
        raise InputError(f"every size in ks must be a multiple of {BLOCK}, the span of a scale: {list(ks)}")
    _require_scaled("a", a, d.shape[1], sum(ks))
    _require_scaled("b", b, d.shape[2], sum(ks))
    require_one_device(d=d, c=c, **{"a[0]": a[0], "a[1]": a[1], "b[0]": b[0], "b[1]": b[1]})
    _fp8_gemm(a[0], a[1], b[0], b[1], d, list(ks), c)


def reference_bf16(a: torch.Tensor, b: torch.Tensor, ks: Sequence[int], c: torch.Tensor) -> torch.Tensor:
    pairs = zip(a.split(list(ks)), b.split(list(ks)), strict=True)
    return c + torch.stack([left.double().T @ right.double() for left, right in pairs])


def reference_fp8(a: Scaled, b: Scaled, ks: Sequence[int], c: torch.Tensor) -> torch.Tensor:
    left, right = (
        dequantize(torch.cat([group.float() for group in _matrices(values, len(scales), ks)], 1), scales)
        for values, scales in (a, b)
    )
    return reference_bf16(left.T, right.T, ks, c)


def _require_groups(
    d: torch.Tensor,
    ks: Sequence[int],
    layout: torch.Tensor | None,
    c: torch.Tensor | None,
    use_psum_layout: bool,
) -> None:
    if use_psum_layout:
        raise InputError("use_psum_layout is not supported: give each group's size in ks")
    if not isinstance(ks, list | tuple) or not all(isinstance(k, int) and k >= 0 for k in ks):
        raise InputError(f"ks must be a list of non-negative integers, not {ks!r}")
    if sum(ks) > MAX_EXTENT:
        raise InputError(f"ks adds up to {sum(ks)}, which exceeds {MAX_EXTENT}")
    require_tensor("d", d, torch.float32, (len(ks), "M", "N"), contiguous=True)
    if layout is not None:
        require_tensor("grouped_layout", layout, torch.int32, (len(ks),))
    if c is not None:
        require_tensor("c", c, torch.float32, d.shape, contiguous=True)


def _require_scaled(name: str, operand: Scaled, rows: int, k: int) -> None:
    if not isinstance(operand, list | tuple) or len(operand) != 2:
        raise InputError(f"{name} must be a pair of tensors, (values, scales)")
    require_tensor(f"{name}[0]", operand[0], FP8, None, contiguous=True)
    if operand[0].numel() != rows * k:
        raise InputError(f"{name}[0] must hold {rows} x {k} values, not {operand[0].numel()}")
    require_tensor(f"{name}[1]", operand[1], torch.float32, (rows, k // BLOCK))


def _matrices(values: torch.Tensor, rows: int, ks: Sequence[int]) -> list[torch.Tensor]:
    parts = values.view(-1).split([rows * k for k in ks])
    return [part.view(rows, k) for part, k in zip(parts, ks, strict=True)]


def _prepare(d: torch.Tensor, c: torch.Tensor | None, **inputs: torch.Tensor) -> tuple[Target, bool]:
    """The target, and whether its tuned kernel can write d."""
    target = target_of(d.device)
    require_apart("d", d, c=None if c is None or c.data_ptr() == d.data_ptr() else c, **inputs)
    return target, target.is_tuned and is_aligned(d, d if c is None else c)


@opaque("k_grouped_bf16_gemm", mutates=("d",))
def _bf16_gemm(
    a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, ks: list[int], c: torch.Tensor | None
) -> None:
    target, is_tuned = _prepare(d, c, a=a, b=b)
    if d.numel() == 0:
        return
    lefts, rights = a.T.split(ks, 1), b.T.split(ks, 1)
    if is_tuned:
        gemm.accumulate(
            gemm.Operand(lefts, "MN_MAJOR"), gemm.Operand(rights, "MN_MAJOR"), c, d, target.sm_count
        )
        return
    for group in range(len(ks)):
        portable.load("gemm").half_gemm(
            lefts[group], rights[group], None if c is None else c[group], d[group], target
        )


@opaque("k_grouped_fp8_gemm", mutates=("d",))
def _fp8_gemm(
    a: torch.Tensor,
    a_scales: torch.Tensor,
    b: torch.Tensor,
    b_scales: torch.Tensor,
    d: torch.Tensor,
    ks: list[int],
    c: torch.Tensor | None,
) -> None:
    target, is_tuned = _prepare(d, c, **{"a[0]": a, "a[1]": a_scales, "b[0]": b, "b[1]": b_scales})
    target.require_fp8()
    if d.numel() == 0:
        return
    lefts, rights = _matrices(a, d.shape[1], ks), _matrices(b, d.shape[2], ks)
    if is_tuned:
        operands = gemm.Operand(lefts, "K_MAJOR", a_scales), gemm.Operand(rights, "K_MAJOR", b_scales)
        gemm.accumulate(*operands, c, d, target.sm_count)
        return
    for group, (start, end) in enumerate(itertools.pairwise(itertools.accumulate(ks, initial=0))):
        scales = (each[:, start // BLOCK : end // BLOCK] for each in (a_scales, b_scales))
        addend = None if c is None else c[group]
        portable.load("gemm").fp8_gemm(
            lefts[group], rights[group], *scales, addend, d[group], target, b_scale_rows=1
        )
