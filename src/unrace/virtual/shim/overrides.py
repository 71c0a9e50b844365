"""Python kernels that a library registers for CUDA: for its own operators or, like FlagGems, torch's."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from unrace.plumbing.patching import Patches
from unrace.streams.torch_operators import tensors_in
from unrace.virtual.shim.storages import state_of

_Key = torch._C.DispatchKey
_COMPOSITE = _Key.CompositeImplicitAutograd


def has_python_kernel(func: Any) -> bool:
    keys = ("CUDA",) if func.namespace == "aten" else ("CUDA", "CompositeExplicitAutograd")
    name = func.name().replace("::", "/")
    return any(f"{name}/{key}" in torch.library._impls for key in keys)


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
        if (
            func is None
            or func.has_kernel_for_dispatch_key(_Key.CPU)
            or not func.has_kernel_for_dispatch_key(_COMPOSITE)
        ):
            return

        def kernel(*args: Any, **kwargs: Any) -> Any:
            with torch._C.DisableTorchFunction():
                if not any(state_of(each).on_device for each in tensors_in((args, kwargs))):
                    return func._op_dk(_COMPOSITE, *args, **kwargs)
            with as_program():
                return given["fn"](*args, **kwargs)

        original(name, kernel, key.replace("CUDA", "CPU"))

    patches.wrap(torch.library.Library, "impl", register)
