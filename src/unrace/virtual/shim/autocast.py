"""CUDA's autocast, for tensors that are really on the CPU."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from unrace.virtual.shim import storages

# CUDA's autocast runs these in float32, and the CPU's does not.
_AUTOCAST_TO_FLOAT32 = {
    *("acos", "asin", "cosh", "sinh", "tan", "erfinv", "exp", "expm1", "log", "log2", "log10", "log1p"),
    *("pow", "__pow__", "__rpow__", "reciprocal", "__rtruediv__", "rsqrt", "softplus", "logsumexp"),
    *("softmax", "log_softmax", "softmin", "sum", "prod", "cumsum", "cumprod", "norm", "normalize"),
    *("layer_norm", "group_norm", "cosine_similarity", "dist", "pdist", "renorm"),
}


class AutocastMode(TorchFunctionMode):
    """Treats every tensor as one on the device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return autocast(func, getattr(func, "__name__", ""), args, kwargs or {})


def autocast(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The CPU's autocast stands in for CUDA's, for one call."""
    if not torch.is_autocast_enabled("cuda") or name in ("backward", "grad"):
        return func(*args, **kwargs)
    if name in _AUTOCAST_TO_FLOAT32 and kwargs.get("dtype") is None and "out" not in kwargs:
        args, kwargs = storages.map_tensors(_widen, (args, kwargs))
        return func(*args, **kwargs)
    enabled, dtype = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    torch.set_autocast_enabled("cpu", True)
    torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
    try:
        return func(*args, **kwargs)
    finally:
        torch.set_autocast_enabled("cpu", enabled)
        torch.set_autocast_dtype("cpu", dtype)


def _widen(tensor: Any) -> Any:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
