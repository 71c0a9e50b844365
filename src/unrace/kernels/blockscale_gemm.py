"""The A8W8 block-scale GEMM, with the names and layouts of AITER."""

from collections.abc import Callable
from functools import partial

import torch

from unrace.kernels import portable
from unrace.kernels.arguments import FP8, HALVES, ceil_div, require_one_device, require_tensor
from unrace.kernels.hopper.copying import after_copies, readable
from unrace.kernels.hopper.gemm import planning
from unrace.kernels.hopper.operands import scales
from unrace.kernels.operators import operation
from unrace.kernels.target import Target, target_of
from unrace.model.errors import InputError

BLOCK = 128  # values of K, and rows of the weight, that share a scale
_TILE_ROWS, _TILE_BYTES = 16, 16


def gemm_a8w8_blockscale(
    XQ: torch.Tensor,
    WQ: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """`XQ @ WQ.T` for FP8 XQ [M, K] and WQ [N, K], scaled by x_scale [M, K/128] and w_scale [N/128, K/128].

    A row of the result has the same bits whatever other rows XQ has.
    """
    return _blockscale_gemm((XQ, WQ, x_scale, w_scale), (dtype, False))


def gemm_a8w8_blockscale_bpreshuffle(
    XQ: torch.Tensor,
    WQ: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """The same product, bit for bit, from a weight that went through `shuffle_weight`.

    x_scale's memory is in [K/128, M] order: either `s.T.contiguous().view(s.shape)` or `s.T.contiguous().T`.
    """
    return _blockscale_gemm((XQ, WQ, x_scale, w_scale), (dtype, True))


def shuffle_weight(x: torch.Tensor, layout: tuple[int, int] = (16, 16)) -> torch.Tensor:
    """Reorder an 8-bit weight [..., N, K] so that each tile of 16 rows by 16 values is contiguous."""
    require_tensor("x", x, (FP8, torch.float8_e4m3fnuz, torch.int8, torch.uint8), None)
    if layout not in ((16, 16), [16, 16]):
        raise InputError(f"layout must be (16, 16), the one that the GEMM reads, not {layout}")
    _require_whole_tiles("x", x)
    tiles = x.unflatten(-1, (x.shape[-1] // _TILE_BYTES, _TILE_BYTES)).unflatten(
        -3, (x.shape[-2] // _TILE_ROWS, _TILE_ROWS)
    )
    return tiles.transpose(-3, -2).clone(memory_format=torch.contiguous_format).view(x.shape)


def reference(x: torch.Tensor, w: torch.Tensor, x_scale: torch.Tensor, w_scale: torch.Tensor) -> torch.Tensor:
    """From the plain layouts, in FP64."""
    return dequantize(x, x_scale) @ dequantize(w, w_scale.repeat_interleave(BLOCK, 0)[: len(w)]).T


def dequantize(values: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    return values.double() * factors.double().repeat_interleave(BLOCK, 1)[:, : values.shape[1]]


def _require_operands(
    x: torch.Tensor,
    w: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    dtype: torch.dtype,
    shuffled: bool,
) -> None:
    require_tensor("XQ", x, FP8, ("M", "K"))
    require_tensor("WQ", w, FP8, ("N", x.shape[1]))
    k_blocks = ceil_div(x.shape[1], BLOCK)
    require_tensor("x_scale", x_scale, torch.float32, (x.shape[0], k_blocks))
    require_tensor("w_scale", w_scale, torch.float32, (ceil_div(w.shape[0], BLOCK), k_blocks))
    require_one_device(XQ=x, WQ=w, x_scale=x_scale, w_scale=w_scale)
    if dtype not in HALVES:
        raise InputError(f"dtype must be torch.float16 or torch.bfloat16, not {dtype}")
    if shuffled:
        require_tensor("WQ", w, FP8, None, contiguous=True)
        _require_whole_tiles("WQ", w)
        if not (x_scale.is_contiguous() or x_scale.T.is_contiguous()):
            raise InputError(f"x_scale must be dense in [K/128, M] order, but has strides {x_scale.stride()}")


def _require_whole_tiles(name: str, weight: torch.Tensor) -> None:
    if weight.ndim < 2 or weight.shape[-2] % _TILE_ROWS or weight.shape[-1] % (2 * _TILE_BYTES):
        raise InputError(
            f"{name} must have shape [N, K] with N a multiple of 16 and K of 32, not {list(weight.shape)}"
        )


def _empty_result(
    x: torch.Tensor,
    w: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    dtype: torch.dtype,
    shuffled: bool,
) -> torch.Tensor:
    return x.new_empty((x.shape[0], w.shape[0]), dtype=dtype)


@operation("blockscale_gemm", require=_require_operands, fake=_empty_result)
def _blockscale_gemm(
    x: torch.Tensor,
    w: torch.Tensor,
    x_scale: torch.Tensor,
    w_scale: torch.Tensor,
    dtype: torch.dtype,
    shuffled: bool,
) -> Callable[..., torch.Tensor]:
    target, options = target_of(x.device), (dtype, shuffled)
    target.require_fp8()
    if x.numel() == 0 or w.numel() == 0:
        return lambda x, w, *_: x.new_zeros((len(x), len(w)), dtype=dtype)
    x_strides = (1, len(x)) if shuffled else x_scale.stride()
    if not target.is_tuned:
        return partial(_run_portable, target, x_strides, *options)
    (tokens, copy_x), (weights, copy_w) = readable(x, 0), readable(w, 1)
    if shuffled:  # Its tiles run across the rows, so a copy must have no gaps.
        weights = weights._replace(layout="SHUFFLED")
        copy_w = copy_w and copy_w._replace(pitch=weights.k)
    factors = {
        "a_scales": scales(2, len(x), x_strides),
        "b_scales": scales(3, len(w_scale), w_scale.stride()),
    }
    run = planning.multiply(tokens, weights, factors, dtype, x.device, target.sm_count)
    return after_copies(run, copy_x, copy_w, FP8, x.device)


def _run_portable(
    target: Target, x_strides: tuple[int, ...], dtype: torch.dtype, shuffled: bool, *tensors: torch.Tensor
) -> torch.Tensor:
    x, w, x_scale, w_scale = tensors
    d = _empty_result(x, w, x_scale, w_scale, dtype, shuffled)
    x_scale = x_scale.as_strided(x_scale.shape, x_strides)
    portable.load("gemm").fp8_gemm(
        x, w, x_scale, w_scale, None, d, target, b_scale_rows=BLOCK, shuffled=shuffled
    )
    return d
