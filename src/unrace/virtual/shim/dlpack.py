"""DLPack's C exchange API, through which TVM-FFI takes, allocates and returns torch's tensors.

torch's table of functions is wrapped in one that puts the shim's tensors on the first CUDA device. The code
that gets them, such as TileLang's, then launches through the stand-in for CUDA.
"""

import ctypes
import functools
import traceback
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, PYFUNCTYPE, c_char_p, c_int, c_int32, c_uint64, c_void_p, py_object
from typing import Any

import torch

from unrace.plumbing.patching import Patches
from unrace.virtual.gpu import Gpu
from unrace.virtual.shim import storages
from unrace.virtual.shim.storages import plain_torch, state_of

_ATTRIBUTE, _CAPSULE_NAME = "__dlpack_c_exchange_api__", b"dlpack_exchange_api"
_CPU, _CUDA = 1, 2  # DLDeviceType
_MANAGED_HEADER_BYTES = 32  # before the DLTensor in a DLManagedTensorVersioned
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "allocate": (c_void_p, POINTER(c_void_p), c_void_p, c_void_p),
    "export": (py_object, POINTER(c_void_p)),
    "adopt": (c_void_p, POINTER(c_void_p)),
    "describe": (py_object, c_void_p),
    "stream": (c_int32, c_int32, POINTER(c_void_p)),
}
_api = ctypes.pythonapi
_capsule_pointer = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", _api))
_new_capsule = PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", _api))


class _Table(ctypes.Structure):
    _fields_ = (("version", c_uint64), ("older", c_void_p), *((name, c_void_p) for name in _SIGNATURES))


class _Place(ctypes.Structure):
    """How a DLTensor starts. torch exports no byte offset."""

    _fields_ = (("address", c_uint64), ("device_type", c_int32), ("device", c_int32))


def as_cuda_capsule(tensor: Any, address: int | None = None) -> Any:
    """A CPU tensor, said to be on the first CUDA device, and to lie at `address`."""
    with plain_torch():
        capsule = torch.utils.dlpack.to_dlpack(tensor.detach())
    place = _Place.from_address(_capsule_pointer(capsule, b"dltensor"))
    place.address, place.device_type = place.address if address is None else address, _CUDA
    return capsule


class Exchange:
    """Each method takes torch's own function first.

    `locate` lets kernels find a tensor by its address, and `relocate` finds the storage at an address.
    """

    installed: "Exchange | None" = None

    def __init__(self, gpu: Gpu, locate: Callable[[Any], None], relocate: Callable[[Any], Any]) -> None:
        self._gpu, self._locate, self._relocate = gpu, locate, relocate

    def install(self, patches: Patches) -> None:
        if hasattr(torch.Tensor, _ATTRIBUTE):
            patches.set(torch.Tensor, _ATTRIBUTE, _wrapped_table()[0])
            patches.set(Exchange, "installed", self)

    def export(self, original: Any, tensor: Any, result: Any) -> int:
        return self._present(original, tensor, result, lambda: result[0] + _MANAGED_HEADER_BYTES)

    def describe(self, original: Any, tensor: Any, result: int) -> int:
        return self._present(original, tensor, result, lambda: result)

    def allocate(self, original: Any, prototype: int, result: Any, *errors: Any) -> int:
        """torch lays the tensor out on the CPU, and one like it is made on the device."""
        place, own = _Place.from_address(prototype), _wrapped_table()[1]
        if place.device_type != _CUDA:
            return original(prototype, result, *errors)
        place.device_type = _CPU
        with plain_torch():
            status, place.device_type = original(prototype, result, *errors), _CUDA
            like = None if status else _adopted(own["adopt"], result[0])
        if like is None:
            return status
        with torch._C._EnableTorchFunction():
            return self.export(own["export"], torch.empty_like(like, device="cuda"), result)

    def adopt(self, original: Any, managed: int, result: Any) -> int:
        place = _Place.from_address(managed + _MANAGED_HEADER_BYTES)
        if place.device_type != _CUDA:
            return original(managed, result)
        place.device_type = _CPU
        with plain_torch():
            tensor = self._relocate(_adopted(original, managed))
        _api.Py_IncRef(py_object(tensor))
        result[0] = id(tensor)
        return 0

    def stream(self, original: Any, device_type: int, device: int, result: Any) -> int:
        if device_type != _CUDA:
            return original(device_type, device, result)
        result[0] = self._gpu.queues.current.handle
        return 0

    def _present(self, original: Any, tensor: Any, result: Any, described: Callable[[], int]) -> int:
        with plain_torch():
            is_ours = tensor.is_cpu and state_of(tensor).on_device
            if is_ours:
                storages.materialise(tensor)
                self._locate(tensor)
            if not (status := original(tensor, result)) and is_ours:
                _Place.from_address(described()).device_type = _CUDA
        return status


def _adopted(adopt: Any, managed: int) -> Any:
    adopt(managed, ctypes.byref(made := c_void_p()))
    tensor = ctypes.cast(made, py_object).value
    _api.Py_DecRef(py_object(tensor))
    return tensor


@functools.cache
def _wrapped_table() -> tuple[Any, dict[str, Any], object]:
    """Its capsule, torch's own functions, and what must stay alive: a consumer keeps the table for ever."""
    table = _Table.from_buffer_copy(
        _Table.from_address(_capsule_pointer(getattr(torch.Tensor, _ATTRIBUTE), _CAPSULE_NAME))
    )
    own = {name: PYFUNCTYPE(c_int, *kinds)(getattr(table, name)) for name, kinds in _SIGNATURES.items()}

    def answer(name: str, *arguments: Any) -> int:
        exchange = Exchange.installed
        try:
            return getattr(exchange, name)(own[name], *arguments) if exchange else own[name](*arguments)
        except Exception:  # None can cross the caller's C code, which then raises its own.
            traceback.print_exc()
            return -1

    ours = {
        name: CFUNCTYPE(c_int, *kinds)(functools.partial(answer, name)) for name, kinds in _SIGNATURES.items()
    }
    for name, function in ours.items():
        setattr(table, name, ctypes.cast(function, c_void_p))
    return _new_capsule(ctypes.addressof(table), _CAPSULE_NAME, None), own, (table, ours)
