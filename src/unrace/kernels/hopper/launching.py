"""Start a CUDA kernel on torch's current stream, or describe the launch to a checker."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache

import torch

from unrace.card.driver import Driver, Shape, open_driver
from unrace.kernels.hook import Diversion, current_diversion
from unrace.kernels.hopper.build import ARCH, Variant, image_of, ptx_of
from unrace.kernels.hopper.parameters import Parameter, Tiles, to_argument, to_bytes
from unrace.model.launch import Launch
from unrace.sources.cuda.tensor_maps import TiledMap
from unrace.sources.tensors import Buffers

MAX_SHARED_BYTES = 227 * 1024
BARRIER_BYTES = 8
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2}  # CUtensorMapDataType, by size
_SWIZZLES = {0: 0, 128: 3}  # CUtensorMapSwizzle, by bytes
_FETCH_256_BYTES = 3  # CUtensorMapL2promotion


def launch(variant: Variant, shape: Shape, outputs: Sequence[torch.Tensor], **parameters: Parameter) -> None:
    """`parameters` are in the order of the kernel's own."""
    if diversion := current_diversion():
        buffers = Buffers(diversion.is_known)
        diversion.on_launch(_described(variant, shape, parameters, diversion, buffers), buffers.tensors)
        return
    driver, device = _driver(), outputs[0].device
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    driver.call("cuCtxPushCurrent", _context(device.index))
    try:
        values = [to_bytes(parameter, _encode) for parameter in parameters.values()]
        driver.launch(_function(variant, device.index), shape, values, stream)
    finally:
        driver.call("cuCtxPopCurrent")


def _described(
    variant: Variant,
    shape: Shape,
    parameters: Mapping[str, Parameter],
    diversion: Diversion,
    buffers: Buffers,
) -> Launch:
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
    return _driver().handle("cuDevicePrimaryCtxRetain", device_index)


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
    strides_bytes = tuple(stride * element_bytes for stride in strides)
    layout = shape, strides_bytes, box, (1,) * len(box), _SWIZZLES[swizzle]
    return _driver().encode(TiledMap(_UNSIGNED_TYPES[element_bytes], address, *layout), _FETCH_256_BYTES)
