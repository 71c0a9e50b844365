"""The CUDA runtime as the CuTe DSL's host code calls it. Pointers arrive as integers."""

import ctypes
from collections.abc import Callable
from ctypes import c_int32, c_uint64

from unrace.capture.adapters.device import Device
from unrace.capture.adapters.parameters import arguments
from unrace.gpu.driver import CLUSTER_DIMENSION, PROGRAMMATIC_SERIALIZATION, LaunchConfig
from unrace.launch import Dim3, Launch
from unrace.ptx.parser import parse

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
        variables = self._kernels[handle - 1].variables.values()
        _store(c_int32, value, sum(each.size_bytes for each in variables if each.space == "shared"))

    def _launch_configured(self, address: int, handle: int, parameters: int) -> None:
        config = LaunchConfig.from_address(address)  # The runtime's has a wider `smem`, over the padding.
        settings = {each.id: tuple(each.value[:3]) for each in config.attributes[: config.attribute_count]}
        is_dependent = bool(settings.get(PROGRAMMATIC_SERIALIZATION, (0,))[0])
        shape = tuple(config.grid), tuple(config.block), config.smem
        self._launch(handle, parameters, *shape, settings.get(CLUSTER_DIMENSION), is_dependent)

    def _launch_plain(self, handle: int, *rest: int) -> None:
        grid_x, grid_y, grid_z, block_x, block_y, block_z, parameters, smem, _stream = rest
        self._launch(handle, parameters, (grid_x, grid_y, grid_z), (block_x, block_y, block_z), smem)

    def _launch(
        self,
        handle: int,
        parameters: int,
        grid: Dim3,
        block: Dim3,
        smem: int,
        cluster: Dim3 | None = None,
        is_dependent: bool = False,
    ) -> None:
        assert self._module is not None
        kernel, pointers = self._kernels[handle - 1], self._device.pointers()
        addresses = (c_uint64 * len(kernel.params)).from_address(parameters)
        values = [
            ctypes.string_at(at, each.size_bytes) for at, each in zip(addresses, kernel.params, strict=True)
        ]
        launch = Launch(
            self._module.text,
            kernel.name,
            grid=grid,
            block=block,
            cluster=cluster,
            smem=smem,
            args=arguments(kernel, values, pointers),
            dependent_launch=is_dependent,
            ptx_name=self._module.name,
        )
        self._device.launch(launch, kernel, pointers)


def _store(kind: type[c_int32 | c_uint64], address: int, value: int) -> None:
    kind.from_address(address).value = value
