"""The shim as a whole: installing it, and what the launch recorder asks of it."""

import functools
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import checkpoint

from unrace.model.results import Gap
from unrace.plumbing.patching import Patches
from unrace.sources.tensors import unwrap
from unrace.streams.clocks import Stream
from unrace.streams.sites import call_site
from unrace.streams.torch_operators import tensors_in, touch
from unrace.streams.uses import Operation
from unrace.virtual.gpu import Gpu
from unrace.virtual.shim import fake_devices, overrides, stand_ins, storages
from unrace.virtual.shim.devices import DeviceMode
from unrace.virtual.shim.extensions import Extensions
from unrace.virtual.shim.operators import OperatorMode, Placement
from unrace.virtual.shim.storages import TensorMemory

_DETERMINISM_CHECKS = {"default": lambda tensor: (tensor.shape, tensor.dtype), "none": lambda _: None}


class Machine:
    def __init__(self, gpu: Gpu) -> None:
        placement = Placement()
        self._gpu, self._queues = gpu, gpu.queues
        self._addressed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._extensions = Extensions(gpu, self.address_of)
        self._devices = DeviceMode(placement, self._extensions, self._look, self.address_of)
        self._operators = OperatorMode(gpu, placement, self._extensions, self._as_program)

    @contextmanager
    def installed(self) -> Iterator[None]:
        with Patches() as patches:
            torch.default_generator.manual_seed(0)  # Integer inputs are part of a launch's identity.
            fake_devices.install(patches)
            overrides.install(patches, self._as_program)
            self._extensions.install(patches)
            stand_ins.install(patches, self._gpu, self._operators.generator)
            self._gpu.memory.others.append(self._located)
            patches.callback(self._gpu.memory.others.remove, self._located)
            patches.set(torch, "compile", self._compile)
            patches.set(torch.Tensor, "record_stream", lambda tensor, stream: self._record(tensor, stream))
            patches.set(torch.UntypedStorage, "resize_", lambda storage, size: self._resize(storage, size))
            self._adapt_checkpoints(patches)
            # Recomputation compares devices, once from inside a torch call, where all is on the CPU.
            patches.set(checkpoint, "_allowed_determinism_checks_to_fns", _DETERMINISM_CHECKS)
            backward, start = torch.autograd._engine_run_backward, threading.Thread._bootstrap_inner  # type: ignore[attr-defined]
            # Torch leaves a function mode while it handles `backward`, and modes belong to a thread.
            patches.set(torch.autograd, "_engine_run_backward", self._in_backward()(backward))
            patches.set(threading.Thread, "_bootstrap_inner", self._in_thread()(start))
            with self._in_thread():
                yield

    def is_known(self, tensor: Any) -> bool:
        with torch._C.DisableTorchFunction():
            state = storages.state_of(tensor) if isinstance(tensor, torch.Tensor) else storages.State()
        return not state.unknown and not state.blank

    def allocation_of(self, tensor: Any, stream: Stream) -> TensorMemory | None:
        """For a kernel on `stream`. Anything but a tensor on the CPU has no memory."""
        with torch._C.DisableTorchFunction():
            if isinstance(tensor, TensorMemory):
                storage = tensor.storage
            elif isinstance(tensor := unwrap(tensor), torch.Tensor) and tensor.is_cpu:
                storage = tensor.untyped_storage()
                self._operators.note_forward(tensor)
            else:
                return None
        return TensorMemory(storage, self._operators.block_of(storage, stream).history)

    def address_of(self, tensor: Any) -> None:
        """From now on a kernel can reach the tensor by its address alone."""
        if torch._C._has_storage(tensor):
            self._addressed.add(tensor.untyped_storage())
            self._operators.note_forward(tensor)
            if capture := self._queues.captures.get(self._queues.stream()):
                capture.graph.kept.append(tensor.untyped_storage())

    def _located(self) -> Iterator[TensorMemory]:
        for storage in list(self._addressed):
            if storage.device.type == "cpu":
                block = storages.storage_state(storage).block
                yield TensorMemory(
                    storage, (block or self._operators.block_of(storage, self._queues.stream())).history
                )

    def _look(self, tensor: Any) -> None:
        """The program sees the values, by a call that no operator stands behind."""
        state, timeline = storages.state_of(tensor), self._queues.timeline
        if state.block and tensor.numel():
            work, reads = (
                Operation("a read of its values", call_site()),
                [touch(state.block.history, tensor, False)],
            )
            if state.on_device:
                timeline.copy(self._queues.stream(), work, reads)
                timeline.synchronize(self._queues.stream())
            else:
                timeline.on_host(work, reads)
        if state.unknown:
            self._gpu.read(state.unknown)

    def _record(self, tensor: Any, stream: Any) -> None:
        with torch._C.DisableTorchFunction():
            block = self._operators.block_of(tensor.untyped_storage(), self._queues.stream())
        block.recorded.add(self._queues.stream(stream.cuda_stream))

    def _resize(self, storage: Any, size_bytes: int) -> Any:
        """It gets another block, which is how FSDP frees and allocates parameters."""
        state = storages.storage_state(storage)
        if state.on_device and state.block:
            self._operators.allocator.free(storage.nbytes(), state.block)
        torch._C.StorageBase.resize_(storage, size_bytes)
        if state.on_device:
            state.block = None
            self._operators.block_of(storage, self._queues.stream())
        return storage

    def _adapt_checkpoints(self, patches: Patches) -> None:
        reduce, restore = torch.Tensor._reduce_ex_internal, torch.serialization.default_restore_location

        def reduce_after_looking(tensor: Any, protocol: int) -> Any:
            with torch._C.DisableTorchFunction():
                storages.materialise(tensor)
                self._look(tensor)
            return reduce(tensor, protocol)

        def look_before_saving(save: Any, _: Any, args: Any, kwargs: Any) -> None:
            """Once the file is open, what it held is gone."""
            with torch._C.DisableTorchFunction():
                for tensor in tensors_in((args, kwargs)):
                    self._look(tensor)
            save(*args, **kwargs)

        def restore_here(storage: Any, location: str) -> Any:
            if not location.startswith("cuda"):
                return restore(storage, location)
            storages.storage_state(storage.untyped()).on_device = True
            return storage

        patches.set(torch.Tensor, "_reduce_ex_internal", reduce_after_looking)
        patches.wrap(torch, "save", look_before_saving)
        patches.set(torch.serialization, "default_restore_location", restore_here)

    @contextmanager
    def _in_backward(self) -> Iterator[None]:
        """On a card each step runs on its forward's stream, and autograd orders them.

        Here all run on the caller's, which those streams join before and after.
        """
        timeline, caller = self._queues.timeline, self._queues.stream()
        handles = set() if self._queues.captures else self._operators.forward_streams
        others = [each for each in map(self._queues.stream, handles) if each is not caller]
        for stream in others:
            timeline.wait(caller, timeline.record(stream))
        with self._as_program():
            yield
        for stream in others:
            timeline.wait(stream, timeline.record(caller))

    @contextmanager
    def _as_program(self) -> Iterator[None]:
        with torch._C._EnableTorchFunction(), self._devices:
            yield

    @contextmanager
    def _in_thread(self) -> Iterator[None]:
        with self._devices, self._operators:
            yield

    def _compile(self, model: Any = None, **options: Any) -> Any:
        """Inductor needs a GPU, so the model runs eagerly."""
        if model is None:
            return self._compile
        name = getattr(model, "__qualname__", type(model).__name__)
        reason = Gap(f"{name} ran eagerly, and the kernels of torch.compile are captured only on a GPU")
        if isinstance(model, torch.nn.Module):
            model.register_forward_pre_hook(lambda *_: self._gpu.observer.unchecked("torch.compile", reason))
            return model

        @functools.wraps(model)
        def eager(*args: Any, **kwargs: Any) -> Any:
            self._gpu.observer.unchecked("torch.compile", reason)
            return model(*args, **kwargs)

        return eager
