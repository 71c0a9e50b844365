"""TileLang (0.1.16). Its compiled host code runs as it is, and finds stand-ins for its kernels."""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from typing import Any
from unittest import mock

from unrace.isa.ptx.parser import parse
from unrace.isa.ptx.syntax import Module
from unrace.model.launch import Argument, Buffer, Launch
from unrace.plumbing.patching import Patches
from unrace.sources.cuda.tensor_maps import TiledMap, from_driver
from unrace.virtual.adapters.device import Device, Pointers
from unrace.virtual.adapters.exchange import for_tvm_ffi, map_tensors

_DEPENDENT = "tirx.use_programtic_dependent_launch"
_COOPERATIVE = "tirx.use_cooperative_launch"
_TAGS_WITHOUT_VALUE = (_DEPENDENT, _COOPERATIVE)
_TILED, _IM2COL = "__tvm_tensormap_create_tiled", "__tvm_tensormap_create_im2col"
_DO_NOTHING = (
    "__tvm_set_device",
    "__tvm_cuda_stream_set_access_policy_window",
    "__tvm_cuda_stream_reset_access_policy_window",
)


def install(patches: Patches, device: Device) -> None:
    from tilelang import tvm
    from tilelang.contrib import nvcc
    from tilelang.env import CacheState
    from tilelang.jit.adapter.tvm_ffi import TVMFFIKernelAdapter

    kernels, lowering = import_module("tilelang.jit.kernel"), import_module("tilelang.engine.lower")
    lowered: dict[Any, Module] = {}
    prepare, executable = (
        kernels.prepare_tvm_ffi_callee_allocated_outputs,
        TVMFFIKernelAdapter._get_executable,
    )

    def lower(function: Any, context: Any, **_: Any) -> Any:
        """As TileLang does, but the device code stops at PTX and is not linked into the host's module."""
        host, on_device, params, target, host_target = lowering.lower_to_host_device_ir(function, context)
        source = lowering.device_codegen_without_compile(on_device, context).inspect_source()
        lowered[on_device] = parse(_compile(source, target), f"{function.attrs['global_symbol']}.ptx")
        host = lowering.host_codegen(host, context)
        return lowering.CompiledArtifact(
            host, on_device, params, source, rt_mod=host, target=target, target_host=host_target
        )

    def get_executable(adapter: Any) -> Callable[..., Any]:
        call = _Call(device, lowered[adapter.device_mod], adapter.device_mod)
        return partial(call.run, executable(adapter))

    def compute_version(target: Any = None) -> str:
        target = target or tvm.target.Target.current()
        return version_of(target or tvm.target.Target({"kind": "cuda", "arch": device.target}))

    version_of = nvcc.get_target_compute_version
    patches.set(nvcc, "get_target_compute_version", compute_version)
    patches.set(CacheState, "_enabled", False)
    patches.enter_context(mock.patch.dict(os.environ, TILELANG_EMIT_LINE_DIRECTIVES="2"))
    patches.set(lowering, "_lower_with_context_impl", lower)
    patches.set(TVMFFIKernelAdapter, "_get_executable", get_executable)
    patches.set(
        kernels,
        "prepare_tvm_ffi_callee_allocated_outputs",
        lambda function, outputs, **_: prepare(function, outputs, supports_callee_allocated_outputs=False),
    )


def _compile(source: str, target: Any) -> str:
    from tilelang import tvm
    from tilelang.contrib import nvcc

    settings = tvm.transform.PassContext.current().config
    options = nvcc.default_compile_options(settings.get("tl.device_compile_flags", None))
    if settings.get("tl.enable_fast_math", False):
        options.append("--use_fast_math")
    arch = [f"-arch=sm_{nvcc.get_target_arch_and_code(target)[0]}"]
    return bytes(nvcc.compile_cuda(source, "ptx", arch, options=options)).decode()


class _Call:
    """One call of a host function. `functions` are the kernels in TileLang's IR, and `module` their PTX."""

    # Host code looks a function up once, so what it finds must outlast the call that it was made for.
    current: "_Call"

    def __init__(self, device: Device, module: Module, functions: Any) -> None:
        self._device = device
        self._module = module
        self._functions = {str(each.attrs["global_symbol"]): each for each in functions.functions.values()}
        self._maps: dict[int, TiledMap] = {}

    def run(self, executable: Callable[..., Any], *args: Any) -> Any:
        _Call.current = self
        with _standing_in((*_DO_NOTHING, _TILED, _IM2COL, *self._functions)):
            return executable(*map_tensors(partial(for_tvm_ffi, device=self._device), args))

    def serve(self, function: str, *args: Any) -> None:
        if function == _TILED:
            self._encode(*args)
        elif function == _IM2COL:
            self._encode_im2col(*args)
        elif function not in _DO_NOTHING:
            self._launch(function, *args)

    def _encode(self, place: Any, data_type: int, rank: int, address: Any, *rest: int) -> None:
        shape, strides, box, steps = (rest[rank * index :][:rank] for index in range(4))
        interleave, swizzle, _promotion, fill = rest[4 * rank :][:4]
        self._maps[place.value] = TiledMap(
            data_type, address.value, shape, strides[1:], box, steps, swizzle, bool(fill), interleave
        )

    def _encode_im2col(self, place: Any, data_type: int, rank: int, address: Any, *rest: int) -> None:
        shape, strides, steps = (rest[rank * index :][:rank] for index in range(3))
        corners = rest[3 * rank :][: rank - 2], rest[4 * rank - 2 :][: rank - 2]
        pixels, channels, interleave, swizzle, _promotion, fill = rest[-6:]
        layout = shape, strides[1:], (channels, pixels), steps
        self._maps[place.value] = TiledMap(
            data_type, address.value, *layout, swizzle, bool(fill), interleave, *corners
        )

    def _launch(self, name: str, *values: Any) -> None:
        function, pointers = self._functions[name], self._device.pointers()
        names = tuple(parameter.name for parameter in function.params)
        tags = [str(tag) for tag in function.attrs["tirx.kernel_launch_params"]]
        sizes = dict(
            zip((tag for tag in tags if tag not in _TAGS_WITHOUT_VALUE), values[len(names) :], strict=True)
        )
        grid, block, cluster = (
            (sizes.get(f"{prefix}x", 1), sizes.get(f"{prefix}y", 1), sizes.get(f"{prefix}z", 1))
            for prefix in ("blockIdx.", "threadIdx.", "tir.cluster_dim_")
        )
        launch = Launch(
            self._module.text,
            name,
            grid=grid,
            block=block,
            cluster=cluster if cluster != (1, 1, 1) else None,
            smem=sizes.get("tirx.use_dyn_shared_memory", 0),
            args={index: self._argument(values[index], each, pointers) for index, each in enumerate(names)},
            arg_names=names,
            dependent_launch=_DEPENDENT in tags,
            ptx_name=self._module.name,
            cooperative=_COOPERATIVE in tags,
        )
        self._device.start(launch, pointers.tensors)

    def _argument(self, value: Any, name: str, pointers: Pointers) -> Argument:
        if not isinstance(value, ctypes.c_void_p):
            return value if isinstance(value, float) else int(value or 0)
        if value.value not in self._maps:
            return pointers.buffer_at(value.value, name) or Buffer() if value.value else 0
        tiled = self._maps[value.value]
        return from_driver(tiled, pointers.buffer_at(tiled.address, name) or Buffer())


@cache
def _stand_in(name: str) -> Any:
    import tvm_ffi

    function = tvm_ffi.convert(lambda *args: _Call.current.serve(name, *args))
    # TVM lets go of it after Python has shut down, and freeing it then would crash.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(function))
    return function


@contextmanager
def _standing_in(names: Sequence[str]) -> Iterator[None]:
    import tvm_ffi

    previous = {name: tvm_ffi.get_global_func(name, allow_missing=True) for name in names}
    for name in names:
        tvm_ffi.register_global_func(name, _stand_in(name), override=True)
    try:
        yield
    finally:
        for name, replaced in previous.items():
            if replaced is None:
                tvm_ffi.remove_global_func(name)
            else:
                tvm_ffi.register_global_func(name, replaced, override=True)
