"""A program's streams by their handles. Work is done as it is queued, unless a graph captures it."""

import itertools
import threading
from collections.abc import Callable, Iterable

from unrace.streams.clocks import Stream
from unrace.streams.graphs import Capture, Event, Graph, Node, Work
from unrace.streams.snapshots import Snapshots
from unrace.streams.timeline import Timeline
from unrace.streams.uses import Meeting

LEGACY, PER_THREAD = 1, 2  # the handles that CUDA reserves, beside 0
_HANDLE_SPACING = 0x100


class _Current(threading.local):
    handle = 0


class Queues:
    """`current` holds each thread's stream, as torch understands that."""

    def __init__(self, on_meeting: Callable[[Meeting], None]) -> None:
        self.timeline = Timeline(on_meeting)
        self.snapshots = Snapshots(self.timeline)
        self.current = _Current()
        self.by_handle: dict[int, Stream] = dict.fromkeys((0, LEGACY), self.timeline.legacy)
        self.captures: dict[Stream, Capture] = {}
        self._numbers = itertools.count(1)
        self._handles = itertools.count(_HANDLE_SPACING, _HANDLE_SPACING)

    def stream(self, handle: int | None = None) -> Stream:
        """By default the current one. A handle from elsewhere names a stream of its own."""
        handle = self.current.handle if handle is None else handle
        if handle not in self.by_handle:
            self.adopt(handle)
        return self.by_handle[handle]

    def create(self, *, is_blocking: bool = False) -> int:
        self.adopt(handle := next(self._handles), is_blocking=is_blocking)
        return handle

    def adopt(self, handle: int, *, is_blocking: bool = False) -> None:
        """Reports number the streams in the order in which they are met."""
        self.by_handle[handle] = Stream(f"stream {next(self._numbers)}", is_blocking=is_blocking)

    def submit(self, stream: Stream, work: Work) -> None:
        if capture := self.captures.get(stream):
            capture.add(stream, work)
        else:
            work(stream)

    def record(self, event: Event, stream: Stream, *, is_external: bool = False) -> None:
        """In a capture, one that `is_external` is recorded by each launch of the graph."""
        event.capture = None if is_external else self.captures.get(stream)
        if is_external:
            self.submit(stream, lambda on: self.record(event, on))
        elif event.capture:
            event.nodes = event.capture.tails[stream]
        else:
            event.clock = self.timeline.record(stream)

    def wait(self, stream: Stream, event: Event) -> None:
        """Waiting for a captured event draws the stream into the capture."""
        if event.capture and event.capture in self.captures.values():
            self.captures[stream] = event.capture
            event.capture.wait(stream, event.nodes)
        else:
            self.submit(stream, self.waiting(event))

    def waiting(self, event: Event) -> Work:
        return lambda on: self.timeline.wait(on, event.clock)

    def begin_capture(
        self, stream: Stream, graph: Graph | None = None, needs: Iterable[Node] = ()
    ) -> Capture:
        self.captures[stream] = capture = Capture(stream, graph or Graph(), needs)
        return capture

    def end_capture(self, stream: Stream) -> Capture:
        capture = self.captures[stream]
        self.captures = {each: other for each, other in self.captures.items() if other is not capture}
        return capture

    def launch_graph(self, graph: Graph, stream: Stream) -> None:
        self.submit(stream, lambda on: graph.launch(self.timeline, on))
