"""Holds a condition to every place where two accesses race.

The ordering pass reports a pair of events once. What lies between them can differ in another iteration, or in
another class of CTAs, so a tolerance that rests on that must be tried there too.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from unrace.checker.judging.cases import Case
from unrace.ordering.events import Access, Event, Space
from unrace.ordering.faults import Fault
from unrace.ordering.replay import find_faults
from unrace.ordering.trace import Chunk, Position, Trace


def wherever_they_race(case: Case, holds: Callable[[Fault], bool]) -> bool:
    """`holds` must stay true when more events come between the two."""
    fault = case.fault
    if not holds(fault):
        return False
    for trace in traces_of(case):
        for position in _meetings(trace, case.first, case.second):
            elsewhere = replace(fault, trace=trace, position=position)
            if not holds(elsewhere) and _race_at(trace, position, case.first, case.second):
                return False
    return True


def traces_of(case: Case) -> list[Trace]:
    """Those in which the fault's second event occurs."""
    traces = dict.fromkeys([case.fault.trace, *(run.trace for run in case.evidence.runs)])
    return [trace for trace in traces if case.fault.second in case.evidence.once(_events_in, trace)]


def _events_in(_: object, trace: Trace) -> set[Event]:
    return {each for chunk in trace.distinct_chunks() for event in chunk.events for each in _parts(event)}


def _parts(event: Event) -> tuple[Event, ...]:
    """An arrival or a wait also uses its barrier's bytes."""
    use = getattr(event, "use", None)
    return (event, use) if use else (event,)


def _meetings(trace: Trace, first: Access, second: Access) -> Iterator[Position]:
    """The second's next turn after each of the first's, once for each stretch that can lie between."""
    places = {
        chunk: [
            (at, first in parts)
            for at, parts in enumerate(map(_parts, chunk.events))
            if first in parts or second in parts
        ]
        for chunk in trace.distinct_chunks()
    }
    start, seen = None, set()
    for index, chunk in enumerate(trace.chunks):
        for at, is_first in places[chunk]:
            if (
                start is not None
                and not is_first
                and (key := (*trace.chunks[start : index + 1], at)) not in seen
            ):
                seen.add(key)
                yield Position(index, at)
            start = index if is_first else None


def _race_at(trace: Trace, position: Position, first: Access, second: Access) -> bool:
    """Orders the trace up to there, with that turn of the second made an event of its own."""
    *before, event = trace.chunks[position.chunk].events[: position.event + 1]
    own = replace(second)
    last = Chunk((*before, own if event is second else replace(event, use=own)))  # type: ignore[call-arg]
    chunks = [*trace.chunks[: position.chunk], last]
    if any(
        isinstance(e, Access) and e.kind.space == Space.GLOBAL for chunk in set(chunks) for e in chunk.events
    ):
        return True  # such a trace is ordered in parts, so this cannot be told
    faults = find_faults([replace(trace, chunks=chunks, finished=False)])
    return any(fault.first is first and fault.second is own for fault in faults)
