"""Start a CUDA kernel on torch's current stream, or describe the launch to a checker."""

import ctypes
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache

import torch

from unrace.card.driver import Driver, Shape, open_driver
from unrace.kernels.hook import Diversion, current_diversion
from unrace.kernels.hopper.build import ARCH, Variant, image_of, ptx_of
from unrace.kernels.hopper.parameters import Parameter, Tiles, to_argument, to_bytes
from unrace.model.launch import Launch
from unrace.sources.tensors import Buffers

MAX_SHARED_BYTES = 227 * 1024
BARRIER_BYTES = 8
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2}  # CUtensorMapDataType, by size
_SWIZZLES = {0: 0, 128: 3}  # CUtensorMapSwizzle, by bytes
_FETCH_256_BYTES = 3  # CUtensorMapL2promotion


def launch(variant: Variant, shape: Shape, outputs: Sequence[torch.Tensor], **parameters: Parameter) -> None:
    """`parameters` are in the order of the kernel's own."""
    if diversion := current_diversion():
        diversion.on_launch(_described(variant, shape, parameters, diversion))
        diversion.on_write(variant.name, outputs)
        return
    driver, device = _driver(), outputs[0].device
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    driver.call("cuCtxPushCurrent_v2", _context(device.index))
    try:
        values = [to_bytes(parameter, _encode) for parameter in parameters.values()]
        driver.launch(_function(variant, device.index), shape, values, stream)
    finally:
        driver.query(ctypes.c_void_p, "cuCtxPopCurrent_v2")


def _described(
    variant: Variant, shape: Shape, parameters: Mapping[str, Parameter], diversion: Diversion
) -> Launch:
    buffers = Buffers(diversion.is_known)
    return Launch(
        ptx=ptx_of(variant),
        kernel=variant.name,
        arch=ARCH,
        grid=shape.grid,
        block=shape.block,
        cluster=shape.cluster or (1, 1, 1),
        smem=shape.smem,
        args={index: to_argument(*named, buffers) for index, named in enumerate(parameters.items())},
        arg_names=tuple(parameters),
        sm_count=diversion.sm_count,
        dependent_launch=shape.dependent,
        config=dict(variant.macros),
        ptx_name=f"{variant.name}.ptx",
    )


@cache
def _driver() -> Driver:
    return open_driver()


@cache
def _context(device_index: int) -> int:
    """The context that torch uses on this device."""
    return _driver().query(ctypes.c_void_p, "cuDevicePrimaryCtxRetain", device_index)


@cache
def _function(variant: Variant, device_index: int) -> int:
    driver = _driver()
    return driver.function(
        driver.load(image_of(variant)), variant.name, MAX_SHARED_BYTES, large_clusters=True
    )


def _encode(tiles: Tiles) -> bytes:
    return _tensor_map(tiles.tensor.data_ptr(), tiles.tensor.element_size(), *tiles[1:])


@lru_cache(maxsize=1024)
def _tensor_map(
    address: int,
    element_bytes: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
    swizzle: int,
) -> bytes:
    room = ctypes.create_string_buffer(256)
    start = ctypes.addressof(room) + -ctypes.addressof(room) % 128
    wide, narrow = ctypes.c_uint64 * len(box), ctypes.c_uint * len(box)
    layout = (
        wide(*shape),
        wide(*(stride * element_bytes for stride in strides)),
        narrow(*box),
        narrow(*[1] * len(box)),
    )
    settings = 0, _SWIZZLES[swizzle], _FETCH_256_BYTES, 0
    _driver().call(
        "cuTensorMapEncodeTiled", start, _UNSIGNED_TYPES[element_bytes], len(box), address, *layout, *settings
    )
    return ctypes.string_at(start, 128)
