"""Lets torch's tracers see CUDA tensors in a build that has no CUDA."""

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from unrace.plumbing.patching import Patches

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
_GUARDS = "_ZN3c104impl26device_guard_impl_registryE"
_CUDA_SLOT, _META_SLOT = 1, 14  # c10::DeviceType


def install(patches: Patches) -> None:
    patches.set(fake_tensor, "init_gpu_context", lambda _: None)
    patches.set(fake_tensor.FakeTensorMode, "avoid_device_init", True)


def is_tracing(types: Iterable[type]) -> bool:
    """Whether a call with arguments of these types is for a tracer, and not for the shim."""
    is_faking = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return is_faking or fake_tensor.FakeTensor in types


def has_runtime() -> bool:
    return torch.backends.cuda.is_built() and torch._C._cuda_getDeviceCount() > 0


@cache
def _guards() -> Any:
    library = ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("libc10.*"))))
    return (ctypes.c_void_p * (_META_SLOT + 1)).in_dll(library, _GUARDS)


@contextmanager
def idle_device_guard() -> Iterator[None]:
    """Even indexing a fake CUDA tensor switches devices, so CUDA borrows the meta device's guard.

    A CUDA build that runs on the stand-in for the runtime has a working guard of its own.
    """
    if has_runtime():
        yield
        return
    guards = _guards()
    previous, guards[_CUDA_SLOT] = guards[_CUDA_SLOT], guards[_META_SLOT]
    try:
        yield
    finally:
        guards[_CUDA_SLOT] = previous


@contextmanager
def faking(device: torch.device) -> Iterator[None]:
    """Every fake tensor made meanwhile is on `device`."""
    create = getattr(fake_tensor.FakeTensor.__new__, "original", fake_tensor.FakeTensor.__new__)

    def placed(given: Any) -> Any:
        return given if torch.device(given).type == "meta" else device

    def create_there(cls: Any, fake_mode: Any, elem: Any, *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.pop("device")
        return create(cls, fake_mode, elem, placed(given), *args[1:], **kwargs)

    def assign(tensor: Any, name: str, value: Any) -> None:
        """A view is given its real tensor's device afterwards."""
        object.__setattr__(tensor, name, placed(value) if name == "fake_device" else value)

    create_there.original = create  # type: ignore[attr-defined]
    with Patches() as patches:
        patches.set(fake_tensor.FakeTensor, "__new__", staticmethod(create_there))
        patches.set(fake_tensor.FakeTensor, "__setattr__", assign)
        patches.set(fake_tensor.FakeTensorMode, "cache", {})  # Its entries name devices.
        yield


def move_to_cuda(graph: Any, inputs: Any) -> None:
    """Change a graph that was traced on the CPU, in place."""
    values = list(inputs)
    for module in graph.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.args, node.kwargs = tree_map_only(
                torch.device, lambda _: CUDA, (node.args, dict(node.kwargs))
            )
            values += tree_leaves(node.meta.get("val"))
    for value in values:
        if isinstance(value, fake_tensor.FakeTensor):
            value.fake_device = CUDA
    graph.recompile()
