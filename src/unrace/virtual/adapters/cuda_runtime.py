"""The CUDA runtime as the CuTe DSL's host code calls it. Pointers arrive as integers."""

import ctypes
from collections.abc import Callable
from ctypes import c_int32, c_uint64

from unrace.isa.ptx.parser import parse
from unrace.sources.cuda.shapes import LaunchConfig, Shape
from unrace.sources.cuda.usage import usage_of
from unrace.virtual.adapters.device import Device
from unrace.virtual.adapters.parameters import arguments

NOT_SUPPORTED = 801
_STATIC_SMEM = 1  # CUfunction_attribute
_SUCCEED = {"_cudaFuncSetAttribute", "_cudaKernelSetAttributeForDevice", "_cudaSetDevice"}


class Runtime:
    """Serves the host code of one module, whose kernels are `ptx`."""

    def __init__(self, device: Device, ptx: str, name: str) -> None:
        self._device = device
        self._name = name
        self._module = parse(ptx, f"{name}.ptx") if ptx else None
        self._kernels = self._module.kernels if self._module else []
        self._calls: dict[str, Callable[..., object]] = {
            "cuda_dialect_init_library_once": self._load_once,
            "_cudaLibraryLoadData": lambda library, *_: _store(c_uint64, library, 1),
            "_cudaLibraryGetKernel": self._find_kernel,
            "_cudaGetDevice": lambda ordinal: _store(c_int32, ordinal, 0),
            "_cudaDeviceGetAttribute": self._device_attribute,
            "_cuKernelGetAttribute": self._kernel_attribute,
            "_cudaLaunchKernelEx": self._launch_configured,
            "_cudaLaunchKernel": self._launch_plain,
        }

    def call(self, function: str, *arguments: int) -> int:
        """The status. An exception cannot cross the host code, so it is reported here."""
        try:
            if function in self._calls:
                self._calls[function](*arguments)
            elif function not in _SUCCEED:
                raise NotImplementedError("only a GPU can answer that")
        except Exception as error:
            self._device.on_unchecked(self._name, f"its host code calls {function.lstrip('_')}: {error}")
            return NOT_SUPPORTED
        return 0

    def _load_once(self, library: int, initialise: int, load: int, _set_error: int) -> None:
        if not c_uint64.from_address(library).value:
            ctypes.CFUNCTYPE(c_int32, c_uint64)(initialise)(library)
            ctypes.CFUNCTYPE(c_int32, c_uint64, c_int32)(load)(library, 0)

    def _find_kernel(self, handle: int, _library: int, name: int) -> None:
        names = [kernel.name for kernel in self._kernels]
        _store(c_uint64, handle, 1 + names.index(ctypes.string_at(name).decode()))

    def _device_attribute(self, value: int, attribute: int, _ordinal: int) -> None:
        _store(c_int32, value, self._device.card.attribute(attribute))

    def _kernel_attribute(self, value: int, attribute: int, handle: int, _ordinal: int) -> None:
        if attribute != _STATIC_SMEM:
            raise NotImplementedError(f"kernel attribute {attribute} is not known")
        _store(c_int32, value, self._kernels[handle - 1].static_shared_bytes)

    def _launch_configured(self, address: int, handle: int, parameters: int) -> None:
        config = LaunchConfig.from_address(address)  # The runtime's has a wider `smem`, over the padding.
        settings = {each.id: each.value for each in config.attributes[: config.attribute_count]}
        self._launch(
            handle,
            parameters,
            Shape.configured(config.grid, config.block, config.smem, settings),
            config.stream or 0,
        )

    def _launch_plain(self, handle: int, *rest: int) -> None:
        grid_x, grid_y, grid_z, block_x, block_y, block_z, parameters, smem, stream = rest
        self._launch(
            handle, parameters, Shape((grid_x, grid_y, grid_z), (block_x, block_y, block_z), smem), stream
        )

    def _launch(self, handle: int, parameters: int, shape: Shape, stream: int) -> None:
        assert self._module is not None
        kernel, pointers = self._kernels[handle - 1], self._device.pointers()
        addresses = (c_uint64 * len(kernel.params)).from_address(parameters)
        values = [
            ctypes.string_at(at, each.size_bytes) for at, each in zip(addresses, kernel.params, strict=True)
        ]
        args = arguments(usage_of(self._module.text, kernel.name), values, pointers)
        launch = shape.launch(self._module.text, kernel.name, args=args, ptx_name=self._module.name)
        self._device.start(launch, pointers.tensors, stream)


def _store(kind: type[c_int32 | c_uint64], address: int, value: int) -> None:
    kind.from_address(address).value = value
