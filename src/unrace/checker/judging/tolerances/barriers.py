"""Tolerances for setting barriers up and taking them down.

Rule: every use of an mbarrier is ordered after its init and before its inval (PTX ISA 9.7.13.15), and a
numbered barrier's arrivals fall into one round in every schedule (9.7.13.1). What each tolerance can miss is
a kernel in which the hardware does reorder the two.
"""

from unrace.checker.judging.cases import Case
from unrace.checker.judging.dataflow.numbering import operand_numbers
from unrace.checker.judging.tolerances import history
from unrace.checker.judging.tolerances.occurrences import traces_of
from unrace.checker.judging.tolerances.tolerance import tolerance
from unrace.ir import ops
from unrace.model.threads import from_members, warps_of
from unrace.ordering.events import Done, Observe, Role, Signal
from unrace.ordering.races import racing_threads
from unrace.ordering.trace import distinct_events


@tolerance(
    "mbarrier-misuse",
    outcome="silent",
    source="CuTe DSL, where a whole warp runs the init",
    twin="The threads give different counts, or two instructions set the barrier up",
)
def init_by_many_threads(case: Case) -> bool:
    """Several threads set one mbarrier up at the same instruction, with the same count."""
    if case.fault.first is not case.fault.second or case.first.kind.role != Role.BARRIER_SETUP:
        return False
    op = case.first.origin
    if not isinstance(op, ops.MbarrierInit) or isinstance(op.count, int):
        return True
    counts, (ours, theirs, _) = (
        operand_numbers(case.evidence.kernel, op, op.count),
        racing_threads(case.first, case.first),
    )
    return bool((counts[ours] == counts[theirs]).all())


@tolerance(
    "mbarrier-misuse",
    outcome="warning",
    source="Triton 3.6's warp-specialised kernels",
    twin="The barrier's bytes are reused for data that early",
    message="this commit can arrive after its mbarrier is invalidated",
)
def commit_after_inval(case: Case) -> bool:
    """The first is the arrival of a `tcgen05.commit`, and the second is `mbarrier.inval`."""
    return (
        case.fault.rule == "race"
        and case.first.kind.done == Done.PIPE
        and isinstance(case.second.origin, ops.MbarrierInvalidate)
    )


@tolerance(
    "mbarrier-misuse",
    outcome="silent",
    source="CuTe DSL",
    twin="A second warp runs the init too, or a lane uses the barrier of another",
)
def use_after_own_warps_init(case: Case) -> bool:
    """Lanes of one warp ran the init together, and every thread that now uses the barrier set that one up."""
    if not _is_init_then_use(case) or case.first.cta != case.second.cta:
        return False
    init, use = case.first, case.second
    pieces, _ = init.pattern.overlapping_pieces(use.pattern, use.base - init.base)
    setters = from_members(init.pattern.threads[pieces])
    return len(warps_of(init.mask)) == 1 and not use.mask & ~setters


@tolerance(
    "mbarrier-misuse",
    outcome="warning",
    source="CUTLASS's sm_100 GEMMs. ptxas 13.0 turns the missing `fence.mbarrier_init` into a `NOP`",
    twin="No cluster barrier follows the init",
    message="a relaxed cluster barrier, with no fence.mbarrier_init, is all that follows this init",
)
def init_before_relaxed_barrier(case: Case) -> bool:
    """The threads that ran the init then arrived at a cluster barrier, and the users waited on that round."""
    return _is_init_then_use(case) and history.crosses_relaxed_barrier(case)


@tolerance(
    "mixed-barrier-rounds",
    outcome="warning",
    source="CUTLASS's examples",
    twin="Some thread waits on the barrier",
)
def barrier_without_waiters(case: Case) -> bool:
    """No thread ever waits on this barrier, so it does not matter which round an arrival falls into."""
    arrival = case.fault.second
    assert isinstance(arrival, Signal)
    waits = (event for event in distinct_events(traces_of(case)) if isinstance(event, Observe))
    return all(wait.channel != arrival.channel for wait in waits)


def _is_init_then_use(case: Case) -> bool:
    return (
        case.fault.rule == "race"
        and isinstance(case.first.origin, ops.MbarrierInit)
        and case.second.kind.role == Role.BARRIER_USE
    )
