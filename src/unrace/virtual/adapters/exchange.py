"""Hands the program's CPU tensors to host code that insists on CUDA ones."""

import copy
import ctypes
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from unrace.virtual.adapters.device import Device, plain_torch

_DL_CUDA, _DL_DEVICE_OFFSET = 2, 8  # DLDeviceType, and where a DLTensor holds it
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class OnDevice:
    """Exports a tensor through DLPack as one on the first CUDA device."""

    def __init__(self, tensor: Any, device: Device) -> None:
        self._tensor = tensor
        self._address = device.address_of(tensor)

    def __dlpack__(self, **_: Any) -> Any:
        with plain_torch():
            capsule = torch.utils.dlpack.to_dlpack(self._tensor.detach())
        exported = _capsule_pointer(capsule, b"dltensor")
        ctypes.c_uint64.from_address(exported).value = self._address  # torch exports no byte offset.
        ctypes.c_int32.from_address(exported + _DL_DEVICE_OFFSET).value = _DL_CUDA
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DL_CUDA, 0


def for_tvm_ffi(tensor: Any, device: Device) -> Any:
    import tvm_ffi

    return tvm_ffi.from_dlpack(OnDevice(tensor, device))


def map_tensors(convert: Callable[[Any], Any], value: Any) -> Any:
    """Reaches into the containers that these frameworks take as arguments."""
    if isinstance(value, torch.Tensor):
        return convert(value)
    if isinstance(value, dict):
        return {key: map_tensors(convert, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [map_tensors(convert, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for member in dataclasses.fields(value):
            object.__setattr__(value, member.name, map_tensors(convert, getattr(value, member.name)))
    return value
