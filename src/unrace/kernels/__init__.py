"""Five tensor-core operations, free of races, under the names that their users know them by.

The names load on first use: they need torch, and `unrace.kernels.hook` does not.
"""

from importlib import import_module
from typing import Any

_EXPORTS = {
    "blockscale_gemm": ("gemm_a8w8_blockscale", "gemm_a8w8_blockscale_bpreshuffle", "shuffle_weight"),
    "delta_rule": ("chunk_gated_delta_rule_fwd_h",),
    "dense_gemm": ("matmul",),
    "k_grouped_gemm": ("k_grouped_bf16_gemm_tn_contiguous", "k_grouped_fp8_gemm_nt_contiguous"),
    "prenorm_gemm": ("tf32_hc_prenorm_gemm", "get_pdl", "set_pdl"),
    "recording": ("record",),
}
_HOME = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'unrace.kernels' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOME[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
