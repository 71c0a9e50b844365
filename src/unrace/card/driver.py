"""The few calls that unrace makes into NVIDIA's driver, through ctypes, so that only the driver is needed."""

import ctypes
import itertools
import struct
from collections.abc import Mapping, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from unrace.model.errors import ToolError
from unrace.model.launch import Dim3, Launch

CLUSTER_DIMENSION, PROGRAMMATIC_SERIALIZATION = 4, 6  # CUlaunchAttributeID
PER_THREAD_STREAM = 2
_SM_COUNT, _MAJOR, _MINOR, _MAX_SMEM = 16, 75, 76, 97  # CUdevice_attribute
_PTX_TARGET, _DYNAMIC_SMEM, _CARVEOUT, _LARGE_CLUSTERS = 5, 8, 9, 14  # CUfunction_attribute
_NON_BLOCKING = 1


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("smem", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


@dataclass(frozen=True)
class Device:
    name: str
    arch: str
    sm_count: int
    max_smem_bytes: int


@dataclass(frozen=True)
class Shape:
    """How a kernel is started."""

    grid: Dim3
    block: Dim3
    smem: int = 0
    cluster: Dim3 | None = None
    dependent: bool = False

    @classmethod
    def configured(
        cls, grid: Sequence[int], block: Sequence[int], smem: int, attributes: Mapping[int, Sequence[int]]
    ) -> "Shape":
        """`attributes` holds the first words of each launch attribute, by its id."""
        cluster = attributes.get(CLUSTER_DIMENSION)
        dependent = bool(attributes.get(PROGRAMMATIC_SERIALIZATION, (0,))[0])
        return cls(_dim3(grid), _dim3(block), smem, _dim3(cluster) if cluster else None, dependent)

    def launch(self, ptx: str, kernel: str, **details: Any) -> Launch:
        return Launch(
            ptx,
            kernel,
            grid=self.grid,
            block=self.block,
            cluster=self.cluster,
            smem=self.smem,
            dependent_launch=self.dependent,
            **details,
        )


def _dim3(values: Sequence[int]) -> Dim3:
    return values[0], values[1], values[2]


@dataclass(frozen=True)
class TiledMap:
    """The arguments of `cuTensorMapEncodeTiled` that decide what a copy touches, in the driver's codes."""

    data_type: int
    address: int
    shape: tuple[int, ...]
    strides_bytes: tuple[int, ...]
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    swizzle: int


class DriverError(ToolError):
    """A driver call failed. After a kernel's fault every later call in the process fails too."""


def open_driver(*, initialise: bool = True) -> "Driver":
    """An observer does not `initialise`: the program may yet choose its devices, or fork."""
    try:
        driver = Driver(ctypes.CDLL("libcuda.so.1"))
        if initialise:
            driver.call("cuInit", 0)
    except OSError:
        raise ToolError("there is no NVIDIA driver on this machine") from None
    except DriverError as error:
        raise ToolError(f"the NVIDIA driver found no usable GPU ({error})") from None
    return driver


class Driver:
    """Handles and device addresses are plain integers. Calls act on the thread's current context."""

    def __init__(self, library: Any) -> None:
        self._library = library

    def call(self, name: str, *arguments: Any) -> None:
        if not hasattr(self._library, name):
            raise DriverError(f"the NVIDIA driver is too old to have {name}")
        wide = (c_uint64(each) if isinstance(each, int) else each for each in arguments)
        if status := getattr(self._library, name)(*wide):
            text = c_char_p()
            self._library.cuGetErrorString(status, byref(text))
            raise DriverError(f"{name}: {(text.value or b'error %d' % status).decode()}")

    def query(self, kind: Any, name: str, *arguments: Any) -> Any:
        """The result of a call whose first parameter receives it."""
        result = kind()
        self.call(name, byref(result), *arguments)
        return result.value

    def use_first_device(self) -> None:
        self.call("cuCtxSetCurrent", self.query(c_void_p, "cuDevicePrimaryCtxRetain", 0))

    def device(self, ordinal: int | None = None) -> Device:
        """By default, that of the current context."""
        ordinal = self.query(c_int, "cuCtxGetDevice") if ordinal is None else ordinal
        name = ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name, len(name), ordinal)
        major, minor, sm_count, max_smem = (
            self.query(c_int, "cuDeviceGetAttribute", each, ordinal)
            for each in (_MAJOR, _MINOR, _SM_COUNT, _MAX_SMEM)
        )
        return Device(name.value.decode(), f"sm_{major}{minor}", sm_count, max_smem)

    def allocate(self, size_bytes: int) -> int:
        return self.query(c_uint64, "cuMemAlloc_v2", max(size_bytes, 1))

    def allocation(self, address: int) -> tuple[int, int] | None:
        """The start and size of the device allocation that holds `address`, if one does."""
        size = c_size_t()
        try:
            return self.query(c_uint64, "cuMemGetAddressRange_v2", byref(size), address), size.value
        except DriverError:
            return None

    def write(self, address: int, data: bytes) -> None:
        self.call("cuMemcpyHtoD_v2", address, data, len(data))

    def read(self, address: int, size_bytes: int, stream: int = 0) -> bytes:
        """Device memory as it is once the work now queued on `stream` is done."""
        data = ctypes.create_string_buffer(size_bytes)
        self.call("cuMemcpyDtoHAsync_v2", data, address, size_bytes, stream)
        self.call("cuStreamSynchronize", stream)
        return data.raw

    def copy(self, destination: int, source: int, size_bytes: int) -> None:
        self.call("cuMemcpyDtoD_v2", destination, source, size_bytes)

    def clear(self, address: int, size_bytes: int, stream: int = 0) -> None:
        self.call("cuMemsetD8Async", address, 0, size_bytes, stream)

    def new_stream(self) -> int:
        return self.query(c_void_p, "cuStreamCreate", _NON_BLOCKING)

    def is_recording(self, stream: int) -> bool:
        """Whether work on this stream goes into a CUDA graph, so that it must not be waited for."""
        status = c_int()
        self.call("cuStreamIsCapturing", stream, byref(status))
        return status.value != 0

    def synchronize(self) -> None:
        self.call("cuCtxSynchronize")

    def load(self, image: bytes) -> int:
        """A module from a cubin, or from PTX text, which the driver compiles."""
        return self.query(c_void_p, "cuModuleLoadData", image)

    def function(self, module: int, name: str, smem: int = 0, *, large_clusters: bool = False) -> int:
        function = self.query(c_void_p, "cuModuleGetFunction", module, name.encode())
        self.call("cuFuncSetAttribute", function, _DYNAMIC_SMEM, smem)
        if large_clusters:
            self.call("cuFuncSetAttribute", function, _LARGE_CLUSTERS, 1)
        return function

    def identify(self, handle: int) -> tuple[int, int]:
        """The function that a launch's handle stands for, and the library or module that it came from."""
        try:
            library = self.query(c_void_p, "cuKernelGetLibrary", handle)
        except DriverError:
            return handle, self.query(c_void_p, "cuFuncGetModule", handle)
        return self.query(c_void_p, "cuKernelGetFunction", handle), library

    def library_function(self, library: int, name: str) -> int | None:
        try:
            kernel = self.query(c_void_p, "cuLibraryGetKernel", library, name.encode())
            return self.query(c_void_p, "cuKernelGetFunction", kernel)
        except DriverError:
            return None

    def function_name(self, function: int) -> str:
        return self.query(c_char_p, "cuFuncGetName", function).decode(errors="replace")

    def parameter_places(self, function: int) -> list[tuple[int, int]]:
        """The offset and size of each of a kernel's parameters."""
        places, offset, size = [], c_size_t(), c_size_t()
        for position in itertools.count():
            try:
                self.call("cuFuncGetParamInfo", function, position, byref(offset), byref(size))
            except DriverError:
                break
            places.append((offset.value, size.value))
        return places

    def ptx_target(self, function: int) -> int:
        """The virtual architecture that a loaded kernel was compiled from: 90 for compute_90."""
        return self.query(c_int, "cuFuncGetAttribute", _PTX_TARGET, function)

    def prefer_shared_memory(self, function: int) -> None:
        """Lets a kernel share an SM with one that needs all of its shared memory."""
        self.call("cuFuncSetAttribute", function, _CARVEOUT, 100)

    def launch(self, function: int, shape: Shape, parameters: Sequence[bytes | int], stream: int = 0) -> None:
        """Queue a kernel. An integer parameter is passed as 64 bits."""
        settings: list[tuple[int, tuple[int, ...]]] = []
        if shape.cluster and shape.cluster != (1, 1, 1):
            settings.append((CLUSTER_DIMENSION, shape.cluster))
        if shape.dependent:
            settings.append((PROGRAMMATIC_SERIALIZATION, (1,)))
        attributes = (LaunchAttribute * len(settings))(
            *(LaunchAttribute(key, 0, value) for key, value in settings)
        )
        config = LaunchConfig(shape.grid, shape.block, shape.smem, stream, attributes, len(settings))
        values = [
            ctypes.create_string_buffer(struct.pack("<Q", each) if isinstance(each, int) else each)
            for each in parameters
        ]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        self.call("cuLaunchKernelEx", byref(config), function, pointers, None)

    def encode(self, tiled: TiledMap) -> bytes:
        """The 128 bytes of a tensor map."""
        room = ctypes.create_string_buffer(256)
        aligned = -(-ctypes.addressof(room) // 128) * 128
        rank = len(tiled.box)
        wide, narrow = c_uint64 * rank, c_uint * rank
        arrays = (
            wide(*tiled.shape),
            wide(*tiled.strides_bytes),
            narrow(*tiled.box),
            narrow(*tiled.element_strides),
        )
        self.call(
            "cuTensorMapEncodeTiled",
            aligned,
            tiled.data_type,
            rank,
            tiled.address,
            *arrays,
            0,
            tiled.swizzle,
            0,
            0,
        )
        return ctypes.string_at(aligned, 128)
