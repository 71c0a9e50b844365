"""The CuTe DSL (4.9). Its compiled host code runs as it is, linked against a stand-in for the CUDA runtime.

So grids, tensor maps and scheduler parameters are the ones that a GPU would be given.
"""

import ctypes
import re
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from unrace.plumbing.patching import Patches
from unrace.virtual.adapters.cuda_runtime import Runtime
from unrace.virtual.adapters.device import Device
from unrace.virtual.adapters.exchange import OnDevice, for_tvm_ffi, map_tensors

_C_TYPES = {"i32": ctypes.c_int32}
_CALLBACKS: list[Any] = []  # Compiled code holds their addresses for as long as it lives.


def install(patches: Patches, device: Device) -> None:
    from cuda.bindings import runtime
    from cutlass.base_dsl.compiler import Compiler
    from cutlass.cutlass_dsl import CuTeDSL, CuteExperimentalDSL
    from cutlass.cutlass_dsl.cuda_jit_executor import CudaDialectJitCompiledFunction
    from cutlass.utils import HardwareInfo

    folder = patches.enter_context(tempfile.TemporaryDirectory(prefix="unrace-"))
    settings = {"_arch": device.target, "lineinfo": True, "keep_ptx": True, "dump_dir": folder}
    languages = CuTeDSL._get_dsl(), CuteExperimentalDSL._get_dsl()
    for language in languages:
        for name, value in {**settings, "no_cache": True, "disable_file_caching": True}.items():
            patches.set(language.envar, name, value)
    link = Compiler.jit

    def link_to_stand_in(compiler: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        language = next(each for each in languages if each.compiler_provider is compiler)
        dump = Path(language.compile_options.full_ptx_path)
        ptx = dump.read_text(encoding="utf-8").rstrip("\0") if language.num_kernels else ""
        _redirect(module, Runtime(device, ptx, re.sub(r"^cutlass_+(call_+)?", "", dump.name)[:60]))
        return link(compiler, module, *args, **kwargs)

    card = device.card
    patches.set(Compiler, "jit", link_to_stand_in)
    patches.set(CudaDialectJitCompiledFunction, "num_devices", 1)
    patches.set(runtime, "cudaLibraryUnload", lambda _: (0,))  # NVIDIA's own runtime, which never loaded it
    patches.set(HardwareInfo, "__init__", lambda *_, **__: None)
    patches.set(HardwareInfo, "get_device_multiprocessor_count", lambda _: card.sm_count)
    patches.set(HardwareInfo, "get_l2_cache_size_in_bytes", lambda _: card.l2_bytes)
    patches.set(
        HardwareInfo, "get_max_active_clusters", lambda _, cluster_size, **__: card.sm_count // cluster_size
    )
    _pass_tensors_as_cuda(patches, device)


def _redirect(module: Any, runtime: Runtime) -> None:
    """Give each runtime function that `module` declares a body that calls `runtime`."""
    from cutlass._mlir import ir

    with module.context, ir.Location.unknown():
        for declared in list(module.body.operations):
            if declared.operation.name != "llvm.func" or len(declared.regions[0].blocks):
                continue
            name = ir.StringAttr(declared.attributes["sym_name"]).value
            if name.startswith("_cu") or name.endswith("_library_once"):
                definition = ir.Module.parse(
                    _definition(name, str(declared.attributes["function_type"]), runtime)
                )
                definition.body.operations[0].move_before(declared)
                declared.operation.erase()


def _definition(name: str, signature: str, runtime: Runtime) -> str:
    result, listed = signature.removeprefix("!llvm.func<").removesuffix(")>").split(" (")
    types = [each.replace("ptr", "!llvm.ptr") for each in listed.split(", ") if each]
    header = (
        f"llvm.func internal @{name}({', '.join(f'%a{index}: {each}' for index, each in enumerate(types))})"
    )
    if result == "void":  # Unloading, which may happen after Python has gone.
        return f"{header} {{ llvm.return }}"
    prototype = ctypes.CFUNCTYPE(ctypes.c_int32, *(_C_TYPES.get(each, ctypes.c_uint64) for each in types))
    _CALLBACKS.append(callback := prototype(partial(runtime.call, name)))
    arguments = ", ".join(f"%a{index}" for index in range(len(types)))
    return f"""{header} -> i32 {{
        %address = llvm.mlir.constant({ctypes.cast(callback, ctypes.c_void_p).value} : i64) : i64
        %callee = llvm.inttoptr %address : i64 to !llvm.ptr
        %status = llvm.call %callee({arguments}) : !llvm.ptr, ({", ".join(types)}) -> i32
        llvm.return %status : i32
    }}"""


def _pass_tensors_as_cuda(patches: Patches, device: Device) -> None:
    import torch
    from cutlass.cute.runtime import _Tensor

    def convert_arguments(owner: type, method: str, convert: Callable[[Any], Any]) -> None:
        original = getattr(owner, method)

        def converting(this: Any, *args: Any, **kwargs: Any) -> Any:
            return original(this, *map_tensors(convert, args), **map_tensors(convert, kwargs))

        patches.set(owner, method, converting)

    data_ptr = torch.Tensor.data_ptr

    def traceable_data_ptr(tensor: Any) -> int:
        if type(tensor) in (torch.Tensor, torch.nn.Parameter):
            device.address_of(tensor)
        return data_ptr(tensor)

    patches.set(torch.Tensor, "data_ptr", traceable_data_ptr)
    convert_arguments(_Tensor, "__init__", partial(OnDevice, device=device))
    if find_spec("tvm_ffi"):
        from cutlass.cutlass_dsl import tvm_ffi_provider as ffi

        for owner in (ffi.TVMFFIJitCompiledFunction, ffi.TVMFFIJitCompiledFunctionWithKwargs):
            convert_arguments(owner, "__call__", partial(for_tvm_ffi, device=device))
