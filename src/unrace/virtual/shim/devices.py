"""Maps `cuda` to the CPU on the way into torch, and back on the way out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from unrace.virtual.shim import storages
from unrace.virtual.shim.storages import state_of, tensors_in
from unrace.virtual.shim.values import Placement

_Tensor = torch._C.TensorBase
CUDA = torch.device("cuda", 0)
_ANSWERS_ON_DEVICE = {
    _Tensor.device.__get__: CUDA,
    _Tensor.is_cuda.__get__: True,
    _Tensor.is_cpu.__get__: False,
    _Tensor.get_device: 0,
}
_UNTOUCHED = {"__get__", "__set__", "device", "_parse_to", "size", "stride", "dim", "numel", "is_contiguous"}
_SHOWS_VALUES = {"tolist", "numpy", "__array__", "__dlpack__", "__repr__"}
_SHOWS_MEMORY = {"data_ptr", "untyped_storage", "storage", "__reduce_ex__", "__deepcopy__"}
_MAY_ALIAS = {"as_tensor", "asarray"}
_COPIES_SEQUENCES = {"tensor", "new_tensor", *_MAY_ALIAS}
# CUDA's autocast runs these in float32, and the CPU's does not.
_AUTOCAST_TO_FLOAT32 = {
    *("acos", "asin", "cosh", "sinh", "tan", "erfinv", "exp", "expm1", "log", "log2", "log10", "log1p"),
    *("pow", "__pow__", "__rpow__", "reciprocal", "__rtruediv__", "rsqrt", "softplus", "logsumexp"),
    *("softmax", "log_softmax", "softmin", "sum", "prod", "cumsum", "cumprod", "norm", "normalize"),
    *("layer_norm", "group_norm", "cosine_similarity", "dist", "pdist", "renorm"),
}


class DeviceMode(TorchFunctionMode):
    """`on_address` hears of each tensor whose address the program takes."""

    def __init__(
        self, placement: Placement, on_read: Callable[[str], None], on_address: Callable[[Any], None]
    ) -> None:
        super().__init__()
        self._placement = placement
        self._on_read = on_read
        self._on_address = on_address

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name in ("__get__", "get_device") and func in _ANSWERS_ON_DEVICE and _is_on_device(args[0]):
            return _ANSWERS_ON_DEVICE[func]
        if name in _UNTOUCHED:
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            inputs = list(tensors_in((args, kwargs)))
            states = [state_of(tensor) for tensor in inputs]
            self._notice_reads(name, args, inputs)
            func, args, destination = _redirect(func, name, args, kwargs)
        on_device = any(state.on_device for state in states) if destination is None else destination
        with self._placing(on_device):
            result = _autocast(func, name, args, kwargs) if on_device else func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            for tensor in tensors_in(result) if on_device and name != "grad" else ():
                state = state_of(tensor)
                if tensor.is_cpu and not any(state is other for other in states):
                    state.on_device = True
        return result

    def _notice_reads(self, name: str, args: Any, inputs: list[Any]) -> None:
        """Those that torch makes without an operation that the value mode would see."""
        gathers = name in _COPIES_SEQUENCES and args and isinstance(args[-1], list | tuple)
        for tensor in inputs if gathers or name in _SHOWS_VALUES or name in _SHOWS_MEMORY else ():
            storages.materialise(tensor)
            if name == "data_ptr":
                self._on_address(tensor)
            elif name not in _SHOWS_MEMORY and (unknown := state_of(tensor).unknown):
                self._on_read(unknown)

    @contextmanager
    def _placing(self, on_device: bool) -> Iterator[None]:
        outer, self._placement.on_device = self._placement.on_device, on_device
        try:
            yield
        finally:
            self._placement.on_device = outer


def _is_on_device(tensor: Any) -> bool:
    with torch._C.DisableTorchFunction():
        return state_of(tensor).on_device


def _redirect(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, bool | None]:
    """The call to make on the CPU, and whether it names the device (True), the host (False) or neither."""
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    if name == "pin_memory":
        return _Tensor.clone, args[:1], None
    if name in ("to", "cuda", "cpu", "type_as") and args and isinstance(args[0], torch.Tensor):
        return _move(func, name, args, kwargs)
    device = kwargs.get("device")
    if device is None and func in _device._device_constructors():
        device = _device.CURRENT_DEVICE
    if (destination := _destination(device)) is None:
        return func, args, None
    kwargs["device"] = "cpu"
    if name in _MAY_ALIAS and args:
        is_tensor = isinstance(args[0], torch.Tensor)
        if destination != (is_tensor and state_of(args[0]).on_device):
            return lambda *args, **kwargs: func(*args, **kwargs).clone(), args, destination
    return func, args, destination


def _move(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, bool | None]:
    tensor, *rest = args
    copy = kwargs.get("copy", False)
    other = next(tensors_in((rest, kwargs)), None)
    if other is not None:
        device, dtype = CUDA if state_of(other).on_device else other.device, other.dtype
    elif name == "to":
        options = {key: value for key, value in kwargs.items() if key != "copy"}
        if len(rest) > 1 and all(isinstance(flag, bool) for flag in rest[-2:]):
            copy = rest.pop()
        if rest and type(rest[0]) is int:
            rest[0] = CUDA
        if type(options.get("device")) is int:
            options["device"] = CUDA
        device, dtype, _, _ = torch._C._nn._parse_to(*rest, **options)
    else:
        device, dtype = name, None
    if (destination := _destination(device)) is None:
        return func, args, None
    layout = kwargs.get("memory_format") or torch.preserve_format
    kwargs.clear()
    kwargs.update(copy=copy or destination != state_of(tensor).on_device, memory_format=layout)
    return _Tensor.to, (tensor, "cpu", dtype), destination


def _destination(device: Any) -> bool | None:
    if type(device) is int:
        return True
    return {"cuda": True, "cpu": False}.get(str(device).partition(":")[0])


def _autocast(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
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
