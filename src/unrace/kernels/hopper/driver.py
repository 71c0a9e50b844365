"""The driver calls that start a kernel. Their arguments are built once, so a launch converts nothing."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

from unrace.kernels.hopper.build import Variant, image_of
from unrace.kernels.hopper.parameters import MAX_SHARED_BYTES, KernelCall, Tiles
from unrace.model.errors import ToolError

_CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION = 4, 6  # CUlaunchAttributeID
_DYNAMIC_SHARED_BYTES, _LARGE_CLUSTERS = 8, 14  # CUfunction_attribute
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2}  # CUtensorMapDataType, by size
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle, by bytes
_PROMOTIONS = {128: 2, 256: 3}  # CUtensorMapL2promotion, by bytes


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


def launch_config(call: KernelCall) -> LaunchConfig:
    settings = [_LaunchAttribute(_CLUSTER_DIMENSION, 0, call.cluster)] if call.cluster != (1, 1, 1) else []
    if call.is_dependent:
        settings.append(_LaunchAttribute(_PROGRAMMATIC_SERIALIZATION, 0, (1,)))
    attributes = (_LaunchAttribute * len(settings))(*settings)
    return LaunchConfig(call.grid, (call.threads, 1, 1), call.shared_bytes, 0, attributes, len(settings))


@cache
def library() -> Any:
    """Torch has loaded and initialised it."""
    return ctypes.CDLL("libcuda.so.1")


def failure(name: str, status: int) -> ToolError:
    text = c_char_p()
    library().cuGetErrorString(status, byref(text))
    return ToolError(f"{name}: {(text.value or b'error %d' % status).decode()}")


def call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise failure(name, status)


def query(name: str, *arguments: Any) -> c_void_p:
    """The handle that a call returns through its first parameter."""
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


@cache
def primary_context(device_index: int) -> c_void_p:
    """The context that torch uses on this device."""
    return query("cuDevicePrimaryCtxRetain", device_index)


@cache
def function(variant: Variant, device_index: int) -> c_void_p:
    """The device's context must be current."""
    handle = query("cuModuleGetFunction", query("cuModuleLoadData", image_of(variant)), variant.name.encode())
    call("cuFuncSetAttribute", handle, _DYNAMIC_SHARED_BYTES, MAX_SHARED_BYTES)
    call("cuFuncSetAttribute", handle, _LARGE_CLUSTERS, 1)
    return handle


def encode(target: c_void_p, tiles: Tiles, address: int) -> None:
    """Writes the 128 bytes of a tensor map."""
    rank = len(tiles.box)
    wide, narrow = c_uint64 * rank, c_uint * rank
    call(
        "cuTensorMapEncodeTiled",
        *(target, _UNSIGNED_TYPES[tiles.element_bytes], rank, c_void_p(address)),
        *(wide(*tiles.shape), wide(*tiles.strides_bytes), narrow(*tiles.box), narrow(*[1] * rank)),
        *(0, _SWIZZLES[tiles.swizzle_bytes], _PROMOTIONS[tiles.fetch_bytes], 0),
    )
