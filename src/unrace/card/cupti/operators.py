"""Puts torch's own operators, whose kernels carry no PTX, in order with the launches. Imports torch."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from unrace.card.cupti.ordering import Ordering
from unrace.streams.clocks import Stream
from unrace.streams.sites import call_site
from unrace.streams.timeline import History
from unrace.streams.torch_operators import COPIES, operator_of, tensors_in, watch_source
from unrace.streams.uses import Operation


class OperatorWatch(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, ordering: Ordering) -> None:
        super().__init__()
        self._ordering, self._queues = ordering, ordering.queues

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import Dynamo, which takes seconds.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise `torch.compile` would run eagerly, and other kernels would be checked.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types and any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return func(*args, **kwargs)
        if getattr(func, "namespace", "") != "aten" or not torch.cuda.is_initialized():
            return func(*args, **kwargs)
        if (operator := operator_of(func)).is_view or operator.is_blank or operator.is_composite:
            return func(*args, **kwargs)
        stream = self._ordering.stream(torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice()))
        # It has its place before it runs, since it may end by waiting for its own work.
        time = None if stream in self._queues.captures else self._queues.timeline.tick(stream)
        self._ordering.in_operator.depth += 1
        try:
            result = func(*args, **kwargs)
        finally:
            self._ordering.in_operator.depth -= 1
        self._order(operator, args, kwargs, result, stream, time)
        return result

    def _order(
        self, operator: Any, args: Any, kwargs: Any, result: Any, stream: Stream, time: int | None
    ) -> None:
        tensors, timeline = list(tensors_in((args, kwargs, result))), self._queues.timeline
        if not any(each.is_cuda for each in tensors):
            if touches := list(operator.touches(args, kwargs, result, _pinned_history)):
                timeline.on_host(Operation(f"aten.{operator.name}", call_site()), touches)
            return
        if any(each.is_cuda and each.get_device() != torch._C._cuda_getDevice() for each in tensors):
            return  # It runs on another device's stream.
        for tensor in tensors if operator.name in COPIES else ():
            if tensor.is_cpu and tensor.is_pinned():
                vars(tensor.untyped_storage()).setdefault("_unrace", History())
        for tensor in operator.sources(args, kwargs) if operator.name in COPIES and time else ():
            if tensor.is_cpu:
                watch_source(self._queues.snapshots, _pinned_history(tensor), tensor)
        touches = list(operator.touches(args, kwargs, result, self._history))
        work, queue = (
            Operation(f"aten.{operator.name}", call_site()),
            timeline.copy if operator.name in COPIES else timeline.kernel,
        )
        self._queues.submit(stream, lambda on: queue(on, work, touches, time=time))

    def _history(self, tensor: Any) -> History | None:
        if not tensor.is_cuda:
            return _pinned_history(tensor)
        storage = tensor.untyped_storage()
        return self._ordering.ranges.history(storage.data_ptr(), storage.nbytes())


def _pinned_history(tensor: Any) -> History | None:
    return vars(tensor.untyped_storage()).get("_unrace") if torch._C._has_storage(tensor) else None
