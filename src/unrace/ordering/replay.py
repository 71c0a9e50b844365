"""Walks traces and collects their faults. A stretch met again in a state already seen is skipped."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import inf
from typing import Any

from unrace.ordering import events as ev
from unrace.ordering.contents import overwritten_since
from unrace.ordering.faults import Fault, Relaxation, Rule, TooManyFaults
from unrace.ordering.knowledge import Knowledge, Snapshot
from unrace.ordering.layout import Layout
from unrace.ordering.races import RaceCheck
from unrace.ordering.synchronising import NeedsInference, Reading, Synchroniser
from unrace.ordering.trace import Chunk, Position, Trace, distinct_events

# States share most of their integers, so this many bits take about 200 MB.
_MAX_REMEMBERED_BITS = 4_000_000_000
# Remembering this many bits of a state takes about as long as one event.
_BITS_PER_EVENT = 12_000


@dataclass(eq=False, slots=True)
class _State:
    snapshot: Snapshot
    after: dict[tuple[Chunk, ...], "_State"] = field(default_factory=dict)


def find_faults(traces: list[Trace], *, shortcuts: bool = True, most: float = inf) -> list[Fault]:
    """Each pair of events is reported once, in the first trace that shows it."""
    events = distinct_events(traces)
    faults = _read(traces, events, shortcuts, Reading(infers=not shortcuts, most_faults=most))
    for relaxation in _relaxations(events) if any(fault.rule == Rule.RACE for fault in faults) else ():
        remaining = set(map(_identity, _read(traces, events, shortcuts, Reading(relaxation=relaxation))))
        for fault in faults:
            if fault.ordered_if is None and _identity(fault) not in remaining:
                fault.ordered_if = relaxation
    if _depends_on_mbarrier_scopes(events):
        known = set(map(_identity, faults))
        for fault in _read(traces, events, shortcuts, Reading(heeds_mbarrier_scopes=True)):
            if _identity(fault) not in known and _crosses_ctas_plainly(fault):
                fault.ordered_if = Relaxation.MBARRIER_SCOPE
                faults.append(fault)
    return faults


def _read(traces: list[Trace], events: list[ev.Event], shortcuts: bool, reading: Reading) -> list[Fault]:
    size = traces[0].cluster_size if traces else 1
    try:
        return _faults(traces, _Replay(events, size, shortcuts, reading))
    except NeedsInference:
        return _faults(traces, _Replay(events, size, shortcuts, reading._replace(infers=True)))


def _identity(fault: Fault) -> object:
    return fault.rule, fault.first, fault.second


def _relaxations(events: list[ev.Event]) -> Iterator[Relaxation]:
    """Those that could make a difference."""
    if any(isinstance(event, ev.FlagRead) and not event.acquires for event in events):
        yield Relaxation.ACQUIRE
    scoped = (event.kind if isinstance(event, ev.Access) else event for event in events)
    if any(
        isinstance(each, ev.Kind | ev.FlagRead | ev.FlagWrite | ev.MemoryFence) and each.reach < ev.Reach.GPU
        for each in scoped
    ):
        yield Relaxation.SCOPE


def _depends_on_mbarrier_scopes(events: list[ev.Event]) -> bool:
    remote = (event for event in events if isinstance(event, ev.Signal) and event.reach)
    signals = [event for event in remote if event.channel.family == "mbarrier"]
    waits = (event for event in events if isinstance(event, ev.Observe) and event.is_narrow)
    data = (each for each in events if isinstance(each, ev.Access) and _is_plain_data(each))
    is_narrow = any(each.is_narrow for each in signals) or bool(signals and any(waits))
    return is_narrow and any(access.owner != access.cta for access in data)


def _is_plain_data(access: ev.Access) -> bool:
    """All data in global memory; in shared memory, what no pipeline's copies and MMAs move."""
    kind = access.kind
    is_generic = kind.done in (ev.Done.AT_ONCE, ev.Done.COPY_GROUP) and kind.space != ev.Space.MAPS
    return kind.role == ev.Role.DATA and (is_generic or kind.space == ev.Space.GLOBAL)


def _crosses_ctas_plainly(fault: Fault) -> bool:
    first, second = fault.first, fault.second
    if not (isinstance(first, ev.Access) and isinstance(second, ev.Access)):
        return False
    return first.cta != second.cta and _is_plain_data(first) and _is_plain_data(second)


def _faults(traces: list[Trace], replay: "_Replay") -> list[Fault]:
    for trace in traces:
        replay.walk(trace)
    return replay.faults


class _Replay:
    def __init__(self, events: list[ev.Event], cluster_size: int, shortcuts: bool, reading: Reading) -> None:
        self.layout = Layout(events, cluster_size, ignores_scopes=reading.relaxation is Relaxation.SCOPE)
        self.knowledge = Knowledge(self.layout)
        self.shortcuts, self.most_faults = shortcuts, reading.most_faults
        races = RaceCheck(self.knowledge, self._report)
        sync = Synchroniser(self.knowledge, races, events, self._report, reading)
        self.handlers: dict[type, Callable[[Any], None]] = {
            ev.Access: races.run,
            ev.Meet: sync.meet,
            ev.Commit: sync.commit,
            ev.Drain: sync.drain,
            ev.ProxyFence: sync.proxy_fence,
            ev.MemoryFence: sync.memory_fence,
            ev.FlagWrite: sync.write_flag,
            ev.FlagRead: sync.read_flag,
            ev.Signal: sync.signal,
            ev.Flip: sync.flip,
            ev.Observe: sync.observe,
            ev.NeedsPeer: sync.needs_peer,
            ev.GridWait: sync.grid_wait,
            ev.NeedsGridWait: sync.needs_grid_wait,
        }
        self.start = _State(self.knowledge.snapshot())
        self.states: dict[Snapshot, _State] = {}
        self.landmarks: set[Chunk] = set()
        self.faults: list[Fault] = []
        self.reported: set[tuple[Rule, ev.Event | None, ev.Event]] = set()
        self.trace = Trace()
        self.chunk_index = self.event_index = 0

    def walk(self, trace: Trace) -> None:
        self.trace = trace
        # `state` is where the walk stands, if that is a remembered state; `loaded` is what `knowledge` holds.
        state: _State | None = self.start
        loaded: _State | None = None
        for start, stretch in self._stretches(trace):
            if state and stretch in state.after:
                state = state.after[stretch]
                continue
            if state and state is not loaded:
                self.knowledge.restore(state.snapshot)
            for self.chunk_index, chunk in enumerate(stretch, start):
                for self.event_index, event in enumerate(chunk.events):
                    self.handlers[type(event)](event)
            loaded = self._remember() if self.shortcuts and stretch[-1].uses > 1 else None
            if state and loaded:
                state.after[stretch] = loaded
            state = loaded
        if state and state is not loaded:
            self.knowledge.restore(state.snapshot)
        if trace.finished:
            self.chunk_index, self.event_index = len(trace.chunks), 0
            self._check_exits()

    def _stretches(self, trace: Trace) -> Iterator[tuple[int, tuple[Chunk, ...]]]:
        """Runs of chunks, each long enough to be worth a state. Equal loops are cut at equal places."""
        start = events = 0
        for end, chunk in enumerate(trace.chunks, 1):
            events += len(chunk.events)
            if chunk not in self.landmarks:
                if chunk.uses == 1 or events * _BITS_PER_EVENT < len(self.knowledge.held) * self.layout.width:
                    continue
                self.landmarks.add(chunk)
            yield start, tuple(trace.chunks[start:end])
            start, events = end, 0
        if start < len(trace.chunks):
            yield start, tuple(trace.chunks[start:])

    def _remember(self) -> _State:
        snapshot = self.knowledge.snapshot()
        if len(self.states) * len(snapshot) * (self.layout.width + 300) > _MAX_REMEMBERED_BITS:
            for state in (self.start, *self.states.values()):
                state.after.clear()
            self.states.clear()
        return self.states.setdefault(snapshot, _State(snapshot))

    def _check_exits(self) -> None:
        """A CTA's memory goes when its last thread does, so some thread of it must see each access finish."""
        layout, knowledge = self.layout, self.knowledge
        knowledge.settle()
        final = {cta: knowledge.joined(tuple(atoms)) for cta, atoms in layout.atoms.in_cta.items()}
        finished = layout.select(space=(ev.Space.SHARED, ev.Space.TENSOR)) & knowledge.live
        unseen = {cta: finished & ~known for cta, known in final.items()}
        work = layout.select(done=(ev.Done.PIPE,), role=(ev.Role.DATA,))
        for access, site in layout.sites.items():
            if (theirs := unseen.get(access.owner, finished)) & site.bits:
                is_idle = access.kind.done == ev.Done.PIPE and not theirs & work & layout.mine[site.team[0]]
                self._report(
                    Rule.ONLY_A_COMMIT_IS_LEFT if is_idle else Rule.OUTLIVES_OWNER,
                    None,
                    access,
                    0,
                    access.mask,
                    False,
                )

    def _report(
        self,
        rule: Rule,
        first: ev.Event | None,
        second: ev.Event,
        first_mask: int,
        second_mask: int,
        knows: bool,
    ) -> bool:
        position = Position(self.chunk_index, self.event_index)
        if rule == Rule.FENCE:
            assert isinstance(first, ev.Access) and isinstance(second, ev.Access)
            if overwritten_since(first, second, self.trace.before(position)):
                return False
        if (rule, first, second) not in self.reported:
            if len(self.faults) >= self.most_faults and position != self.faults[0].position:
                raise TooManyFaults(position)
            self.reported.add((rule, first, second))
            self.faults.append(
                Fault(rule, first, second, self.trace, position, first_mask, second_mask, knows)
            )
        return True
