"""Recognises racing loads whose value does no harm.

Where a block is smaller than its CTA, Triton has several threads load each element and only one store it. The
others race with that store (PTX ISA 8.7.1), but their value is dropped. A compare-and-swap loop may likewise
start from a plain load, which the swap then checks.
"""

from collections import defaultdict

import numpy as np

from unrace.checker.judging.cases import Case, Evidence
from unrace.checker.judging.dataflow.racing_reads import follow_racing_reads
from unrace.checker.judging.dataflow.taint import Followed
from unrace.ir import ops
from unrace.ir.ops import Op
from unrace.model.errors import InputError
from unrace.model.threads import WARP, from_members
from unrace.ordering.events import Access, Space
from unrace.ordering.faults import Fault, Rule


def is_spare_read(case: Case) -> bool:
    # The run that follows the values may take the flags in an order in which the load does not happen.
    if case.run.took_turns or not (found := _spare_readers(case.fault)):
        return False
    readers: dict[Op, int] = defaultdict(int)
    for load, threads in case.evidence.once(_all_spare_readers, case.evidence.faults):
        readers[load] |= threads
    followed = case.evidence.once(_follow, frozenset(readers.items()))
    return followed.is_whole and found[0].location not in followed.reaches


def only_seeds_a_swap(case: Case) -> bool:
    load, swap = (case.second, case.first) if case.first.kind.writes else (case.first, case.second)
    if not (isinstance(load.origin, ops.Load) and isinstance(swap.origin, ops.Atomic)):
        return False
    is_same_word = load.origin.size_bytes == swap.origin.size_bytes
    return is_same_word and swap.origin.update == "cas" and case.evidence.once(_feeds_only_swaps, load.origin)


def _all_spare_readers(_: Evidence, faults: tuple[Fault, ...]) -> list[tuple[Op, int]]:
    return [found for fault in faults if (found := _spare_readers(fault))]


def _spare_readers(fault: Fault) -> tuple[Op, int] | None:
    """The load, and the threads that race there, if the warp that stores each element loads it there too."""
    first, second = fault.first, fault.second
    if fault.rule != Rule.RACE or not isinstance(first, Access) or not isinstance(second, Access):
        return None
    load, store = (second, first) if first.kind.writes else (first, second)
    is_plain = isinstance(load.origin, ops.Load) and isinstance(store.origin, ops.Store)
    if not is_plain or load.kind.space != Space.GLOBAL or load.cta != store.cta:
        return None
    pieces, others = load.pattern.overlapping_pieces(store.pattern, store.base - load.base)
    readers, writers = load.pattern.threads[pieces], store.pattern.threads[others]
    is_own = readers == writers
    if is_own.all() or not np.isin(others, others[readers // WARP == writers // WARP]).all():
        return None
    return load.origin, from_members(readers[~is_own]) & (
        fault.second_mask if load is second else fault.first_mask
    )


def _follow(evidence: Evidence, readers: frozenset[tuple[Op, int]]) -> Followed:
    try:
        return follow_racing_reads(
            evidence.dependences, dict(sorted(readers, key=lambda each: each[0].ptx_line))
        )
    except InputError:  # A branch depends on a parameter that was not given.
        return Followed({}, is_whole=False)


def _feeds_only_swaps(evidence: Evidence, load: ops.Load) -> bool:
    """Its value is what a swap expects, and otherwise reaches only arithmetic and the branches of that loop.

    After the loop a register may hold a value that a swap has confirmed, so that counts as no use.
    """
    flow, position = evidence.kernel.flow, evidence.position
    fed = evidence.dependences.fed_by([load], until=lambda op: isinstance(op, ops.Atomic))
    values = {name for op in fed if not isinstance(op, ops.Atomic) for name in op.results}
    swaps = [op for op in fed if isinstance(op, ops.Atomic) and op.update == "cas" and op.values[0] in values]
    homes = {flow.block_of[position(op)] for op in swaps}
    if not swaps or not all(map(flow.on_cycle, homes)):
        return False
    uses = (
        op
        for op in fed - {load, *swaps}
        if not isinstance(op, ops.Compute | ops.Move | ops.Branch | ops.Exit)
    )
    unchecked = flow.reach([flow.block_of[position(load)]], lambda block: block not in homes) | homes
    return all(flow.block_of[position(op)] not in unchecked for op in uses)
