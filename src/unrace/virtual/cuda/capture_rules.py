"""What a driver refuses while a stream is captured. Each refusal spoils the capture.

From "Prohibited and Unhandled Operations" in the programming guide, and the manual's entry for
`cudaThreadExchangeStreamCaptureMode`.
"""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from unrace.streams.clocks import Stream
from unrace.streams.graphs import Capture, Event
from unrace.streams.queues import Queues
from unrace.virtual.cuda.calls import Status, require

GLOBAL, THREAD_LOCAL, RELAXED = range(3)  # cudaStreamCaptureMode


class CaptureRules:
    """`begun` has the mode and thread of each capture that a call began. `modes` are the threads' own."""

    def __init__(self, queues: Queues) -> None:
        self._queues = queues
        self.begun: WeakKeyDictionary[Capture, tuple[int, int]] = WeakKeyDictionary()
        self.modes: dict[int, int] = {}

    def before_work(self, stream: Stream) -> None:
        captures = self._queues.captures
        if stream is self._queues.timeline.legacy:
            joined = (capture for each, capture in captures.items() if each.is_blocking)
            _spoil(joined, Status.STREAM_CAPTURE_IMPLICIT)
        require(stream not in captures or not captures[stream].is_spoilt, Status.STREAM_CAPTURE_INVALIDATED)

    def before_wait(self, stream: Stream | None, thread: int) -> None:
        """By the host, for one stream or for all."""
        captures = self._queues.captures
        _spoil(capture for each, capture in captures.items() if stream in (None, each))
        if stream:
            self.before_work(stream)
        self.before_unsafe_call(thread)

    def before_event_wait(self, event: Event, thread: int) -> None:
        _spoil(
            (each for each in self._queues.captures.values() if each is event.capture), Status.CAPTURED_EVENT
        )
        self.before_unsafe_call(thread)

    def refuse_outside_event(self, stream: Stream) -> None:
        _spoil([self._queues.captures[stream]], Status.STREAM_CAPTURE_ISOLATION)

    def before_unsafe_call(self, thread: int) -> None:
        """One that a graph could not repeat, such as `cudaMalloc`."""
        own_mode = self.modes.get(thread, GLOBAL)

        def forbids(capture: Capture) -> bool:
            mode, owner = self.begun.get(capture, (RELAXED, 0))
            return RELAXED not in (mode, own_mode) if owner == thread else mode == own_mode == GLOBAL

        _spoil(filter(forbids, self._queues.captures.values()))


def _spoil(captures: Iterable[Capture], status: Status = Status.STREAM_CAPTURE_UNSUPPORTED) -> None:
    for capture in (spoilt := list(captures)):
        capture.is_spoilt = True
    require(not spoilt, status)
