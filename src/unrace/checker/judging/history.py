"""What else the trace shows about a fault, which can change its code or its severity."""

from functools import reduce
from itertools import islice, takewhile
from operator import or_

from unrace.ordering.events import (
    Access,
    Commit,
    Done,
    Drain,
    Event,
    Flip,
    MemoryFence,
    Observe,
    Publishes,
    Signal,
)
from unrace.ordering.faults import Fault
from unrace.ordering.races import same_memory, share_bytes
from unrace.ordering.trace import distinct_events

_COUNTED = (Done.COPY_GROUP, Done.BULK_READ, Done.BULK_WRITE, Done.MMA_GROUP)
_MAX_LOOKBACK = 20_000


def crosses_relaxed_barrier(fault: Fault, first: Access, second: Access) -> bool:
    """The manual gives such a barrier no memory order, but DeepGEMM and CUTLASS rely on some."""
    waited = arrived = 0
    has_ended = False
    for event in takewhile(lambda event: event is not first, fault.trace.before(fault.position)):
        if isinstance(event, Drain) and first.kind.done in event.queues and event.cta == first.cta:
            break  # The barrier must follow the wait.
        if not isinstance(event, Signal | Flip | Observe) or event.channel.family != "cluster":
            continue
        if isinstance(event, Flip):
            has_ended |= not fault.second_mask & ~waited
        elif isinstance(event, Observe):
            waited |= event.mask if event.cta == second.cta else 0
        elif has_ended and event.cta == first.cta:
            arrived |= event.mask
    return not fault.first_mask & ~arrived


def released(fault: Fault, first: Access, signals: list[Signal]) -> bool:
    fences = (
        e for e in fault.trace.before(fault.position) if isinstance(e, MemoryFence) and e.cta == first.cta
    )
    return any(signal.publishes == Publishes.EVERYTHING for signal in signals) or any(f.reach for f in fences)


def is_read(fault: Fault, write: Access) -> bool:
    accesses = (event for event in distinct_events([fault.trace]) if isinstance(event, Access))
    return any(not each.kind.writes and _overlap(write, each) for each in accesses)


def _overlap(first: Access, second: Access) -> bool:
    return same_memory(first, second) and share_bytes(first, second)


def reads_back(store: Access, later: Event) -> bool:
    return isinstance(later, Access) and later.kind.done == Done.TENSOR_LOAD and _overlap(store, later)


def was_read_back(fault: Fault, store: Access) -> bool:
    since = takewhile(lambda event: event is not store, fault.trace.before(fault.position))
    readers = reduce(or_, (event.mask for event in since if reads_back(store, event)), 0)
    return not fault.first_mask & ~readers


def passed_two_barriers(fault: Fault, first: Access) -> bool:
    since = takewhile(lambda event: event is not first, fault.trace.before(fault.position))
    waits = (
        e for e in since if isinstance(e, Observe) and e.channel.family == "named" and e.cta == first.cta
    )
    return len(list(islice((wait for wait in waits if wait.mask & first.mask), 2))) == 2


def was_left_pending(fault: Fault, first: Access) -> bool:
    """Whether its threads committed it and then waited, but with a count that let it stay in flight."""
    if first.kind.done not in _COUNTED or fault.issuer_knows:
        return False
    waited = committed = False
    for event in islice(fault.trace.before(fault.position), _MAX_LOOKBACK):
        if event is first:
            return committed
        if (
            isinstance(event, Drain | Commit)
            and event.cta == first.cta
            and event.mask & first.mask
            and first.kind.done in event.queues
        ):
            waited |= isinstance(event, Drain)
            committed |= waited and isinstance(event, Commit)
    return False
