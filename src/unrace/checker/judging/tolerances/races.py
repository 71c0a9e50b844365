"""Tolerances for two accesses to data that nothing orders.

Rule: such accesses are a data race if one writes (PTX ISA 8.7.1). Each tolerance here shows that the race
cannot change a result, or names hardware behaviour that production kernels rely on and the manual does not
promise. Those of the second sort can miss a fault on a later GPU, so they leave a warning.
"""

from unrace.checker.judging.cases import Case
from unrace.checker.judging.equality.comparing import Likeness
from unrace.checker.judging.tolerances import history
from unrace.checker.judging.tolerances.occurrences import wherever_they_race
from unrace.checker.judging.tolerances.spare_reads import is_spare_read, only_seeds_a_swap
from unrace.checker.judging.tolerances.tolerance import tolerance
from unrace.checker.judging.tolerances.unused_rows import only_unused_rows
from unrace.checker.rules.memory.scattering import Scatter
from unrace.ir import ops
from unrace.ordering.events import Done, Strength
from unrace.ordering.faults import Relaxation, Rule
from unrace.ordering.races import racing_threads

_DATA_RACES = ("read-write-race", "write-write-race", "unfinished-write", "operand-overwritten")
_WRITE_RACES = ("write-write-race", "unfinished-write", "global-race")


@tolerance(
    "unfinished-write",
    outcome="warning",
    source="CUTLASS's stream-K, which relies on a warp's loads staying behind its stores",
    twin="Another warp loads the cells",
    message="a warp loads these cells again with no tcgen05.wait::st after its store",
)
def own_tensor_store_loaded(case: Case) -> bool:
    """A `tcgen05.ld` takes cells from an unfinished `tcgen05.st`, and each cell stays within one warp."""
    first, second = case.first, case.second
    return (
        first.kind.done == Done.TENSOR_STORE
        and history.reads_back(first, second)
        and not len(racing_threads(first, second)[0])
    )


@tolerance(
    "unfinished-write",
    "tensor-memory-misuse",
    outcome="silent",
    source="CUTLASS's stream-K. The load has the warning, and would race with this write too",
    twin="The warp that stored has not loaded the cells",
)
def tensor_store_already_loaded(case: Case) -> bool:
    """Cells of an unfinished `tcgen05.st` are overwritten or freed after the same threads loaded them."""
    return (
        case.first.kind.done == Done.TENSOR_STORE
        and case.second.kind.writes
        and wherever_they_race(case, lambda fault: history.was_read_back(fault, case.first))
    )


@tolerance(
    *_DATA_RACES,
    outcome="silent",
    source="Compaction through a shared counter, as in top-k",
    twin="The counter is set again between the two tickets, or each thread writes past its own place",
)
def distinct_tickets(case: Case) -> bool:
    """Both addresses are tickets from one run of a counter that only grows, scaled alike, and both accesses
    lie within one ticket's place."""
    first, second = case.first, case.second
    ours, theirs = first.pattern, second.pattern
    if not isinstance(ours, Scatter) or not isinstance(theirs, Scatter) or not ours.counter:
        return False
    end = max(first.base + ours.access_bytes, second.base + theirs.access_bytes)
    is_alike = (ours.counter, ours.step) == (theirs.counter, theirs.step)
    return is_alike and end - min(first.base, second.base) <= ours.step


@tolerance(
    *_WRITE_RACES,
    outcome="silent",
    source="Triton, which lets several warps compute one tile and store it to the same bytes",
    twin="Each thread stores its own number",
)
def equal_values(case: Case) -> bool:
    """Both are stores, and wherever two threads meet, in one CTA or in any two, their values are computed
    alike from the same data. A fused multiply-add counts as its product and its sum."""
    return case.values == Likeness.SAME


@tolerance(
    *_WRITE_RACES,
    outcome="silent",
    source="Triton's `argmax` and Welford reductions, whose every lane stores the result",
    twin="The lanes' steps do not mirror one another, as in a difference",
)
def butterfly_reduction(case: Case) -> bool:
    """Both are stores of what lanes got from `shfl.bfly`. The two values agree on sample data, or
    differ only by rounding, and each warp that takes part holds the same in the same lane."""
    return case.values == Likeness.MIRRORED


@tolerance(
    "global-race",
    outcome="warning",
    source="Triton's updates in place, where the block is smaller than its CTA",
    twin="The spare threads store their result, or pass it to a thread that does",
    message="spare threads read these bytes as they are written, and do not store their result",
)
def spare_read(case: Case) -> bool:
    """The warp that stores each element loads it at the same instruction as the others, of its CTA, that
    race with it. Followed through registers, shuffles and shared memory in every CTA, their value reaches no
    store to global memory, no address and no branch around an access."""
    return is_spare_read(case)


@tolerance(
    "global-race",
    "read-write-race",
    outcome="warning",
    source="The CUDA programming guide's `atomicAdd` for doubles, and every loop modelled on it",
    twin="The value loaded is also stored, or the other access is not a compare-and-swap",
    message="this plain load races, but it only gives a compare-and-swap loop its first guess",
)
def guess_for_a_swap(case: Case) -> bool:
    """A plain load races with a compare-and-swap of its size. Its value is what a compare-and-swap in a loop
    expects, and until that has run it reaches only arithmetic and branches."""
    return only_seeds_a_swap(case)


@tolerance(
    "global-race",
    outcome="warning",
    source="NVIDIA's last-block sample, and the stream-K barrier of CUTLASS",
    twin="The flag is polled with a relaxed load and the data read through the cache, or nothing releases it",
    message="a flag orders these two, but its reader does not acquire it",
)
def flag_not_acquired(case: Case) -> bool:
    """These very accesses would be in order if reading a flag acquired it. The data is then read as volatile,
    strong, `.cg` or `.cv`; or an atomic read the flag, either once, as the last CTA to arrive does, or in a
    hand-off that goes one way. A lock needs its acquire."""
    fault, first, second, kernel = case.fault, case.first, case.second, case.evidence.kernel
    if fault.ordered_if is not Relaxation.ACQUIRE:
        return False
    reads = history.flags_between(fault, first, second)[1]
    is_polled = any(
        kernel.flow.on_cycle(kernel.flow.block_of[case.evidence.position(e.origin)]) for e in reads
    )
    swaps = any(isinstance(e.origin, ops.Atomic) and e.origin.update in ("cas", "exch") for e in reads)
    if is_polled and swaps and second.kind.writes and history.took_turns(fault, first, reads):
        return False
    if second.kind.strength != Strength.WEAK or _skips_l1(second.origin):
        return True
    by_atomics = bool(reads) and all(_returns_old_value(each.origin) for each in reads)
    return by_atomics and not (is_polled and history.took_turns(fault, first, reads))


@tolerance(
    "read-write-race",
    "write-write-race",
    "global-race",
    outcome="warning",
    source="CUTLASS's arch/barrier.h, which leaves arrivals and waits at the default scope of `.cta`",
    twin="Nothing arrives on the mbarrier after the store",
    message="an mbarrier orders these two CTAs' accesses, but its scope is one CTA",
)
def mbarrier_of_narrow_scope(case: Case) -> bool:
    """These very accesses would be in order if the arrival and the wait had `.cluster` scope."""
    return case.fault.ordered_if is Relaxation.MBARRIER_SCOPE


@tolerance(
    "release-before-store-completes",
    outcome="silent",
    source="Tile counters of persistent kernels. A thread that read the tile would show as a race",
    twin="A release store follows the bulk store",
)
def counter_after_bulk_store(case: Case) -> bool:
    """What follows the unfinished bulk store is an `atom`, which need not announce it."""
    return _returns_old_value(case.fault.second.origin)


@tolerance(
    "release-before-store-completes",
    outcome="warning",
    source="Kernels whose CTAs hand other data to one another while their output is on its way",
    twin="No thread of the launch reads the flag, so it is for another kernel; or one then reads the tile",
    message="a flag can be released before this bulk store has landed, though no thread here reads its bytes",
)
def flag_for_other_data(case: Case) -> bool:
    """The launch itself reads the flag's buffer, and no access of the launch races with the store."""
    kernel, store = case.evidence.kernel, case.first.origin
    flag = kernel.buffers(kernel.global_addresses[case.fault.second.origin])
    is_read = any(
        isinstance(op, ops.MemoryOp) and op.order is not ops.Order.WEAK and op.results
        for op, address in kernel.global_addresses.items()
        if flag & kernel.buffers(address)
    )
    races = (each for each in case.evidence.faults if each.rule == Rule.RACE)
    return is_read and not any(e and e.origin is store for each in races for e in (each.first, each.second))


@tolerance(
    *_DATA_RACES,
    outcome="warning",
    source="DeepGEMM's start-up",
    twin="The two accesses are of different CTAs, or a copy is waited for only after the barrier",
    code=Case.plain_race,
    message="only a relaxed cluster barrier orders these two accesses of one CTA",
)
def relaxed_barrier_in_one_cta(case: Case) -> bool:
    """One CTA makes both accesses, to its own memory. The first's threads saw it finish and then arrived at a
    relaxed cluster barrier, and the second's threads waited on that round."""
    first = case.first
    is_finished = first.kind.done in (Done.AT_ONCE, Done.TENSOR_LOAD) or (
        first.kind.done == Done.COPY_GROUP and case.fault.issuer_knows
    )
    return (
        is_finished and first.cta == first.owner == case.second.cta and history.crosses_relaxed_barrier(case)
    )


@tolerance(
    "unfinished-write",
    outcome="warning",
    source="CUTLASS's examples, which warm the L2 cache so",
    twin="Something reads the bytes",
    message="two copies overlap, in bytes that nothing reads",
)
def copies_never_read(case: Case) -> bool:
    """Both are bulk copies into shared memory, and nothing ever reads the bytes of either."""
    first = case.first
    return first.kind == case.second.kind and first.kind.done == Done.SIGNAL and not history.are_read(case)


@tolerance(
    "unfinished-write",
    "operand-overwritten",
    outcome="silent",
    source="DeepGEMM's tiles of fewer than 64 rows",
    twin="A warp that holds those rows' results writes to memory",
)
def unused_mma_rows(case: Case) -> bool:
    """The bytes are only in rows of an MMA's A operand whose results no thread passes on."""
    return only_unused_rows(case)


def _skips_l1(op: ops.Op) -> bool:
    return isinstance(op, ops.Load) and op.skips_l1


def _returns_old_value(op: ops.Op) -> bool:
    return isinstance(op, ops.Atomic) and bool(op.destinations)
