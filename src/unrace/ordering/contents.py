"""Questions about which write a byte holds, answered from the order of one trace."""

from collections.abc import Iterable

from unrace.ordering.events import Access, Event, Space
from unrace.ordering.races import same_memory


def overwritten_since(first: Access, second: Access, earlier_events: Iterable[Event]) -> bool:
    """Whether accesses between the two answer for every byte that they share.

    A write does, as it replaces the byte. So does an ordinary read if `second` overwrites: the data is dead.
    Not in global memory, where the read may be served from a cache that the store has not left.
    """
    base = max(first.base, second.base)
    shared = first.pattern.common_bytes(second.pattern, second.base - first.base)
    end = base + shared.bit_length()
    reads_count = first.kind.writes and second.kind.writes and first.kind.space != Space.GLOBAL
    for event in earlier_events:
        if event is first:
            break
        if not isinstance(event, Access) or event.maybe:
            continue
        if not event.kind.writes and not (reads_count and not event.kind.async_proxy):
            continue
        if event.base < end and event.base + event.pattern.span > base and same_memory(event, first):
            bits, distance = event.pattern.bits, event.base - base
            shared &= ~(bits << distance if distance >= 0 else bits >> -distance)
            if not shared:
                return True
    return False
