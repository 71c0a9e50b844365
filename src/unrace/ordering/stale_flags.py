"""Reads of a flag that may get an older value than any interleaving of the threads would give.

Rule: a read must see a write only if the write precedes it in causality order (PTX ISA 8.10.6). Two threads
that each set a flag and then read the other's can both miss, unless each has a `fence.sc` in between whose
scope covers the other. Nor does a relaxed read of one flag promise the writes to others that came before it.

The runs try only interleavings. So a read is in doubt where the interleaving alone puts a write before it,
and the thread would go on with an old value and not ask again.

Misses: atomics on two flags that take effect in an order that no interleaving has.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from unrace.model.threads import lowest
from unrace.ordering.events import (
    Channel,
    Event,
    FlagRead,
    FlagWrite,
    Meet,
    MemoryFence,
    Observe,
    Publishes,
    Reach,
    Signal,
)
from unrace.ordering.trace import Trace, distinct_events

Writes = int  # a bit for each, in the order of the trace, with room after it for one for each scope
Audience = tuple[Reach, int]  # a scope, and the CTA or cluster that it covers


@dataclass
class _View:
    """The writes that are `earlier` in the interleaving, and those `known` by causality.

    `earlier` also has a write's bit for a scope, if a `fence.sc` of that scope is earlier and followed it.
    For a thread, `released` and `pending` hold the halves of patterns that its fences have made or will
    complete. For a flag, `released` holds what its readers may acquire.
    """

    earlier: Writes = 0
    known: Writes = 0
    released: dict[Audience, Writes] = field(default_factory=lambda: defaultdict(int))
    pending: dict[Audience, Writes] = field(default_factory=lambda: defaultdict(int))

    def learn(self, other: "_View") -> None:
        self.earlier |= other.earlier
        self.known |= other.known


def doubtful_reads(traces: Iterable[Trace], single_looks: set[Any]) -> set[Any]:
    """The `origin` of each. `single_looks` holds those of the reads that are not polled."""
    walks = [_Walk(trace) for trace in traces]
    gave_up = {op for walk in walks for op in walk.last_saw_nothing.values()}
    return {op for walk in walks for op in walk.may_miss} & (gave_up | single_looks)


class _Walk:
    def __init__(self, trace: Trace) -> None:
        self.may_miss: set[Any] = set()
        self.last_saw_nothing: dict[tuple[int, int, Channel], Any] = {}
        self._cluster_size = trace.cluster_size
        self._threads: dict[int, dict[int, _View]] = defaultdict(dict)
        self._channels: dict[Channel, _View] = defaultdict(_View)
        self._touched: dict[Channel, Writes] = defaultdict(int)
        self._writes: dict[Channel, Writes] = defaultdict(int)
        self._made_in: dict[Audience, Writes] = defaultdict(int)
        self._next_write, self._stores = 1, 0
        flags = [each for each in distinct_events([trace]) if isinstance(each, FlagRead | FlagWrite)]
        has_stores = any(isinstance(each, FlagWrite) and each.replaces for each in flags)
        looks = (each for each in flags if isinstance(each, FlagRead) and each.observes)
        if len({each.channel for each in flags}) > 1 and any(
            has_stores or not each.is_atomic for each in looks
        ):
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
                    self._arrive(event, view)
                case Observe():
                    view.learn(self._channels[event.channel])
                case Meet():
                    view.learn(views[0])

    def _audiences(self, event: Event, widest: Reach) -> Iterator[Audience]:
        domains = event.cta, event.cta // self._cluster_size, 0
        return ((reach, domains[reach]) for reach in Reach if reach <= widest)

    def _arrive(self, event: Signal, view: _View) -> None:
        barrier, (*_, widest) = self._channels[event.channel], self._audiences(event, event.reach)
        barrier.earlier |= view.earlier
        barrier.known |= view.released[widest] if event.publishes == Publishes.FENCED else view.known

    def _write(self, event: FlagWrite, view: _View) -> None:
        write, flag = self._next_write, self._channels[event.channel]
        self._next_write <<= 1 + len(Reach)
        for audience in self._audiences(event, Reach.GPU):
            self._made_in[audience] |= write
        self._writes[event.channel] |= write
        view.earlier |= write | self._touched[event.channel]
        view.known |= write
        flag.earlier = self._touched[event.channel] = view.earlier
        flag.known = write
        if event.replaces:
            self._stores |= write
            flag.released.clear()
        for audience in self._audiences(event, event.reach):
            flag.released[audience] |= view.known if event.releases else view.released[audience]

    def _read(self, event: FlagRead, view: _View) -> None:
        flag, writes = self._channels[event.channel], self._writes[event.channel]
        reader = event.cta, event.mask, event.channel
        self.last_saw_nothing.pop(reader, None)
        # Two atomics that change places only deal their results out anew, which other runs try.
        missable = writes & view.earlier & (self._stores if event.is_atomic else -1)
        if event.observes and not writes and not event.is_atomic:
            self.last_saw_nothing[reader] = event.origin
        elif event.observes and missable.bit_length() > (writes & view.known).bit_length():
            self.may_miss.add(event.origin)
        view.learn(flag)
        for audience in self._audiences(event, event.reach):
            view.pending[audience] |= flag.released[audience]
            view.known |= flag.released[audience] if event.acquires else 0
        self._touched[event.channel] |= view.earlier

    def _fence(self, event: MemoryFence, view: _View) -> None:
        audiences = [] if event.inits_only else list(self._audiences(event, event.reach))
        for audience in audiences:
            view.known |= view.pending[audience] if event.acquires else 0
            view.known |= view.earlier >> 1 + audience[0] & self._made_in[audience] if event.sequential else 0
        for audience in audiences:
            view.released[audience] |= view.known if event.releases else 0
            view.earlier |= (
                (view.known & self._made_in[audience]) << 1 + audience[0] if event.sequential else 0
            )
