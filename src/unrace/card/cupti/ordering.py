"""Follows a program's streams, events, copies and graphs on the card, to find races between its launches.

Each call is read as a row of words: CUPTI gives its parameters as a structure, and all these are 8 bytes
apart.
"""

import ctypes
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

from unrace.card.cupti.calls import CallbackData, Handler
from unrace.card.driver import Driver, DriverError
from unrace.model.launch import Launch
from unrace.streams import launches
from unrace.streams.clocks import Stream
from unrace.streams.graphs import Event, Graph
from unrace.streams.queues import PER_THREAD, Queues
from unrace.streams.ranges import Ranges
from unrace.streams.sites import call_site
from unrace.streams.timeline import Touch
from unrace.streams.uses import Meeting, Operation, View

# By CUpti_driver_api_trace_cbid: these take 0 for the thread's own stream.
_PER_THREAD_CALLS = {411, 413, 418, 421, 422, 423, 428, 429, 430, 436, 439, 440, 441, 460, 496, 498, 515, 540}
_PER_THREAD_CALLS |= {588, 660, 662, 668}


class _InOperator(threading.local):
    depth = 0


class Ordering:
    """`in_operator.depth` is not zero while one of torch's operators, whose accesses are known, runs."""

    def __init__(self, driver: Driver, on_meeting: Callable[[Meeting], None]) -> None:
        self._driver = driver
        self.queues = Queues(on_meeting)
        self.ranges = Ranges(self.queues.timeline)
        self.in_operator = _InOperator()
        self._events: defaultdict[int, Event] = defaultdict(Event)
        self._graphs: dict[int, Graph] = {}
        self._zero = 0

    def handlers(self) -> dict[int, Handler]:
        queues, timeline, stream, events = self.queues, self.queues.timeline, self.stream, self._events
        calls: dict[tuple[int, ...], Callable[..., object]] = {
            (119, 441): lambda event, on, *_: queues.record(events[event], stream(on)),
            (587, 588): lambda event, on, flags, _: queues.record(
                events[event], stream(on), is_external=flags & 1
            ),
            (295, 436): lambda on, event, *_: queues.wait(stream(on), events[event]),
            (120, 121): lambda event, *_: timeline.wait_on_host(events[event].clock),  # a query or a wait
            (325,): lambda event, *_: events.pop(event, None),
            (125, 126, 439, 440): lambda on, *_: timeline.synchronize(stream(on)),
            # A wait for the device or a free; and a wait for a value in memory, which anything may have set.
            (17, 800, 245, 38, 659, 660, 661, 662, 667, 668): lambda *_: timeline.synchronize(),
            (539, 540): lambda on, *_: queues.begin_capture(stream(on)),
            (497, 498): self._end_capture,
            (578, 643, 656, 657): self._instantiate,
            (514, 515): self._launch_graph,
            (276, 278, 305): lambda target, source, size, _: self._copy(target, source, size, 0, waits=True),
            (280,): lambda target, source, size, _: self._copy(target, source, size, 0),
            (277, 279, 281, 306, 418, 421, 422, 423): self._copy,
            (249, 411): lambda target, _value, count, _: self._fill(1, target, 0, count, 0),
            (251, 413): lambda target, _value, count, _: self._fill(4, target, 0, count, 0),
            (216, 428): partial(self._fill, 1),
            (218, 429): partial(self._fill, 2),
            (220, 430): partial(self._fill, 4),
            (326,): lambda on, *_: queues.by_handle.pop(on, None),  # Its handle may come back as another's.
        }
        return {
            number: partial(self._hear, handler) for numbers, handler in calls.items() for number in numbers
        }

    def stream(self, handle: int) -> Stream:
        handle = handle or self._zero
        key = -threading.get_native_id() if handle == PER_THREAD else handle
        if key not in self.queues.by_handle:
            self.queues.adopt(key, is_blocking=self._driver.is_blocking(handle))
        return self.queues.by_handle[key]

    def launched(self, handle: int, launch: Launch | None, buffers: Mapping[str, tuple[int, int]]) -> None:
        """With no `launch`, nothing is known of what the kernel touches.

        `buffers` have a start and a size.
        """
        identity, site, timeline = launch.identity() if launch else "", call_site(), self.queues.timeline

        def run(on: Stream) -> None:
            if launch:
                touches = [Touch(self.ranges.history(*place), name, True) for name, place in buffers.items()]
                launches.queue(timeline, on, launch, identity, touches, site)
            else:
                timeline.kernel(on, Operation(""), ())

        self.queues.submit(self.stream(handle), run)

    def _hear(self, handler: Callable[..., object], call: int, data: CallbackData) -> None:
        if data.is_exit and not data.status[0]:
            self._zero = PER_THREAD * (call in _PER_THREAD_CALLS)
            try:
                handler(*((ctypes.c_uint64 * 4).from_address(data.parameters) if data.parameters else ()))
            except DriverError:  # about a stream that is gone, so assume the most order
                self.queues.timeline.synchronize()
            self._zero = 0

    def _end_capture(self, on: int, result: int, *_: int) -> None:
        if (stream := self.stream(on)) in self.queues.captures:
            self._graphs[_word(result)] = self.queues.end_capture(stream).graph

    def _instantiate(self, result: int, graph: int, *_: int) -> None:
        self._graphs[_word(result)] = self._graphs.get(graph, Graph()).copy()

    def _launch_graph(self, instance: int, on: int, *_: int) -> None:
        self.queues.launch_graph(self._graphs.get(instance, Graph()), self.stream(on))

    def _copy(self, target: int, source: int, size: int, on: int, *, waits: bool = False) -> None:
        if self.in_operator.depth or not size:
            return
        stream, timeline = self.stream(on), self.queues.timeline
        sides = [
            (address, address == target) for address in (source, target) if self._driver.allocation(address)
        ]
        touches = [
            Touch(self.ranges.history(address, size), View(0, (size,)), writes) for address, writes in sides
        ]
        work = Operation("a copy", call_site())
        self.queues.submit(stream, lambda on: timeline.copy(on, work, touches))
        # A copy to pageable memory returns when it is done. One to pinned memory is taken to, as well.
        if (waits or not any(writes for _, writes in sides)) and stream not in self.queues.captures:
            timeline.synchronize(stream)

    def _fill(self, width: int, target: int, _value: int, count: int, on: int) -> None:
        if count and not self.in_operator.depth:
            touches = [Touch(self.ranges.history(target, width * count), View(0, (width * count,)), True)]
            work = Operation("a fill", call_site())
            self.queues.submit(self.stream(on), lambda on: self.queues.timeline.copy(on, work, touches))


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value if address else 0
