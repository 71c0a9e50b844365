"""Hands the program's CPU tensors to host code that insists on CUDA ones."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from unrace.virtual.adapters.device import Device
from unrace.virtual.shim.dlpack import as_cuda_capsule

_DL_CUDA = 2


class OnDevice:
    """Exports a tensor through DLPack as one on the first CUDA device."""

    def __init__(self, tensor: Any, device: Device) -> None:
        self._tensor = tensor
        self._address = device.address_of(tensor)

    def __dlpack__(self, **_: Any) -> Any:
        return as_cuda_capsule(self._tensor, self._address)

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
