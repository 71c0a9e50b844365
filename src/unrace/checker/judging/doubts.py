"""Whether a fault happens for some data, or only may.

An access that depends on unknown data stands for all that it could be. Two of them may never occur together,
so a fault between them is a gap, unless their shape shows that some data makes it happen.
"""

from unrace.checker.rules.memory.scattering import Scatter
from unrace.ir import ops
from unrace.ordering.events import Access
from unrace.ordering.faults import Fault

_WHICH_THREADS = "unknown data decides which threads get here, and if these do: "
_WHICH_BYTES = "unknown data decides which bytes this touches, and if they are the same: "


def doubt_about(fault: Fault) -> str:
    """The start of the gap's reason, or nothing if the fault is real."""
    events = [event for event in (fault.first, fault.second) if event]
    accesses = [event for event in events if isinstance(event, Access)]
    scatters = [access.pattern for access in accesses if isinstance(access.pattern, Scatter)]
    if not scatters:
        return _WHICH_THREADS if [access for access in accesses if access.maybe] == events else ""
    if len(accesses) < 2:
        return "" if scatters[0].is_sure else _WHICH_THREADS
    first, second = accesses
    if len(scatters) == 1:
        scattered, other = (first, second) if first.pattern is scatters[0] else (second, first)
        meets = scatters[0].free or _covers(other, scattered)
        return "" if meets and not other.maybe else _WHICH_BYTES
    is_sure = all(scatter.is_sure for scatter in scatters)
    return "" if is_sure and _must_collide(first, second, *scatters) else _WHICH_BYTES


def _covers(access: Access, scattered: Access) -> bool:
    common = scattered.pattern.common_bytes(access.pattern, access.base - scattered.base)
    return common.bit_count() == scattered.pattern.bits.bit_count()


def _must_collide(first: Access, second: Access, ours: Scatter, theirs: Scatter) -> bool:
    """There are more threads than places, or they update a place that each picks freely, as a histogram does.

    Free stores alone are not enough: the data may be a permutation.
    """
    if first is second:
        return first.mask.bit_count() > ours.places
    load, store = (second.origin, first.origin) if first.kind.writes else (first.origin, second.origin)
    is_update = isinstance(load, ops.Load) and isinstance(store, ops.Store) and load.address == store.address
    return is_update and ours.free and theirs.free
