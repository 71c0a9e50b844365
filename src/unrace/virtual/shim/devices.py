"""Maps `cuda` to the CPU on the way into torch, and back on the way out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from unrace.streams.torch_operators import tensors_in
from unrace.virtual.shim import storages
from unrace.virtual.shim.autocast import autocast
from unrace.virtual.shim.extensions import Extensions
from unrace.virtual.shim.fake_devices import idle_device_guard, is_tracing
from unrace.virtual.shim.operators import Placement
from unrace.virtual.shim.storages import CUDA, state_of

_Tensor = torch._C.TensorBase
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


class DeviceMode(TorchFunctionMode):
    """`on_look` hears of each tensor whose values the program sees, and `on_address` of those it locates."""

    def __init__(
        self,
        placement: Placement,
        extensions: Extensions,
        on_look: Callable[[Any], None],
        on_address: Callable[[Any], None],
    ) -> None:
        super().__init__()
        self._placement, self._extensions = placement, extensions
        self._on_look = on_look
        self._on_address = on_address

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name in ("__get__", "get_device") and func in _ANSWERS_ON_DEVICE and _is_on_device(args[0]):
            return _ANSWERS_ON_DEVICE[func]
        if name in _UNTOUCHED:
            return func(*args, **kwargs)
        if is_tracing(types):
            with idle_device_guard():
                return func(*args, **kwargs)
        if self._is_compiled_composite(func) and self._extensions.can_run:
            return self._extensions.call(name, func, args, kwargs)
        pins = name == "pin_memory" or bool(kwargs.get("pin_memory"))
        with torch._C.DisableTorchFunction():
            inputs = list(tensors_in((args, kwargs)))
            states = [state_of(tensor) for tensor in inputs]
            self._notice_reads(name, args, inputs)
            func, args, destination = _redirect(func, name, args, kwargs)
        on_device = any(state.on_device for state in states) if destination is None else destination
        with self._placing(on_device):
            result = autocast(func, name, args, kwargs) if on_device else func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if pins:
                state_of(result).is_pinned = True
            for tensor in tensors_in(result) if on_device and name != "grad" else ():
                state = state_of(tensor)
                if tensor.is_cpu and not any(state is other for other in states):
                    state.on_device = True
        return result

    def _is_compiled_composite(self, func: Any) -> bool:
        """An operator that names no device. Autograd would call it before any dispatch mode could."""
        if isinstance(func, torch._ops.OpOverloadPacket):
            func = getattr(func, func.overloads()[0])
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        return isinstance(func, torch._ops.OpOverload) and self._extensions.is_compiled(func, composite)

    def _notice_reads(self, name: str, args: Any, inputs: list[Any]) -> None:
        """Those that torch makes without an operation that the value mode would see."""
        gathers = name in _COPIES_SEQUENCES and args and isinstance(args[-1], list | tuple)
        for tensor in inputs if gathers or name in _SHOWS_VALUES or name in _SHOWS_MEMORY else ():
            storages.materialise(tensor)
            if name == "data_ptr":
                self._on_address(tensor)
            elif name not in _SHOWS_MEMORY:
                self._on_look(tensor)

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
    if name == "is_pinned":
        return lambda *_, **__: state_of(args[0]).is_pinned, args, None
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
    copy, non_blocking = kwargs.get("copy", False), kwargs.get("non_blocking", False)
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
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*rest, **options)
    else:
        device, dtype = name, None
    if (destination := _destination(device)) is None:
        return func, args, None
    layout = kwargs.get("memory_format") or torch.preserve_format
    kwargs.clear()
    kwargs.update(copy=copy or destination != state_of(tensor).on_device, memory_format=layout)
    return _Tensor.to, (tensor, "cpu", dtype, non_blocking), destination


def _destination(device: Any) -> bool | None:
    if type(device) is int:
        return True
    return {"cuda": True, "cpu": False}.get(str(device).partition(":")[0])
