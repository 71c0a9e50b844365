"""What else a trace shows about a fault. The conditions of the tolerances ask these questions."""

from functools import reduce
from itertools import dropwhile, takewhile
from operator import or_

from unrace.checker.judging.cases import Case
from unrace.checker.judging.tolerances.occurrences import traces_of, wherever_they_race
from unrace.ir import ops
from unrace.ordering.events import (
    Access,
    Done,
    Drain,
    Event,
    FlagRead,
    FlagWrite,
    Flip,
    Observe,
    Signal,
)
from unrace.ordering.faults import Fault
from unrace.ordering.races import same_memory, share_bytes
from unrace.ordering.trace import distinct_events


def crosses_relaxed_barrier(case: Case) -> bool:
    """Whether the first's threads arrived at a cluster barrier on which the second's then waited."""
    has_one = not all(op.order.releases for _, op in case.evidence.kernel.program.find(ops.ClusterArrive))
    return has_one and wherever_they_race(
        case, lambda fault: _crosses_barrier(fault, case.first, case.second)
    )


def _crosses_barrier(fault: Fault, first: Access, second: Access) -> bool:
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


def flags_between(fault: Fault, first: Access, second: Access) -> tuple[list[FlagWrite], list[FlagRead]]:
    """The flags that the second's CTA has read, and the writes of the first's CTA to them."""
    flags = [each for each in fault.trace.before(fault.position) if isinstance(each, FlagRead | FlagWrite)]
    reads = [each for each in flags if isinstance(each, FlagRead) and each.cta == second.cta]
    seen = {each.channel for each in reads}
    return [e for e in flags if isinstance(e, FlagWrite) and e.cta == first.cta and e.channel in seen], reads


def took_turns(fault: Fault, first: Access, reads: list[FlagRead]) -> bool:
    """Whether the first access also followed a look at one of these flags, as under a lock."""
    events = dropwhile(lambda event: event is not first, fault.trace.before(fault.position))
    looks = (each for each in events if isinstance(each, FlagRead) and each.observes)
    channels, ops_used = {each.channel for each in reads}, {each.origin for each in reads}
    return any(
        each.cta == first.cta
        and each.channel in channels
        and (each.cta != reads[0].cta or (each.origin in ops_used and each.mask & first.mask))
        for each in looks
    )


def is_announced_early(fault: Fault, first: Access, second: Access) -> bool:
    """Whether a flag was set while the first, a bulk store, was still in flight."""
    is_in_flight = first.kind.done == Done.BULK_WRITE and not fault.issuer_knows
    return is_in_flight and bool(flags_between(fault, first, second)[0])


def are_read(case: Case) -> bool:
    """Whether anything ever reads a byte of either write."""
    accesses = (event for event in distinct_events(traces_of(case)) if isinstance(event, Access))
    reads = (each for each in accesses if not each.kind.writes or isinstance(each.origin, ops.Atomic))
    return any(_overlap(case.first, each) or _overlap(case.second, each) for each in reads)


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
    once = twice = 0
    for wait in waits:
        twice, once = twice | once & wait.mask, once | wait.mask
        if not fault.first_mask & ~twice:
            return True
    return False
