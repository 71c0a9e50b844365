"""The shim as a whole: installing it, and what the launch recorder asks of it."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import checkpoint

from unrace.model.cards import Card
from unrace.plumbing.patching import Patches
from unrace.sources.tensors import unwrap
from unrace.virtual.shim import stand_ins, storages
from unrace.virtual.shim.devices import DeviceMode
from unrace.virtual.shim.values import Placement, ValueMode

_DETERMINISM_CHECKS = {"default": lambda tensor: (tensor.shape, tensor.dtype), "none": lambda _: None}


class Machine:
    """`on_read` hears what the program reads that was not computed; `on_unseen`, of kernels out of sight."""

    def __init__(
        self, card: Card, on_read: Callable[[str], None], on_unseen: Callable[[str, str], None]
    ) -> None:
        placement = Placement()
        self._card = card
        self._on_read = on_read
        self._on_unseen = on_unseen
        self._addressed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._devices = DeviceMode(placement, on_read, self._note_address)
        self._values = ValueMode(placement, on_read, on_unseen, self._as_program)

    @contextmanager
    def installed(self) -> Iterator[None]:
        with Patches() as patches:
            torch.default_generator.manual_seed(0)  # Integer inputs are part of a launch's identity.
            stand_ins.install(patches, self._card)
            patches.set(torch, "compile", self._compile)
            self._adapt_checkpoints(patches)
            # Recomputation compares devices, once from inside a torch call, where all is on the CPU.
            patches.set(checkpoint, "_allowed_determinism_checks_to_fns", _DETERMINISM_CHECKS)
            backward, start = torch.autograd._engine_run_backward, threading.Thread._bootstrap_inner  # type: ignore[attr-defined]
            # Torch leaves a function mode while it handles `backward`, and modes belong to a thread.
            patches.set(torch.autograd, "_engine_run_backward", self._as_program()(backward))
            patches.set(threading.Thread, "_bootstrap_inner", self._in_thread()(start))
            with self._in_thread():
                yield

    def is_known(self, tensor: Any) -> bool:
        with torch._C.DisableTorchFunction():
            state = storages.state_of(tensor) if isinstance(tensor, torch.Tensor) else storages.State()
        return not state.unknown and not state.blank

    def wrote(self, kernel: str, tensors: Iterable[Any], *, indirect: bool) -> None:
        """A kernel that writes through loaded pointers may reach any tensor whose address was taken."""
        with torch._C.DisableTorchFunction():
            for tensor in map(unwrap, tensors):
                if isinstance(tensor, torch.Tensor):
                    storages.state_of(tensor).forget(f"the output of {kernel}")
            for storage in self._addressed if indirect else ():
                storages.storage_state(storage).forget(f"the output of {kernel}")

    def _adapt_checkpoints(self, patches: Patches) -> None:
        save, restore = torch.save, torch.serialization.default_restore_location

        @functools.wraps(save)
        def save_noting_reads(obj: Any, *args: Any, **kwargs: Any) -> None:
            with torch._C.DisableTorchFunction():
                origins = {storages.state_of(tensor).unknown for tensor in storages.tensors_in(obj)}
            for origin in sorted(filter(None, origins)):
                self._on_read(origin)
            save(obj, *args, **kwargs)

        def restore_here(storage: Any, location: str) -> Any:
            if not location.startswith("cuda"):
                return restore(storage, location)
            storages.storage_state(storage.untyped()).on_device = True
            return storage

        patches.set(torch, "save", save_noting_reads)
        patches.set(torch.serialization, "default_restore_location", restore_here)

    def _note_address(self, tensor: Any) -> None:
        if torch._C._has_storage(tensor):
            self._addressed.add(tensor.untyped_storage())

    @contextmanager
    def _as_program(self) -> Iterator[None]:
        with torch._C._EnableTorchFunction(), self._devices:
            yield

    @contextmanager
    def _in_thread(self) -> Iterator[None]:
        with self._devices, self._values:
            yield

    def _compile(self, model: Any = None, **options: Any) -> Any:
        """Inductor needs a GPU, so the model runs eagerly."""
        if model is None:
            return self._compile
        name = getattr(model, "__qualname__", type(model).__name__)
        reason = f"{name} ran eagerly, and the kernels of torch.compile are captured only on a GPU"
        if isinstance(model, torch.nn.Module):
            model.register_forward_pre_hook(lambda *_: self._on_unseen("torch.compile", reason))
            return model

        @functools.wraps(model)
        def eager(*args: Any, **kwargs: Any) -> Any:
            self._on_unseen("torch.compile", reason)
            return model(*args, **kwargs)

        return eager
