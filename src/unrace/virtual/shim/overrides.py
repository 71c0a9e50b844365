"""Python kernels that a library registers for CUDA: for its own operators or, like FlagGems, torch's."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from unrace.plumbing.patching import Patches
from unrace.streams.torch_operators import has_kernel, tensors_in
from unrace.virtual.shim.storages import state_of

_Key = torch._C.DispatchKey
_COMPOSITE = _Key.CompositeImplicitAutograd
_ATEN_KERNELS: dict[Any, Callable[..., Any]] = {}


def python_kernel(func: Any) -> Callable[..., Any] | None:
    name = func.name().replace("::", "/")
    if func.namespace == "aten":  # Called directly, since the dispatcher takes no number for a tensor.
        return _ATEN_KERNELS.get(func) if f"{name}/CUDA" in torch.library._impls else None
    if any(f"{name}/{key}" in torch.library._impls for key in ("CUDA", "CompositeExplicitAutograd")):
        return partial(func.redispatch, torch._C.DispatchKeySet(_Key.CUDA))
    return None


def install(patches: Patches, as_program: Callable[[], AbstractContextManager[Any]]) -> None:
    """Autograd would take a composite operator apart for a CPU tensor, and the kernel would never be reached.

    So it gets a kernel for the CPU too, for as long as the library keeps its own.
    """

    def register(original: Any, library: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        given = dict(zip(("op_name", "fn", "dispatch_key"), args, strict=False)) | kwargs
        key, name = given.get("dispatch_key") or library.dispatch_key, given["op_name"]
        if library.ns != "aten" or key not in ("CUDA", "AutogradCUDA") or not isinstance(name, str):
            return
        packet, _, overload = name.removeprefix("aten::").partition(".")
        func = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
        if func is None:
            return
        own = (
            partial(given["fn"], torch._C.DispatchKeySet(_Key.CUDA))
            if given.get("with_keyset")
            else given["fn"]
        )
        if key == "CUDA":
            _ATEN_KERNELS[func] = own
        if has_kernel(func, _Key.CPU) or not has_kernel(func, _COMPOSITE):
            return

        def kernel(*args: Any, **kwargs: Any) -> Any:
            with torch._C.DisableTorchFunction():
                if not any(state_of(each).on_device for each in tensors_in((args, kwargs))):
                    return func._op_dk(_COMPOSITE, *args, **kwargs)
            with as_program():
                return own(*args, **kwargs)

        original(name, kernel, key.replace("CUDA", "CPU"))

    patches.wrap(torch.library.Library, "impl", register)
