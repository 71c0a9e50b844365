"""Decides which finding, if any, a fault of the ordering pass is."""

from collections.abc import Mapping
from functools import cache
from itertools import islice
from typing import NamedTuple

from unrace.checker.judging import history
from unrace.checker.judging.numbering import Numbering, Verdict, compare
from unrace.checker.judging.spare_reads import is_spare_read
from unrace.checker.judging.unused_rows import UnusedRows
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Run
from unrace.ir.program import results_of, sources_of
from unrace.isa.ptx.syntax import Instruction
from unrace.model.codes import Severity
from unrace.model.threads import warps_of
from unrace.ordering.events import (
    Access,
    Done,
    Observe,
    Role,
    Signal,
    Space,
    Strength,
)
from unrace.ordering.faults import Fault
from unrace.ordering.races import racing_threads
from unrace.ordering.trace import distinct_events


class Ruling(NamedTuple):
    """An empty `message` or `severity` stands for the code's own."""

    code: str
    message: str = ""
    severity: Severity | None = None


_BY_RULE: Mapping[str, Ruling] = {
    "unwritten": Ruling("uninitialized-read"),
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
}


class Judge:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._numbering = cache(lambda cluster, rank: Numbering(kernel, cluster, rank))
        self._stored = cache(
            lambda cluster, rank, store: self._numbering(cluster, rank).stored(self._position(store))
        )
        self._position = cache(lambda instruction: _position_of(kernel, instruction))
        self._unused_rows = UnusedRows(kernel)
        self._is_used_at_once = cache(self._used_before_release)

    def rule(self, fault: Fault, run: Run) -> Ruling | None:
        first, second = fault.first, fault.second
        if fault.rule == "released-early" and second.origin.parts[0] == "atom":
            return None  # a counter that is read back need not announce the store; a reader would show a race
        if fault.rule in _BY_RULE:
            return _BY_RULE[fault.rule]
        if isinstance(second, Signal):
            if second.channel.family == "mbarrier":
                return Ruling("early-phase")
            waits = (event for event in distinct_events([fault.trace]) if isinstance(event, Observe))
            is_awaited = any(wait.channel == second.channel for wait in waits)
            return Ruling("mixed-barrier-rounds", severity=None if is_awaited else "warning")
        assert isinstance(second, Access)
        if fault.rule == "only-a-commit-is-left":
            # FlashAttention-4 ends so: back-to-back commits, of which the peer waits for the first.
            message = (
                "a CTA can exit before this commit arrives, although the work that it covers has finished"
            )
            return Ruling("exit-while-in-use", message, "warning") if second.owner != second.cta else None
        if fault.rule == "outlives-owner":
            return _at_exit(second)
        assert isinstance(first, Access)
        return (
            self._missing_fence(fault, first)
            if fault.rule == "fence"
            else self._race(fault, first, second, run)
        )

    def _missing_fence(self, fault: Fault, first: Access) -> Ruling:
        if first.kind.space == Space.MAPS:
            return Ruling("missing-tensor-map-fence")
        if first.kind.writes:
            return Ruling("missing-proxy-fence" + "-after-copy" * (first.kind.done == Done.COPY_GROUP))
        is_over = self._is_used_at_once(first.origin) or history.passed_two_barriers(fault, first)
        return Ruling("missing-proxy-fence-after-read", severity="note" if is_over else None)

    def _race(self, fault: Fault, first: Access, second: Access, run: Run) -> Ruling | None:
        kinds = first.kind, second.kind
        if first is second and first.kind.role == Role.BARRIER_SETUP:
            return None  # threads that set a barrier up alike, at one instruction
        if first.kind.done == Done.PIPE and second.origin.parts[1:2] == ("inval",):
            # Triton's warp-specialised kernels do this. Reusing the bytes that early is still an error.
            return Ruling(
                "mbarrier-misuse", "this commit can arrive after its mbarrier is invalidated", "warning"
            )
        is_first_use = first.origin.parts[:2] == ("mbarrier", "init") and second.kind.role == Role.BARRIER_USE
        if is_first_use and first.cta == second.cta and _within_one_warp(second.mask, first.mask):
            return None  # each user has set it up itself, in one instruction with the rest of its warp
        if is_first_use and self._crosses_relaxed(fault, first, second):
            # CUTLASS's sm_100 GEMMs do this, and ptxas turns the missing fence into a NOP.
            message = "a relaxed cluster barrier, with no fence.mbarrier_init, is all that follows this init"
            return Ruling("mbarrier-misuse", message, "warning")
        if any(kind.role in (Role.BARRIER_SETUP, Role.BARRIER_USE) for kind in kinds):
            return Ruling("mbarrier-misuse", _barrier_problem(first, second))
        if first.kind.done == Done.TENSOR_STORE:
            # CUTLASS's stream-K relies on a warp's loads staying behind its stores.
            if history.reads_back(first, second) and not len(racing_threads(first, second)[0]):
                message = "a warp loads these cells again with no tcgen05.wait::st after its store"
                return Ruling("unfinished-write", message, "warning")
            if second.kind.writes and history.was_read_back(fault, first):
                return None  # That load has the warning, and would race with this write too.
        if first.kind.space == Space.TENSOR and any(kind.role == Role.ALLOCATION for kind in kinds):
            return Ruling("tensor-memory-misuse", "tensor memory can be freed while it is still in use")
        if first.kind.space == Space.MAPS:
            return Ruling("tensor-map-race")
        if all(kind.strength == Strength.FLOAT_SUM for kind in kinds):
            return Ruling("unordered-float-reduction")
        values = (
            self._values(fault, first, second, run)
            if first.kind.writes and second.kind.writes
            else "different"
        )
        if values != "different":
            return None if values == "same" else Ruling("possible-write-write-race")
        if first.kind.space == Space.GLOBAL:
            if is_spare_read(self.kernel.program.body, self._position, fault, first, second):
                message = "spare threads read these bytes as they are written, and do not store their result"
                return Ruling("global-race", message, "warning")
            return _global_race(fault, first, second)
        code = "write-write-race" if first.kind.writes and second.kind.writes else "read-write-race"
        is_finished = first.kind.done in (Done.AT_ONCE, Done.TENSOR_LOAD)
        if (
            (is_finished or (first.kind.done == Done.COPY_GROUP and fault.issuer_knows))
            and first.cta == first.owner == second.cta
            and self._crosses_relaxed(fault, first, second)
        ):
            return Ruling(
                code, "only a relaxed cluster barrier orders these two accesses of one CTA", "warning"
            )
        if is_finished:
            return Ruling(code)
        if first.kind == second.kind and first.kind.done == Done.SIGNAL and not history.is_read(fault, first):
            # CUTLASS warms the L2 cache so.
            return Ruling("unfinished-write", "two copies overlap, in bytes that nothing reads", "warning")
        if self._unused_rows.cover(fault, first, second):
            return None
        if history.was_left_pending(fault, first):
            return Ruling("wrong-wait-count")
        return Ruling("unfinished-write" if first.kind.writes else "operand-overwritten")

    def _crosses_relaxed(self, fault: Fault, first: Access, second: Access) -> bool:
        has_one = self.kernel.program.has("cluster.arrive.relaxed")
        return has_one and history.crosses_relaxed_barrier(fault, first, second)

    def _values(self, fault: Fault, first: Access, second: Access, run: Run) -> Verdict:
        size, block_of = self.kernel.cluster_size, self.kernel.flow.block_of
        numbers = [
            self._stored(run.cluster_of[each.cta], each.cta % size, each.origin) for each in (first, second)
        ]
        by_same_threads = first.cta == second.cta and first.mask & second.mask
        repeats = first.origin is second.origin and first is not second and by_same_threads
        blocks = {block_of[self._position(each.origin)] for each in (first, second)}
        if numbers[0] is None and first.origin is second.origin and first.cta != second.cta:
            return "unknown"  # two CTAs' bulk stores may carry the same tile
        ours, theirs, distances = racing_threads(first, second, fault.first_mask, fault.second_mask)
        comparable = first.pattern.size == second.pattern.size and not distances.any()
        return compare(
            numbers[0],
            numbers[1],
            (ours, theirs),
            comparable=comparable,
            together=len(blocks) == 1 and not repeats,
        )

    def _used_before_release(self, load: Instruction) -> bool:
        """A load whose value has been used is over, whatever the proxies do."""
        loaded = set(results_of(load))
        for instruction in islice(self.kernel.program.body, self._position(load) + 1, None):
            if not loaded.isdisjoint(sources_of(instruction)):
                if instruction.parts[0] != "mov":
                    return True
                loaded.update(results_of(instruction))
            elif instruction.parts[0] in ("bar", "barrier") or instruction.opcode.startswith(
                "mbarrier.arrive"
            ):
                return False
        return False


def _position_of(kernel: Kernel, instruction: Instruction) -> int:
    return next(
        at for at in kernel.program.by_name[instruction.parts[0]] if kernel.program.body[at] is instruction
    )


def _within_one_warp(some: int, threads: int) -> bool:
    return not some & ~threads and len(warps_of(threads)) == 1


def _at_exit(access: Access) -> Ruling | None:
    if access.owner != access.cta:
        return Ruling("exit-while-in-use")
    if access.kind.done == Done.BULK_READ:
        return Ruling("exit-with-pending-store")
    if access.kind.done == Done.SIGNAL and access.kind.role == Role.DATA:
        return Ruling(
            "exit-while-in-use", "the CTA can exit while this copy still uses its shared memory", "warning"
        )
    return None


def _barrier_problem(first: Access, second: Access) -> str:
    names = {access.origin.parts[1] for access in (first, second) if access.kind.role == Role.BARRIER_SETUP}
    if Role.BARRIER_USE not in (first.kind.role, second.kind.role) and first.kind.role != second.kind.role:
        return "an mbarrier is set up in bytes that can still hold data, or the other way round"
    if "inval" in names:
        return "the mbarrier can be invalidated while it is still in use"
    if names:
        return "the mbarrier can be used before this initialisation has taken effect"
    return "an mbarrier's bytes can be overwritten while it is in use"


def _global_race(fault: Fault, first: Access, second: Access) -> Ruling:
    before = fault.trace.before(fault.position) if first.cta != second.cta else ()
    flags = [e for e in before if isinstance(e, Signal | Observe) and e.channel.family == "flag"]
    waits = [e for e in flags if isinstance(e, Observe) and e.cta == second.cta]
    seen = {e.channel for e in waits}
    signals = [e for e in flags if isinstance(e, Signal) and e.cta == first.cta and e.channel in seen]
    if signals and first.kind.done == Done.BULK_WRITE and not fault.issuer_knows:
        return Ruling("release-before-store-completes")
    skips_cache = second.kind.strength != Strength.WEAK or {"cg", "cv"}.intersection(second.origin.parts)
    is_taken = any(wait.origin.parts[0] == "atom" for wait in waits[:1])
    if (skips_cache or is_taken) and signals and history.released(fault, first, signals):
        # The last-block pattern of NVIDIA's own samples, and the stream-K barrier of CUTLASS.
        return Ruling("global-race", "a flag orders these two, but its reader does not acquire it", "warning")
    return Ruling("global-race")
