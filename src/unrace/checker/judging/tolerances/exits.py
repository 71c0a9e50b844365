"""Tolerances for work that is still in flight when a CTA exits.

Rule: a CTA's shared and tensor memory go when its last thread exits, so some thread of it must have seen each
access to them finish (PTX ISA 5.1.7, 9.7.16.7). The manual does not say whether the hardware holds the memory
for a CTA's own asynchronous work. If it does not, these tolerances miss damage to the next CTA.
"""

from itertools import takewhile

from unrace.checker.judging.cases import Case
from unrace.checker.judging.tolerances.occurrences import traces_of
from unrace.checker.judging.tolerances.tolerance import tolerance
from unrace.ir import ops
from unrace.ordering.events import Access, Channel, Done, FlagRead, FlagWrite, Role
from unrace.ordering.trace import Position, Trace


@tolerance(
    "exit-while-in-use",
    outcome="warning",
    source="FlashAttention-4, which ends with two commits, of which the peer waits for the first",
    twin="The commit covers an MMA that the exiting CTA has not seen finish",
    message="a CTA can exit before this commit arrives, although the work that it covers has finished",
)
def exit_before_peers_commit(case: Case) -> bool:
    """All that is left is the arrival of a peer's `tcgen05.commit`, whose work this CTA has seen finish."""
    return case.fault.rule == "only-a-commit-is-left" and case.second.owner != case.second.cta


@tolerance(
    "exit-while-in-use",
    outcome="silent",
    source="Handshakes through flags in the shared memory of a cluster",
    twin="The peer answers before it reads",
)
def exit_after_peers_answer(case: Case) -> bool:
    """The access is a peer's acquiring read. That thread then writes a flag, which this CTA reads."""
    read = case.second
    return (
        isinstance(read.origin, ops.MemoryOp)
        and read.origin.order.acquires
        and all(_is_answered(read, trace) for trace in traces_of(case))
    )


def _is_answered(read: Access, trace: Trace) -> bool:
    since = takewhile(lambda event: event is not read, trace.before(Position(len(trace.chunks), 0)))
    watched: set[Channel] = set()
    for event in since:
        if isinstance(event, FlagRead) and event.cta == read.owner and event.observes:
            watched.add(event.channel)
        elif isinstance(event, FlagWrite) and event.channel in watched:
            if event.cta == read.cta and event.mask == read.mask and event.origin is not read.origin:
                return True
            watched -= {event.channel} if event.replaces else set()
    return False


@tolerance(
    "exit-while-in-use",
    outcome="note",
    source="DeepGEMM's sm_90 GEMMs, which never wait for their last store",
    twin="The copy reads or writes a peer's shared memory",
    code="exit-with-pending-store",
)
def exit_with_bulk_store(case: Case) -> bool:
    """The CTA's own bulk store may still be reading its shared memory."""
    return case.second.owner == case.second.cta and case.second.kind.done == Done.BULK_READ


@tolerance(
    "exit-while-in-use",
    outcome="warning",
    source="Pipelines that prefetch past their last tile",
    twin="The copy lands in a peer's shared memory",
    message="the CTA can exit while this copy still uses its shared memory",
)
def exit_with_bulk_load(case: Case) -> bool:
    """The CTA's own copy, which completes on an mbarrier, may still be using its shared memory."""
    kind = case.second.kind
    return case.second.owner == case.second.cta and kind.done == Done.SIGNAL and kind.role == Role.DATA


@tolerance(
    "exit-while-in-use",
    outcome="silent",
    source="CUTLASS's and Triton's `cp.async` pipelines, which prefetch past their last tile",
    twin="The access is to a peer's shared memory",
)
def exit_with_own_work(case: Case) -> bool:
    """What is unfinished is the CTA's own, in its own memory, and is no bulk copy's data."""
    return case.second.owner == case.second.cta


@tolerance(
    "peer-not-started",
    outcome="warning",
    source="CUTLASS's two-CTA tutorials; on a B300 a barrier before the free was enough (CUTLASS issue 3435)",
    twin="No cluster barrier comes before the paired `tcgen05.dealloc` either",
    message="a pair allocates tensor memory before both CTAs are known to have started",
)
def paired_allocation_at_start(case: Case) -> bool:
    """It is a paired `tcgen05.alloc`, which the manual wants behind a cluster barrier."""
    return isinstance(case.fault.second.origin, ops.TensorAllocate)
