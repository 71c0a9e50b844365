"""Loads of a flag that may get an older value than any interleaving of the threads would give.

Rule: a load must see a write only if the write precedes it in causality order (PTX ISA 8.10.6). Two threads
that each set a flag and then load the other's can both miss, unless each has a `fence.sc` in between.

The runs try only interleavings. So a load is in doubt where the interleaving alone puts a write before it,
and some run shows that the thread would go on with the flag's first value and not ask again.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from unrace.model.threads import lowest
from unrace.ordering.events import Channel, Event, FlagRead, FlagWrite, Meet, MemoryFence, Observe, Signal
from unrace.ordering.trace import Trace, distinct_events


@dataclass
class _View:
    """Sets of writes, a bit for each: those earlier in the interleaving, and those causally earlier."""

    earlier: int = 0
    known: int = 0
    released: int = 0
    pending: int = 0

    def learn(self, other: "_View") -> None:
        self.earlier |= other.earlier
        self.known |= other.known


def doubtful_loads(traces: Iterable[Trace]) -> set[Any]:
    """The `origin` of each."""
    walks = [_Walk(trace) for trace in traces]
    return {op for walk in walks for op in walk.may_miss} & {
        op for walk in walks for op in walk.last_saw_nothing.values()
    }


class _Walk:
    def __init__(self, trace: Trace) -> None:
        self.may_miss: set[Any] = set()
        self.last_saw_nothing: dict[tuple[int, int, Channel], Any] = {}
        self._threads: dict[int, dict[int, _View]] = defaultdict(dict)
        self._channels: dict[Channel, _View] = defaultdict(_View)
        self._touched: dict[Channel, int] = defaultdict(int)
        self._writes: dict[Channel, int] = defaultdict(int)
        self._next_write, self._fenced = 1, 0
        flags = [each for each in distinct_events([trace]) if isinstance(each, FlagRead | FlagWrite)]
        if len({each.channel for each in flags}) > 1 and any(map(_is_a_look, flags)):
            for each in flags:
                self._threads[each.cta].setdefault(lowest(each.mask), _View())
            for event in chain.from_iterable(chunk.events for chunk in trace.chunks):
                self._step(event)

    def _step(self, event: Event) -> None:
        if not isinstance(event, FlagWrite | FlagRead | MemoryFence | Signal | Observe | Meet):
            return
        views = [view for thread, view in self._threads[event.cta].items() if event.mask >> thread & 1]
        for view in views[1:] if isinstance(event, Meet) else ():
            views[0].learn(view)
        for view in views:
            match event:
                case FlagWrite():
                    self._write(event, view)
                case FlagRead():
                    self._read(event, view)
                case MemoryFence():
                    self._fence(event, view)
                case Signal():
                    self._channels[event.channel].learn(view)
                case Observe():
                    view.learn(self._channels[event.channel])
                case Meet():
                    view.learn(views[0])

    def _write(self, event: FlagWrite, view: _View) -> None:
        write, flag = self._next_write, self._channels[event.channel]
        self._next_write <<= 1
        self._writes[event.channel] |= write
        view.earlier |= write | self._touched[event.channel]
        view.known |= write
        flag.earlier = self._touched[event.channel] = view.earlier
        flag.known = write
        flag.released = (0 if event.replaces else flag.released) | (
            view.known if event.releases else view.released
        )

    def _read(self, event: FlagRead, view: _View) -> None:
        flag, writes = self._channels[event.channel], self._writes[event.channel]
        reader = event.cta, event.mask, event.channel
        self.last_saw_nothing.pop(reader, None)
        if _is_a_look(event) and not writes:
            self.last_saw_nothing[reader] = event.origin
        elif _is_a_look(event) and writes & view.earlier and not writes & view.known:
            self.may_miss.add(event.origin)
        view.learn(flag)
        view.pending |= flag.released
        view.known |= flag.released if event.acquires else 0
        self._touched[event.channel] |= view.earlier

    def _fence(self, event: MemoryFence, view: _View) -> None:
        view.known |= view.pending if event.acquires else 0
        if event.sequential:
            self._fenced = view.known = view.known | self._fenced
        view.released = view.known if event.releases else view.released


def _is_a_look(event: FlagRead | FlagWrite) -> bool:
    """An atomic always reads the latest write."""
    return isinstance(event, FlagRead) and event.observes and not event.is_atomic
