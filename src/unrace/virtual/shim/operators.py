"""Every one of torch's operators passes here: it is put on its stream or into a graph, and computed."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from unrace.model.results import Gap
from unrace.streams.clocks import Stream
from unrace.streams.sites import call_site
from unrace.streams.timeline import History
from unrace.streams.torch_operators import COPIES, Operator, has_kernel, operator_of, tensors_in, watch_source
from unrace.streams.uses import Operation
from unrace.virtual.gpu import Gpu
from unrace.virtual.shim import storages
from unrace.virtual.shim.allocator import Allocator, Block
from unrace.virtual.shim.extensions import Extensions
from unrace.virtual.shim.fake_devices import is_tracing
from unrace.virtual.shim.generators import DeviceGenerator
from unrace.virtual.shim.overrides import python_kernel
from unrace.virtual.shim.storages import state_of
from unrace.virtual.shim.values import Values, compute, first_unknown, skip

_Key = torch._C.DispatchKey


class Placement(threading.local):
    """Where the call in progress puts new tensors: on the device, on the host, or (None) with its inputs."""

    on_device: bool | None = None


class OperatorMode(TorchDispatchMode):
    """`as_program` brings back the device mapping, for the Python code inside a custom operator."""

    def __init__(
        self,
        gpu: Gpu,
        placement: Placement,
        extensions: Extensions,
        as_program: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        super().__init__()
        self._gpu, self._queues, self._placement = gpu, gpu.queues, placement
        self._extensions, self._as_program = extensions, as_program
        self._values = Values(gpu)
        self.generator = DeviceGenerator()
        self.allocator = Allocator(gpu.queues)
        self.forward_streams: set[int] = set()  # the handles of those that a backward pass may use

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import Dynamo, which takes seconds.

    def block_of(self, storage: Any, stream: Stream) -> Block:
        """The allocator's block behind a storage that `stream` uses."""
        state = storages.storage_state(storage)
        state.block = state.block or self.allocator.allocate(storage.nbytes() * state.on_device, stream)
        if state.on_device:
            self.allocator.follow(storage, state.block)
        return state.block

    def note_forward(self, *tensors: Any) -> None:
        if any(each.requires_grad for each in tensors):
            self.forward_streams.add(self._queues.current.handle)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_tracing(types):
            return func(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # A tensor subclass unwraps itself, and its operations come back here.
        if func.namespace == "aten" and _is_from_extension(args, kwargs):
            return self._run_for_extension(func, args, kwargs)
        if (kernel := python_kernel(func)) and self._is_for_device(args, kwargs):
            kwargs = {**kwargs, "device": storages.CUDA} if kwargs.get("device") else kwargs
            with self, self._as_program():
                return kernel(*args, **kwargs)
        if func.namespace != "aten":
            return self._run_custom(func, args, kwargs)
        operator = operator_of(func)
        with torch._C.DisableTorchFunction():
            if operator.is_composite:  # These arrive whole in inference mode.
                with self:
                    return func._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)
            inputs = list(tensors_in((args, kwargs)))
            self.note_forward(*inputs)
            is_plain = all(tensor.is_cpu and tensor.layout == torch.strided for tensor in inputs)
            if operator.is_view or not is_plain or str(kwargs.get("device") or "cpu") != "cpu":
                return func(*args, **kwargs)
            reads_device = any(state_of(tensor).on_device for tensor in inputs)
            on_device = reads_device if self._placement.on_device is None else self._placement.on_device
            stream = self._queues.stream() if on_device or reads_device else None
            if stream in self._queues.captures and stream and not operator.is_blank:
                return self._capture(func, operator, args, kwargs, on_device, stream)
            result = self._compute(func, operator, args, kwargs, on_device)
            self._order(operator, args, kwargs, result, stream, Operation(f"aten.{operator.name}"))
            return result

    def _is_for_device(self, args: Any, kwargs: Any) -> bool:
        with torch._C.DisableTorchFunction():
            places = [state_of(each).on_device for each in tensors_in((args, kwargs))]
        is_moved = bool(places) and self._placement.on_device not in (None, any(places))
        return not is_moved and (any(places) or bool(self._placement.on_device))

    def _compute(self, func: Any, operator: Operator, args: Any, kwargs: Any, on_device: bool) -> Any:
        generator = kwargs.get("generator") or self.generator
        run = partial(
            self._values.change if operator.written else self._values.make,
            func,
            operator,
            args,
            kwargs,
            on_device,
        )
        draws = on_device and operator.is_random and isinstance(generator, DeviceGenerator)
        result = generator.draw(run, func, args, kwargs, self._gpu.card) if draws else run()
        return result if operator.written else self._placed(result, on_device, operator.is_blank, kwargs)

    def _placed(self, result: Any, on_device: bool, is_blank: bool, kwargs: Any) -> Any:
        for tensor in tensors_in(result):
            state = state_of(tensor)
            state.on_device, state.blank = on_device, on_device and is_blank
            state.is_pinned = not on_device and bool(kwargs.get("non_blocking"))
            if on_device and torch._C._has_storage(tensor):
                self.block_of(tensor.untyped_storage(), self._queues.stream())
        return result

    def _order(
        self, operator: Operator, args: Any, kwargs: Any, result: Any, stream: Stream | None, work: Operation
    ) -> None:
        """With no `stream`, the host does it."""
        timeline = self._queues.timeline
        if not (touches := list(operator.touches(args, kwargs, result, partial(self._history, stream)))):
            return
        work = work if work.site.line else work._replace(site=call_site())
        if stream is None:
            timeline.on_host(work, touches)
        elif operator.name in COPIES:
            for tensor in operator.sources(args, kwargs):
                if state_of(tensor).is_pinned:
                    watch_source(self._queues.snapshots, self._history(stream, tensor), tensor)
            timeline.copy(stream, work, touches)
        else:
            timeline.kernel(stream, work, touches)
        if stream and stream not in self._queues.captures and _host_waits(operator, args, kwargs, result):
            timeline.synchronize(stream)

    def _history(self, stream: Stream | None, tensor: Any) -> History | None:
        state = state_of(tensor)
        if stream and (state.on_device or state.is_pinned):
            return self.block_of(tensor.untyped_storage(), stream).history
        return state.block.history if state.block else None

    def _capture(
        self, func: Any, operator: Operator, args: Any, kwargs: Any, on_device: bool, stream: Stream
    ) -> Any:
        """The graph keeps the memory that the operator reads and writes, as a real one does."""
        layout = None if operator.written else self._values.layout(func, args, kwargs)
        if operator.reveals_values and layout is None:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        kept_args, kept_kwargs = storages.map_tensors(torch.Tensor.detach, (args, kwargs))
        if operator.written:
            result = self._values.pretend_change(func, operator, args, kwargs)
        elif layout is None:
            result = self._compute(func, operator, args, kwargs, on_device)
        else:
            result = self._placed(storages.map_tensors(storages.placeholder, layout), on_device, True, kwargs)
        outputs = [] if operator.written else [tensor.detach() for tensor in tensors_in(result)]
        work, copy = Operation(f"aten.{operator.name}", call_site()), torch.ops.aten.copy_.default

        def replay(on: Stream) -> None:
            with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.inference_mode():
                fresh = self._compute(func, operator, kept_args, kept_kwargs, on_device)
                for pair in zip(outputs, tensors_in(fresh), strict=False):
                    self._values.change(copy, operator_of(copy), pair, {}, on_device)
                self._order(operator, kept_args, kept_kwargs, outputs, on, work)

        self._queues.submit(stream, replay)
        return result

    def _run_for_extension(self, func: Any, args: Any, kwargs: Any) -> Any:
        """C++ code has called an operator, with true CUDA tensors."""
        if (operator := operator_of(func)).is_composite:
            with torch._C.DisableTorchFunction(), self:
                return func._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)
        if operator.is_view and operator.name != "resize_":
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            inner_args, inner = storages.map_tensors(self._extensions.to_shim, (args, kwargs))
            outer, device = self._placement.on_device, kwargs.get("device")
            self._placement.on_device = device and device.type == "cuda"
            try:
                inner |= {"device": torch.device("cpu")} if device else {}
                inner |= {"pin_memory": False} if kwargs.get("pin_memory") else {}
                result = self.__torch_dispatch__(func, (), inner_args, inner)
            finally:
                self._placement.on_device = outer
            if not operator.written:
                return storages.map_tensors(self._extensions.to_cuda, result)
            for target, changed in zip(
                operator.targets(args, kwargs), operator.targets(inner_args, inner), strict=True
            ):
                if target.shape != changed.shape:
                    target.set_(self._extensions.to_cuda(changed))
            return self._values.pretend_change(func, operator, args, kwargs)

    def _run_custom(self, func: Any, args: Any, kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            inputs = list(tensors_in((args, kwargs)))
            on_device, unknown = any(state_of(each).on_device for each in inputs), first_unknown(inputs)
            is_compiled = self._extensions.is_compiled(func, _Key.CUDA, _Key.CompositeExplicitAutograd)
            is_native = any(each.is_cuda for each in inputs)
            if is_compiled and (on_device or is_native) and self._extensions.can_run:
                kernel = partial(func.redispatch, torch._C.DispatchKeySet(_Key.CUDA))
                with self:
                    return (
                        kernel(*args, **kwargs)
                        if is_native
                        else self._extensions.call(func.name(), kernel, args, kwargs)
                    )
            if (
                not on_device
                or not has_kernel(func, _Key.CUDA)
                or (has_kernel(func, _Key.CPU) and not is_compiled)
            ):
                return compute(func, args, kwargs, unknown)
            self._gpu.observer.unchecked(
                func.name(), Gap("it is a compiled CUDA operator, which needs a CUDA build of torch")
            )
            unknown = f"the output of {func.name()}, a compiled CUDA operator"
            for target in operator_of(func).targets(args, kwargs):
                state_of(target).was_written(unknown)
            if not func._schema.returns:
                return None
            layout = self._values.layout(func, args, kwargs)
            return compute(func, args, kwargs, unknown) if layout is None else skip(layout, unknown)


def _is_from_extension(args: Any, kwargs: Any) -> bool:
    with torch._C.DisableTorchFunction():
        names_cuda = getattr(kwargs.get("device"), "type", "") == "cuda"
        return names_cuda or any(each.is_cuda for each in tensors_in((args, kwargs)))


def _host_waits(operator: Operator, args: Any, kwargs: Any, result: Any) -> bool:
    """For a value, a shape that values decide, or a copy between the host and the device."""
    if operator.name not in COPIES:
        is_masked = any(each.dtype == torch.bool for each in tensors_in(args[1:2]))
        return is_masked if operator.name in ("index", "index_put_") else operator.reveals_values
    source, target = (args[1], args[0]) if operator.name == "copy_" else (args[0], result)
    source, target = state_of(source), state_of(next(tensors_in(target)))
    if source.on_device == target.on_device:
        return False
    is_asynchronous = kwargs.get("non_blocking") or any(flag is True for flag in args[2:3])
    return not (is_asynchronous and (target.on_device or target.is_pinned))
