"""Finds the pairs of operations that use one allocation with no order between them.

An allocation remembers each distinct use once, with its latest time, until the host has waited for it. So
memory does not grow with the number of launches.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from unrace.streams.clocks import Clock, Clocks, Stream
from unrace.streams.uses import Cause, Meeting, Operation, Part, Use

HOST = "the host"


@dataclass(eq=False)
class History:
    """The uses of one allocation: by stream and by whether they may write, each with its time, oldest first.

    `before` holds the other allocations that have had this memory, each with how far before this one it
    starts. `writes` counts the operations that may have written it.
    """

    uses: dict[tuple[int, bool], dict[Use, int]] = field(default_factory=dict)
    is_freed: bool = False
    writes: int = 0
    before: list[tuple["History", int]] = field(default_factory=list)


class Touch(NamedTuple):
    history: History
    part: Part
    may_write: bool


class Dependent(NamedTuple):
    """How a dependent launch overlaps the kernels before it.

    It `lets_next_overlap` if the launch after it can start before its own grid wait is over.
    """

    touches_before_wait: bool
    lets_next_overlap: bool


class Timeline(Clocks):
    """`on_parallel` is called once, when work first runs beside the default stream's."""

    def __init__(self, on_meeting: Callable[[Meeting], None]) -> None:
        super().__init__()
        self._on_meeting = on_meeting
        self.on_parallel: Callable[[], None] | None = None
        self.before_host_wait: Callable[[], None] = lambda: None
        self._called_back: Clock = {}
        self._lock = threading.RLock()

    def wait_on_host(self, event: Clock) -> None:
        with self._lock:
            self.before_host_wait()
            super().wait_on_host(event)

    def call_back(self, stream: Stream) -> None:
        """A host function runs there."""
        self._called_back = self._joined(self._called_back, self.record(stream))
        stream.overlap_from = None

    def kernel(
        self,
        stream: Stream,
        operation: Operation,
        touches: Iterable[Touch],
        dependent: Dependent | None = None,
        *,
        time: int | None = None,
    ) -> None:
        """`time` is for one that `tick` has queued already."""
        with self._lock:
            time = time or self.tick(stream)
            if stream is not self.legacy:
                self._note_parallel()
            overlap_from = stream.overlap_from if dependent and dependent.touches_before_wait else None
            self._touch(stream, operation, list(touches), time, overlap_from or stream.time + 1)
            if not (dependent and dependent.lets_next_overlap and stream.overlap_from):
                stream.overlap_from = time

    def copy(
        self, stream: Stream, operation: Operation, touches: Iterable[Touch], *, time: int | None = None
    ) -> None:
        """Or any other work that a dependent launch cannot overlap."""
        self.kernel(stream, operation, touches, time=time)
        stream.overlap_from = None

    def on_host(self, operation: Operation, touches: Iterable[Touch]) -> None:
        """The host's accesses are over before it queues anything else, so they need not be remembered."""
        with self._lock:
            for touch in touches:
                self._note_parallel()
                touch.history.writes += touch.may_write
                use = Use(operation, HOST, touch.part, touch.may_write)
                for number, earlier in self._unordered(touch.history, use.may_write, None, 0):
                    self._meet(touch.history, number, Meeting(earlier, use, "streams"))

    def pending(self, history: History, most: int) -> list[Use]:
        """The latest uses that the host has not waited for."""
        with self._lock:
            return [use for _, use in islice(self._unordered(history, True, None, 0), most)]

    def is_pending(self, history: History, seen_from: Stream | None) -> bool:
        """Whether any use may still be running when new work on that stream starts."""
        with self._lock:
            return any(self._unordered(history, True, seen_from, seen_from.time + 1 if seen_from else 0))

    def _note_parallel(self) -> None:
        if notify := self.on_parallel:
            self.on_parallel = None
            notify()

    def _meet(self, history: History, number: int, meeting: Meeting) -> None:
        time = history.uses[number, meeting.earlier.may_write][meeting.earlier]
        self._on_meeting(meeting._replace(follows_callback=time <= self._called_back.get(number, 0)))

    def _touch(
        self, stream: Stream, operation: Operation, touches: list[Touch], time: int, overlap_from: int
    ) -> None:
        uses = [Use(operation, stream.name, each.part, each.may_write) for each in touches]
        for (history, *_), use in zip(touches, uses, strict=True):
            for other, shift in ((history, 0), *history.before):
                for number, earlier in self._unordered(other, use.may_write, stream, overlap_from):
                    is_dependent, is_reuse = number == stream.number, other.is_freed
                    cause: Cause = "dependent" if is_dependent else "reuse" if is_reuse else "streams"
                    self._meet(other, number, Meeting(earlier, use, cause, shift))
        for (history, *_), use in zip(touches, uses, strict=True):
            times = history.uses.setdefault((stream.number, use.may_write), {})
            history.writes += use.may_write
            times.pop(use, None)
            times[use] = time

    def _unordered(
        self, history: History, may_write: bool, stream: Stream | None, overlap_from: int
    ) -> Iterator[tuple[int, Use]]:
        """The conflicting uses, each with its stream's number. On `stream`, those from `overlap_from` on."""
        for (number, wrote), times in list(history.uses.items()):
            done = self.finished(number, None)
            while times and times[oldest := next(iter(times))] <= done:
                del times[oldest]
            if not times:
                del history.uses[number, wrote]
            elif wrote or may_write:
                is_own = stream is not None and number == stream.number
                ordered = overlap_from - 1 if is_own else self.finished(number, stream)
                for use in reversed(times):
                    if times[use] <= ordered:
                        break
                    yield number, use
