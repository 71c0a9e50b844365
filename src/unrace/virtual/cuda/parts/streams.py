"""Streams, events and host functions."""

from dataclasses import dataclass

from unrace.streams.clocks import Stream
from unrace.streams.graphs import Event
from unrace.virtual.cuda.calls import Int, Status, answers, require
from unrace.virtual.cuda.state import CONTEXT, Part, State
from unrace.virtual.cuda.tasks import Kind, Task

_NON_BLOCKING, _NO_TIMING, _EXTERNAL = 1, 2, 1  # flags of a stream, of an event, and of a record or a wait
HIGHEST_PRIORITY = -5


@dataclass(eq=False)
class TimedEvent(Event):
    flags: int = 0
    was_recorded: bool = False


class Streams(Part):
    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._queues, self._priorities = state.queues, dict[int, int]()

    @answers("cudaStreamCreate")
    def create(self, result: int, flags: int = 0, priority: int = 0) -> None:
        require(flags in (0, _NON_BLOCKING))
        self._program.store("Q", result, handle := self._queues.create(is_blocking=not flags))
        self._priorities[handle] = max(HIGHEST_PRIORITY, min(priority, 0))

    @answers("cudaStreamCreateWithFlags cuStreamCreate")
    def create_with_flags(self, result: int, flags: Int) -> None:
        self.create(result, flags)

    @answers("cudaStreamCreateWithPriority cuStreamCreateWithPriority")
    def create_with_priority(self, result: int, flags: Int, priority: Int) -> None:
        self.create(result, flags, priority)

    @answers("cudaStreamDestroy cuStreamDestroy")
    def destroy(self, handle: int) -> None:
        require(self._state.stream(handle) is not self._queues.timeline.legacy, Status.INVALID_HANDLE)
        self._queues.by_handle.pop(handle, None)
        self._priorities.pop(handle, None)

    @answers("cudaStreamSynchronize cudaStreamQuery cuStreamSynchronize cuStreamQuery")
    def synchronize(self, handle: int) -> None:
        """Work is always done, and a program that learns so has waited for it."""
        self._state.synchronize(self._state.stream(handle))

    @answers("cudaStreamGetFlags cuStreamGetFlags")
    def flags(self, handle: int, result: int) -> None:
        stream = self._state.stream(handle)
        self._program.store("I", result, not (stream.is_blocking or stream is self._queues.timeline.legacy))

    @answers("cudaStreamGetPriority cuStreamGetPriority")
    def priority(self, handle: int, result: int) -> None:
        self._program.store("i", result, self._priorities.get(handle, 0))

    @answers("cudaStreamGetId cuStreamGetId")
    def identity(self, handle: int, result: int) -> None:
        self._program.store("Q", result, self._state.stream(handle).number + 1)

    @answers("cudaStreamGetDevice cuStreamGetDevice", layout="i", value=0)
    @answers("cuStreamGetCtx", layout="Q", value=CONTEXT)
    def constant(self, _handle: int, result: int, *, layout: str, value: int) -> None:
        self._program.store(layout, result, value)

    @answers("cuStreamGetCtx_v2")
    def contexts(self, _handle: int, context: int, green_context: int) -> None:
        self._program.store("Q", context, CONTEXT)
        self._program.store("Q", green_context, 0)

    @answers("cudaStreamSetAttribute cuStreamSetAttribute cudaStreamCopyAttributes cuStreamCopyAttributes")
    def change_nothing(self) -> None:
        """These only tune."""

    @answers("cudaEventCreate")
    def create_event(self, result: int, flags: int = 0) -> None:
        self._state.handle(TimedEvent(flags=flags), result)

    @answers("cudaEventCreateWithFlags cuEventCreate")
    def create_event_with_flags(self, result: int, flags: Int) -> None:
        self.create_event(result, flags)

    @answers("cudaEventDestroy cuEventDestroy")
    def destroy_event(self, handle: int) -> None:
        self._state.find(handle, Event)
        del self._state.objects[handle]

    @answers("cudaEventRecord cuEventRecord")
    def record(self, handle: int, stream: int) -> None:
        self.record_with_flags(handle, stream, Int(0))

    @answers("cudaEventRecordWithFlags cuEventRecordWithFlags")
    def record_with_flags(self, handle: int, stream: int, flags: Int) -> None:
        event, on = self._state.find(handle, TimedEvent), self._state.stream(stream)
        if on in self._queues.captures and not flags & _EXTERNAL:
            self._state.rules.before_work(on)
            self._queues.record(event, on)
        else:
            self._state.submit(on, self.recording(handle))

    @answers("cudaStreamWaitEvent cuStreamWaitEvent")
    def wait(self, stream: int, handle: int, flags: Int) -> None:
        event, on = self._state.find(handle, TimedEvent), self._state.stream(stream)
        self._state.rules.before_work(on)
        if flags & _EXTERNAL:
            self._queues.submit(on, self.waiting(handle))
        elif event.capture in self._queues.captures.values() or on not in self._queues.captures:
            self._queues.wait(on, event)
        elif event.was_recorded:
            self._state.rules.refuse_outside_event(on)

    @answers("cudaEventSynchronize cudaEventQuery cuEventSynchronize cuEventQuery")
    def wait_on_host(self, handle: int) -> None:
        self._state.rules.before_event_wait(event := self._state.find(handle, Event), self._state.thread)
        self._queues.timeline.wait_on_host(event.clock)
        require(not self._state.failure, self._state.failure)

    @answers("cudaEventElapsedTime cuEventElapsedTime")
    def elapsed(self, result: int, start: int, end: int) -> None:
        events = [self._state.find(each, TimedEvent) for each in (start, end)]
        is_timed = all(each.was_recorded and not each.flags & _NO_TIMING for each in events)
        require(is_timed, Status.INVALID_HANDLE)
        self._program.store("f", result, 1.0)

    @answers("cudaLaunchHostFunc cuLaunchHostFunc")
    def host_function(self, stream: int, function: int, data: int) -> None:
        self._state.submit(self._state.stream(stream), self.calling(function, data))

    @answers("cudaStreamAddCallback cuStreamAddCallback")
    def callback(self, stream: int, function: int, data: int) -> None:
        self._state.submit(self._state.stream(stream), self.calling(function, stream, 0, data))

    def recording(self, handle: int) -> Task:
        event = self._state.find(handle, TimedEvent)

        def record(on: Stream) -> None:
            self._queues.record(event, on)
            event.was_recorded = True

        return Task(Kind.RECORD, record, handle)

    def waiting(self, handle: int) -> Task:
        return Task(Kind.WAIT, self._queues.waiting(self._state.find(handle, Event)), handle)

    def calling(self, function: int, *words: int) -> Task:
        def call(on: Stream) -> None:
            self._queues.timeline.call_back(on)
            self._state.call_back(function, *words)

        require(function)
        return Task(Kind.HOST, call, (function, *words))
