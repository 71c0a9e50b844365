"""The few calls that unrace makes into NVIDIA's driver, through `cuda-bindings`."""

import ctypes
import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from unrace.model.errors import ToolError
from unrace.sources.cuda.shapes import Shape
from unrace.sources.cuda.tensor_maps import MAP_BYTES, TiledMap

_NAME_BYTES = 256


@dataclass(frozen=True)
class Device:
    name: str
    arch: str
    sm_count: int
    max_smem_bytes: int


class DriverError(ToolError):
    """A driver call failed. After a kernel's fault every later call in the process fails too."""


def open_driver(*, initialise: bool = True) -> "Driver":
    """An observer does not `initialise`: the program may yet choose its devices, or fork."""
    try:
        from cuda.bindings import driver as bindings

        bindings.cuDriverGetVersion()  # loads libcuda
    except ImportError:
        raise ToolError("the package cuda-bindings is not installed") from None
    except RuntimeError:
        raise ToolError("there is no NVIDIA driver on this machine") from None
    driver = Driver(bindings)
    try:
        if initialise:
            driver.call("cuInit", 0)
    except DriverError as error:
        raise ToolError(f"the NVIDIA driver found no usable GPU ({error})") from None
    return driver


class Driver:
    """Handles and device addresses are plain integers. Calls act on the thread's current context."""

    def __init__(self, bindings: Any) -> None:
        self._cuda = bindings

    def call(self, name: str, *arguments: Any) -> Any:
        """What the call yields: nothing, one value or a list of them."""
        try:
            status, *results = getattr(self._cuda, name)(*arguments)
        except RuntimeError:
            raise DriverError(f"the NVIDIA driver is too old to have {name}") from None
        if status != 0:
            _, text = self._cuda.cuGetErrorString(status)
            raise DriverError(f"{name}: {(text or b'error %d' % status).decode()}")
        return results[0] if len(results) == 1 else results or None

    def handle(self, name: str, *arguments: Any) -> int:
        return int(self.call(name, *arguments))

    def use_first_device(self) -> None:
        self.call("cuCtxSetCurrent", self.handle("cuDevicePrimaryCtxRetain", 0))

    def device(self, ordinal: int | None = None) -> Device:
        """By default, that of the current context."""
        ordinal = self.handle("cuCtxGetDevice") if ordinal is None else ordinal
        name = self.call("cuDeviceGetName", _NAME_BYTES, ordinal).partition(b"\0")[0]
        major, minor, sm_count, max_smem = (
            self.call(
                "cuDeviceGetAttribute",
                getattr(self._cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{each}"),
                ordinal,
            )
            for each in (
                "COMPUTE_CAPABILITY_MAJOR",
                "COMPUTE_CAPABILITY_MINOR",
                "MULTIPROCESSOR_COUNT",
                "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
            )
        )
        return Device(name.decode(), f"sm_{major}{minor}", sm_count, max_smem)

    def allocate(self, size_bytes: int) -> int:
        return self.handle("cuMemAlloc", max(size_bytes, 1))

    def allocation(self, address: int) -> tuple[int, int] | None:
        """The start and size of the device allocation that holds `address`, if one does."""
        try:
            start, size_bytes = self.call("cuMemGetAddressRange", address)
        except DriverError:
            return None
        return int(start), size_bytes

    def write(self, address: int, data: bytes) -> None:
        self.call("cuMemcpyHtoD", address, data, len(data))

    def read(self, address: int, size_bytes: int, stream: int = 0) -> bytes:
        """Device memory as it is once the work now queued on `stream` is done."""
        data = bytearray(size_bytes)
        self.call("cuMemcpyDtoHAsync", data, address, size_bytes, stream)
        self.call("cuStreamSynchronize", stream)
        return bytes(data)

    def copy(self, destination: int, source: int, size_bytes: int) -> None:
        self.call("cuMemcpyDtoD", destination, source, size_bytes)

    def clear(self, address: int, size_bytes: int, stream: int = 0) -> None:
        self.call("cuMemsetD8Async", address, 0, size_bytes, stream)

    def new_stream(self) -> int:
        return self.handle("cuStreamCreate", int(self._cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def is_blocking(self, stream: int) -> bool:
        """Whether it and the legacy default stream wait for each other."""
        return not self.call("cuStreamGetFlags", stream)

    def is_recording(self, stream: int) -> bool:
        """Whether work on this stream goes into a CUDA graph, so that it must not be waited for."""
        return self.call("cuStreamIsCapturing", stream) != 0

    def synchronize(self) -> None:
        self.call("cuCtxSynchronize")

    def load(self, image: bytes) -> int:
        """A module from a cubin, or from PTX text, which the driver compiles."""
        return self.handle("cuModuleLoadData", image)

    def function(self, module: int, name: str, smem: int = 0, *, large_clusters: bool = False) -> int:
        function = self.handle("cuModuleGetFunction", module, name.encode())
        self._set(function, "MAX_DYNAMIC_SHARED_SIZE_BYTES", smem)
        if large_clusters:
            self._set(function, "NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        return function

    def identify(self, handle: int) -> tuple[int, int]:
        """The function that a launch's handle stands for, and the library or module that it came from."""
        try:
            library = self.handle("cuKernelGetLibrary", handle)
        except DriverError:
            return handle, self.handle("cuFuncGetModule", handle)
        return self.handle("cuKernelGetFunction", handle), library

    def library_function(self, library: int, name: str) -> int | None:
        try:
            return self.handle(
                "cuKernelGetFunction", self.handle("cuLibraryGetKernel", library, name.encode())
            )
        except DriverError:
            return None

    def function_name(self, function: int) -> str:
        return self.call("cuFuncGetName", function).decode(errors="replace")

    def parameter_places(self, function: int) -> list[tuple[int, int]]:
        """The offset and size of each of a kernel's parameters."""
        places = []
        for position in itertools.count():
            try:
                offset, size_bytes = self.call("cuFuncGetParamInfo", function, position)
            except DriverError:
                break
            places.append((offset, size_bytes))
        return places

    def ptx_target(self, function: int) -> int:
        """The virtual architecture that a loaded kernel was compiled from: 90 for compute_90."""
        return self.call("cuFuncGetAttribute", self._attribute("PTX_VERSION"), function)

    def prefer_shared_memory(self, function: int) -> None:
        """Lets a kernel share an SM with one that needs all of its shared memory."""
        self._set(function, "PREFERRED_SHARED_MEMORY_CARVEOUT", 100)

    def launch(self, function: int, shape: Shape, parameters: Sequence[bytes | int], stream: int = 0) -> None:
        """Queue a kernel. An integer parameter is passed as 64 bits."""
        config = self._cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = shape.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = shape.block
        config.sharedMemBytes, config.hStream = shape.smem, stream
        config.attrs = attributes = self._launch_attributes(shape)
        config.numAttrs = len(attributes)
        values = [
            ctypes.create_string_buffer(struct.pack("<Q", each) if isinstance(each, int) else each)
            for each in parameters
        ]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        self.call("cuLaunchKernelEx", config, function, ctypes.addressof(pointers), 0)

    def encode(self, tiled: TiledMap, l2_promotion: int = 0) -> bytes:
        """The 128 bytes of a tensor map."""
        cuda = self._cuda
        corners = list(tiled.lower_corner), list(tiled.upper_corner)
        box = (
            (*corners, *tiled.box) if tiled.lower_corner else ([cuda.cuuint32_t(each) for each in tiled.box],)
        )
        encoded = self.call(
            "cuTensorMapEncodeIm2col" if tiled.lower_corner else "cuTensorMapEncodeTiled",
            cuda.CUtensorMapDataType(tiled.data_type),
            len(tiled.shape),
            tiled.address,
            [cuda.cuuint64_t(each) for each in tiled.shape],
            [cuda.cuuint64_t(each) for each in tiled.strides_bytes or (0,)],
            *box,
            [cuda.cuuint32_t(each) for each in tiled.element_strides],
            cuda.CUtensorMapInterleave(tiled.interleave),
            cuda.CUtensorMapSwizzle(tiled.swizzle),
            cuda.CUtensorMapL2promotion(l2_promotion),
            cuda.CUtensorMapFloatOOBfill(int(tiled.nan_fill)),
        )
        return ctypes.string_at(encoded.getPtr(), MAP_BYTES)

    def _attribute(self, name: str) -> Any:
        return getattr(self._cuda.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")

    def _set(self, function: int, attribute: str, value: int) -> None:
        self.call("cuFuncSetAttribute", function, self._attribute(attribute), value)

    def _launch_attributes(self, shape: Shape) -> list[Any]:
        ids, attributes = self._cuda.CUlaunchAttributeID, []
        if shape.cluster and shape.cluster != (1, 1, 1):
            attributes.append(cluster := self._cuda.CUlaunchAttribute())
            cluster.id, size = ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, cluster.value.clusterDim
            size.x, size.y, size.z = shape.cluster
        if shape.dependent:
            attributes.append(dependent := self._cuda.CUlaunchAttribute())
            dependent.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            dependent.value.programmaticStreamSerializationAllowed = 1
        return attributes
