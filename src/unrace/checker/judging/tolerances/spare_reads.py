"""Recognises a racing load whose value goes nowhere.

Where a block is smaller than its CTA, Triton has every warp load it and only some store. The load
races with the store (PTX ISA 8.7.1), but its value is dropped. The value is followed through registers in
every thread alike, so anything else that reads it counts as a use and none is missed.
"""

from collections.abc import Callable

from unrace.ir import ops
from unrace.ir.ops import Op
from unrace.ordering.events import Access
from unrace.ordering.faults import Fault


def is_spare_read(
    body: list[Op],
    position: Callable[[Op], int],
    fault: Fault,
    first: Access,
    second: Access,
) -> bool:
    load, store = (second, first) if first.kind.writes else (first, second)
    readers = fault.second_mask if load is second else fault.first_mask
    is_plain = isinstance(load.origin, ops.Load) and isinstance(store.origin, ops.Store)
    if not is_plain or load.cta != store.cta or readers & store.mask:
        return False
    start, end = position(load.origin), position(store.origin)
    if start > end or any(isinstance(each, ops.Branch) for each in body[start:end]):
        return False
    others = [each for each in body[start + 1 :] + body[:start] if each is not store.origin]
    return _stays_in_registers(set(load.origin.results), others)


def _stays_in_registers(tainted: set[str], body: list[Op]) -> bool:
    count = 0
    while count < len(tainted):  # A loop can carry a value back to an earlier instruction.
        count = len(tainted)
        for op in body:
            if tainted.isdisjoint([*op.sources, op.guard]):
                continue
            if not isinstance(op, ops.Compute | ops.Move):
                return False
            tainted.update(op.results)
    return True
