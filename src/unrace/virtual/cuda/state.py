"""What all the parts of the stand-in share."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakSet

from unrace.ir.operands import Location
from unrace.sources.cuda.tensor_maps import TensorMaps
from unrace.streams.clocks import Stream
from unrace.streams.queues import PER_THREAD
from unrace.streams.timeline import Touch
from unrace.streams.uses import Operation, View
from unrace.virtual.cuda.callers import Callers
from unrace.virtual.cuda.calls import Refusal, Status, require
from unrace.virtual.cuda.capture_rules import CaptureRules
from unrace.virtual.cuda.channel import Channel
from unrace.virtual.cuda.host_watch import HostWatch
from unrace.virtual.cuda.tasks import Task
from unrace.virtual.gpu import Gpu
from unrace.virtual.memory import Allocation

Object = TypeVar("Object")
CONTEXT = 0xC0DE0  # There is one, however many the program makes.
_FIRST_HANDLE = 0x1000_0000


class State:
    """`call`, `version` (such as "_v2"), `caller`, `frames`, `thread` and `is_per_thread` are the call's.

    `failure` outlasts a kernel's trap.
    """

    def __init__(self, gpu: Gpu, program: Channel) -> None:
        self.gpu, self.card, self.queues, self.program = gpu, gpu.card, gpu.queues, program
        self.maps, self.callers = TensorMaps(), Callers(program)
        self.rules, self.watch = CaptureRules(gpu.queues), HostWatch(program, gpu.queues.timeline)
        program.before_access = self.watch.lift
        self.call, self.version, self.caller, self.thread, self.is_per_thread = "", "", 0, 0, False
        self.frames: list[int] = []
        self.failure = Status.SUCCESS
        self.of_graphs: WeakSet[Allocation] = WeakSet()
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

    def allocation_at(self, address: int) -> Allocation | None:
        """A node may also name memory that another allocates anew in each launch, and that is free now."""
        found = self.gpu.memory.at(address)
        if found or not ("Graph" in self.call or self.queues.captures):
            return found
        return next((each for each in self.of_graphs if 0 <= address - each.address < each.size_bytes), None)

    def site(self, instruction: int = 0) -> Location:
        """Return addresses lie past their call. That of an `instruction` which faulted does not."""
        return self.callers.site(each - (each != instruction) for each in self.frames if each)

    def operation(self) -> Operation:
        return Operation(self.call, self.site())

    def is_revised(self, version: str = "_v2") -> bool:
        """Whether the call has the parameters of this version, which CUDA 13's runtime gives no suffix."""
        if self.version or not self.call.startswith("cuda"):
            return self.version >= version
        return not self.callers.has_runtime_12(self.caller)

    def submit(self, stream: Stream, task: Task) -> None:
        self.rules.before_work(stream)
        self.queues.submit(stream, task)

    def touch(self, stream: Stream, operation: Operation, uses: list[tuple[Allocation, View, bool]]) -> None:
        """Work that is no kernel uses these views, and writes those that are marked."""
        touches = [Touch(allocation.history, view, writes) for allocation, view, writes in uses]
        self.queues.timeline.copy(stream, operation, touches)

    def synchronize(self, stream: Stream | None = None) -> None:
        self.rules.before_wait(stream, self.thread)
        self.queues.timeline.synchronize(stream)
        require(not self.failure, self.failure)

    def call_back(self, function: int, *words: int) -> None:
        self.watch.lift()
        self.program.call_back(function, *words)


class Part:
    def __init__(self, state: State) -> None:
        self._state, self._program, self._gpu, self._card = state, state.program, state.gpu, state.card
