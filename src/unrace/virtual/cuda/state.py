"""What all the parts of the stand-in share."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from unrace.sources.cuda.tensor_maps import TensorMaps
from unrace.streams.clocks import Stream
from unrace.streams.queues import PER_THREAD
from unrace.streams.sites import call_site
from unrace.streams.timeline import Touch
from unrace.streams.uses import Operation, View
from unrace.virtual.cuda.calls import Refusal, Status, require
from unrace.virtual.cuda.channel import Channel
from unrace.virtual.gpu import Gpu
from unrace.virtual.memory import Allocation

Object = TypeVar("Object")
CONTEXT = 0xC0DE0  # There is one, however many the program makes.
_FIRST_HANDLE = 0x1000_0000


class State:
    """`call`, `thread` and `is_per_thread` describe the call in progress.

    `failure` outlasts a kernel's trap.
    """

    def __init__(self, gpu: Gpu, program: Channel) -> None:
        self.gpu, self.card, self.queues, self.program = gpu, gpu.card, gpu.queues, program
        self.maps = TensorMaps()
        self.call, self.thread, self.is_per_thread = "", 0, False
        self.failure = Status.SUCCESS
        self.objects: dict[int, Any] = {}
        self.fetched: list[Callable[[], None]] = []  # each puts back what a launch fetched from the program
        self._handles = itertools.count(_FIRST_HANDLE, 0x10)

    def handle(self, value: object, result: int = 0) -> int:
        """A new one, which is also stored at `result`."""
        self.objects[handle := next(self._handles)] = value
        self.program.store("Q", result, handle)
        return handle

    def find(self, handle: int, kind: type[Object]) -> Object:
        if not isinstance(found := self.objects.get(handle), kind):
            raise Refusal(Status.INVALID_HANDLE)
        return found

    def stream(self, handle: int) -> Stream:
        is_own = handle == PER_THREAD or (not handle and self.is_per_thread)
        if is_own and (handle := -self.thread) not in self.queues.by_handle:
            self.queues.adopt(handle, is_blocking=True)
        require(handle in self.queues.by_handle, Status.INVALID_HANDLE)
        return self.queues.by_handle[handle]

    def touch(self, stream: Stream, name: str, uses: list[tuple[Allocation, View, bool]]) -> None:
        """Work that is no kernel uses these views, and writes those that are marked."""
        touches = [Touch(allocation.history, view, writes) for allocation, view, writes in uses]
        self.queues.timeline.copy(stream, Operation(name, call_site()), touches)

    def synchronize(self, stream: Stream | None = None) -> None:
        require(stream not in self.queues.captures, Status.STREAM_CAPTURE_UNSUPPORTED)
        self.queues.timeline.synchronize(stream)
        require(not self.failure, self.failure)


class Part:
    def __init__(self, state: State) -> None:
        self._state, self._program, self._gpu, self._card = state, state.program, state.gpu, state.card
