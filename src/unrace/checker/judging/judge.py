"""Decides which finding, if any, a fault of the ordering pass is.

Rule: two overlapping accesses, one of them a write, that are neither ordered by causality nor morally strong
are a data race (PTX ISA 8.7.1). Each fault gets the code for its kind of access, and stays an error unless
an entry of `tolerances` holds. Nothing is missed here but what a tolerance excuses.
"""

from collections.abc import Mapping
from itertools import islice

from unrace.checker.judging.cases import Case, Ruling
from unrace.checker.judging.doubts import doubt_about
from unrace.checker.judging.equality.comparing import Likeness
from unrace.checker.judging.tolerances import history
from unrace.checker.judging.tolerances.table import first_that_holds
from unrace.ir import ops
from unrace.model.codes import lookup
from unrace.ordering.events import Access, Commit, Done, Drain, Role, Signal, Space, Strength
from unrace.ordering.faults import Fault

_BY_RULE: Mapping[str, Ruling] = {
    "peer-not-started": Ruling("peer-not-started"),
    "before-grid-wait": Ruling("access-before-grid-wait"),
    "released-early": Ruling("release-before-store-completes"),
    "wait-may-be-lapped": Ruling("phase-overrun"),
    "may-see-earlier-round": Ruling(
        "phase-overrun", "this wait can pass on an earlier phase of the same parity"
    ),
    "round-may-end-early": Ruling("early-phase", "the phase can complete before these bytes are expected"),
    "barrier-overwritten": Ruling(
        "mbarrier-misuse", "this mbarrier's bytes were overwritten after it was initialised"
    ),
    "stale-read": Ruling("non-coherent-read"),
    "outlives-owner": Ruling("exit-while-in-use"),
    "only-a-commit-is-left": Ruling("exit-while-in-use"),
}
_COUNTED = (Done.COPY_GROUP, Done.BULK_READ, Done.BULK_WRITE, Done.MMA_GROUP)
_MAX_LOOKBACK = 20_000


def judge(case: Case) -> Ruling | None:
    ruling = _charge(case)
    if tolerance := first_that_holds(case, ruling.code):
        return tolerance.ruling(case, ruling)
    ruling = _with_cause(case, ruling) if case.fault.rule == "race" else ruling
    return ruling._replace(doubt=_doubt(case, ruling))


def _doubt(case: Case, ruling: Ruling) -> str:
    entry = lookup(ruling.code)
    if entry.severity != "error":
        return ""
    if doubt := doubt_about(case.fault):
        return doubt + (ruling.message or entry.title)
    if ruling.code in ("write-write-race", "global-race") and case.values == Likeness.UNKNOWN:
        return "two threads write these bytes in either order, and their values could not be compared"
    return ""


def _charge(case: Case) -> Ruling:
    fault = case.fault
    if fault.rule in _BY_RULE:
        return _BY_RULE[fault.rule]
    if isinstance(fault.second, Signal):
        return Ruling("early-phase" if fault.second.channel.family == "mbarrier" else "mixed-barrier-rounds")
    return _missing_fence(case.first) if fault.rule == "fence" else _race(case)


def _missing_fence(first: Access) -> Ruling:
    if first.kind.space == Space.MAPS:
        return Ruling("missing-tensor-map-fence")
    return Ruling("missing-proxy-fence")


def _race(case: Case) -> Ruling:
    first, second = case.first, case.second
    roles = {first.kind.role, second.kind.role}
    if roles & {Role.BARRIER_SETUP, Role.BARRIER_USE}:
        return Ruling("mbarrier-misuse", _barrier_problem(first, second))
    if first.kind.space == Space.TENSOR and Role.ALLOCATION in roles:
        return Ruling("tensor-memory-misuse", "tensor memory can be freed while it is still in use")
    if first.kind.space == Space.MAPS:
        return Ruling("tensor-map-race")
    if first.kind.strength == second.kind.strength == Strength.FLOAT_SUM:
        return Ruling("unordered-float-reduction")
    if first.kind.space == Space.GLOBAL:
        return Ruling("global-race")
    if first.kind.done in (Done.AT_ONCE, Done.TENSOR_LOAD):
        return Ruling(case.plain_race())
    return Ruling("unfinished-write" if first.kind.writes else "operand-overwritten")


def _barrier_problem(first: Access, second: Access) -> str:
    setups = {type(access.origin) for access in (first, second) if access.kind.role == Role.BARRIER_SETUP}
    if Role.BARRIER_USE not in (first.kind.role, second.kind.role) and first.kind.role != second.kind.role:
        return "an mbarrier is set up in bytes that can still hold data, or the other way round"
    if ops.MbarrierInvalidate in setups:
        return "the mbarrier can be invalidated while it is still in use"
    if setups:
        return "the mbarrier can be used before this initialisation has taken effect"
    return "an mbarrier's bytes can be overwritten while it is in use"


def _with_cause(case: Case, ruling: Ruling) -> Ruling:
    """A narrower code, where the trace shows why the two are unordered."""
    if ruling.code == "global-race" and history.is_announced_early(case.fault, case.first, case.second):
        return Ruling("release-before-store-completes")
    if ruling.code in ("unfinished-write", "operand-overwritten") and _left_pending(case.fault, case.first):
        return Ruling("wrong-wait-count")
    return ruling


def _left_pending(fault: Fault, first: Access) -> bool:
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
