"""Runs compiled extensions, on a CUDA build of torch whose runtime is the stand-in.

C++ code must see true CUDA tensors. So each tensor crosses into an extension as a CUDA tensor over the same
memory, and crosses back as the shim's. The operators that the extension calls cross back too, and run on the
CPU.
"""

import functools
import sys
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import BuiltinFunctionType
from typing import Any

import torch

from unrace.model.results import Gap
from unrace.plumbing.importing import when_imported
from unrace.plumbing.patching import Patches
from unrace.streams.torch_operators import has_kernel, tensors_in
from unrace.virtual.gpu import Gpu
from unrace.virtual.shim import storages
from unrace.virtual.shim.dlpack import Exchange, as_cuda_capsule
from unrace.virtual.shim.fake_devices import has_runtime
from unrace.virtual.shim.storages import TensorMemory, map_tensors, plain_torch, state_of

_Key = torch._C.DispatchKey
_CUDA_LIBRARIES = {"libcudart", "libcuda", "libc10_cuda", "libtorch_cuda"}


class Extensions:
    """`locate` lets kernels find a tensor by its address."""

    def __init__(self, gpu: Gpu, locate: Callable[[Any], None]) -> None:
        self._gpu, self._locate = gpu, locate
        self._own_namespaces = {name.partition("::")[0] for name in torch._C._dispatch_get_all_op_names()}

    def install(self, patches: Patches) -> None:
        def load(original: Any, _: Any, args: Any, kwargs: Any) -> None:
            original(*args, **kwargs)
            is_torchs = args[0].__name__.partition(".")[0] in ("torch", *sys.stdlib_module_names)
            needed = set() if is_torchs else _libraries_of(getattr(args[0], "__file__", None) or "")
            if "libc10" in needed and needed & _CUDA_LIBRARIES:
                self._adopt(args[0])

        if not self._gpu.card.is_amd:
            Exchange(self._gpu, self._locate, self._relocate).install(patches)
        if torch.backends.cuda.is_built():
            patches.wrap(ExtensionFileLoader, "exec_module", load)
            patches.callback(when_imported("tvm_ffi", lambda: self._adopt_ffi_modules(patches)))

    @functools.cached_property
    def can_run(self) -> bool:
        """Not if torch has no CUDA, or had loaded NVIDIA's runtime before unrace started."""
        if not (self._gpu.has_libraries and has_runtime()):
            return False
        with plain_torch():
            torch._C._cuda_init()
        return True

    def is_compiled(self, func: Any, *keys: Any) -> bool:
        """Whether an extension gave this operator a kernel in C++ under one of these keys."""
        if getattr(func, "namespace", "aten") in self._own_namespaces:
            return False
        name = func.name().replace("::", "/")
        return any(has_kernel(func, key) and f"{name}/{key.name}" not in torch.library._impls for key in keys)

    def call(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            originals = {id(each): each for each in tensors_in((args, kwargs))}
            aliases = {key: self.to_cuda(each) for key, each in originals.items()}
            self._choose_stream()
            args, kwargs = map_tensors(lambda each: aliases[id(each)], (args, kwargs))
            result = function(*args, **kwargs)
            if any(each.grad_fn for each in tensors_in(result) if each.is_cuda):
                self._gpu.observer.unchecked(
                    name, Gap("the gradients that it records in C++ are not followed")
                )
            returned = {id(alias): originals[key] for key, alias in aliases.items()}
            return map_tensors(
                lambda each: returned[id(each)] if id(each) in returned else self.to_shim(each), result
            )

    def to_cuda(self, tensor: Any) -> Any:
        if not state_of(tensor).on_device:
            return tensor
        storages.materialise(tensor)
        self._locate(tensor)
        with plain_torch():
            alias = torch._C._from_dlpack(as_cuda_capsule(tensor))
        return alias.requires_grad_(tensor.requires_grad and torch.is_grad_enabled())

    def to_shim(self, tensor: Any) -> Any:
        return self._relocate(tensor) if tensor.is_cuda else tensor

    def _relocate(self, tensor: Any) -> Any:
        """The shim's tensor over the same memory."""
        with plain_torch():
            if not tensor.numel():
                found = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
            else:
                storage, start = self._storage_at(tensor.data_ptr())
                offset = (tensor.data_ptr() - start) // tensor.element_size()
                found = storages.view(storage, tensor.dtype, offset, tensor.shape, tensor.stride())
            state_of(found).on_device = True
        return found

    def _storage_at(self, address: int) -> tuple[Any, int]:
        """Memory that the extension took from CUDA itself gets a storage over it."""
        if (allocation := self._gpu.memory.at(address)) is None:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if isinstance(allocation, TensorMemory):
            return allocation.storage, allocation.address
        storage = torch.from_numpy(allocation.contents()).untyped_storage()
        storages.storage_state(storage).unknown = allocation.uncomputed
        return storage, allocation.address

    def _choose_stream(self) -> None:
        handle = self._gpu.queues.current.handle
        stream = (
            torch._C._cuda_getStreamFromExternal(handle, 0) if handle else torch._C._cuda_getDefaultStream(0)
        )
        torch._C._cuda_setStream(*stream)

    def _adopt(self, owner: Any) -> None:
        """Its functions, and the methods of its classes."""
        for name, member in list(vars(owner).items()):
            if isinstance(member, BuiltinFunctionType) or type(member).__name__ == "instancemethod":
                if not name.startswith("_pybind"):
                    setattr(owner, name, self._crossing(name, getattr(owner, name)))
            elif type(member).__name__ == "pybind11_type" and not isinstance(owner, type):
                self._adopt(member)

    def _adopt_ffi_modules(self, patches: Patches) -> None:
        """FlashInfer, DeepGEMM and others load their C++ through TVM's foreign function interface."""
        import tvm_ffi

        adopted: list[Any] = []

        def load(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
            module = original(*args, **kwargs)
            if _libraries_of(args[0] if args else kwargs["path"]) & _CUDA_LIBRARIES:
                adopted.append(module)
            return module

        def get_function(original: Any, module: Any, args: Any, kwargs: Any) -> Any:
            function = original(*args, **kwargs)
            return (
                self._crossing(args[0] if args else kwargs["name"], function)
                if any(module is each for each in adopted)
                else function
            )

        patches.wrap(tvm_ffi, "load_module", load)
        patches.wrap(tvm_ffi.Module, "get_function", get_function)

    def _crossing(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def crossing(*args: Any, **kwargs: Any) -> Any:
            return self.call(name, function, args, kwargs) if self.can_run else function(*args, **kwargs)

        return crossing


def _libraries_of(path: str | Path) -> set[str]:
    """Those that a shared library links, without their versions."""
    from unrace.virtual.cuda.callers import needed_libraries

    return (
        {each.partition(".")[0] for each in needed_libraries(path)} if Path(path).suffix == ".so" else set()
    )
