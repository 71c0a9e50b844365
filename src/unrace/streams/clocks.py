"""The order that CUDA gives to work on streams, as a vector clock for each.

The rules are those of "Stream synchronization behavior" and "API synchronization behavior" in the CUDA
manuals. Work on a stream follows the work before it there, what the stream has waited for, and what the host
had waited for when it queued it. The legacy default stream and the blocking streams wait for each other.

The host counts as one thread, so a wait by one of its threads orders work that another queues afterwards.
"""

import itertools
from dataclasses import dataclass, field

Clock = dict[int, int]  # by a stream's number, how many of its operations have finished
_NUMBERS = itertools.count()


@dataclass(eq=False)
class Stream:
    """`overlap_from` is the first of the latest kernels that a dependent launch could now run beside."""

    name: str
    is_blocking: bool = False
    number: int = field(default_factory=lambda: next(_NUMBERS))
    time: int = 0
    waited: Clock = field(default_factory=dict)
    overlap_from: int | None = None


class Clocks:
    def __init__(self) -> None:
        self.legacy = Stream("the default stream")
        self._host: Clock = {}
        self._busy: set[Stream] = set()

    def tick(self, stream: Stream) -> int:
        """Queue an operation, and return its time on that stream."""
        self._apply_legacy_rule(stream)
        self._busy.add(stream)
        stream.time += 1
        return stream.time

    def record(self, stream: Stream) -> Clock:
        """What an event that is recorded now will stand for."""
        self._apply_legacy_rule(stream)
        self._busy.add(stream)
        return _now(stream)

    def wait(self, stream: Stream, event: Clock) -> None:
        stream.waited = self._joined(stream.waited, event)
        stream.overlap_from = None

    def wait_on_host(self, event: Clock) -> None:
        self._host |= self._joined({}, event)

    def synchronize(self, stream: Stream | None = None) -> None:
        """The host waits for one stream, or for all."""
        for each in [stream] if stream else list(self._busy):
            self.wait_on_host(self.record(each))
            self._busy.discard(each)

    def finished(self, number: int, seen_from: Stream | None) -> int:
        """How many operations of another stream are sure to precede new work on this one, or on the host."""
        return max(self._host.get(number, 0), seen_from.waited.get(number, 0) if seen_from else 0)

    def _apply_legacy_rule(self, stream: Stream) -> None:
        others = [each for each in self._busy if each.is_blocking] if stream is self.legacy else ()
        for other in (self.legacy,) if stream.is_blocking else others:
            stream.waited = self._joined(stream.waited, _now(other))

    def _joined(self, one: Clock, other: Clock) -> Clock:
        """Without what the host has waited for, so that clocks stay small."""
        latest = {
            number: max(one.get(number, 0), other.get(number, 0)) for number in one.keys() | other.keys()
        }
        return {number: time for number, time in latest.items() if time > self._host.get(number, 0)}


def _now(stream: Stream) -> Clock:
    return {**stream.waited, stream.number: stream.time}
