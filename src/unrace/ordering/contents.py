"""Questions about which write a byte holds, answered from the order of one trace."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from unrace.ordering.events import Access, Event, Role, Space
from unrace.ordering.faults import Fault, Rule
from unrace.ordering.races import same_memory
from unrace.ordering.trace import Position, Trace


def unwritten_reads(trace: Trace) -> Iterator[Fault]:
    """Reads of shared or tensor memory that come before any write to some of their bytes."""
    written: dict[tuple[Space, int], int] = defaultdict(int)
    seen: set[object] = set()
    for chunk_index, chunk in enumerate(trace.chunks):
        if chunk in seen:
            continue
        seen.add(chunk)
        for index, event in enumerate(chunk.events):
            if not isinstance(event, Access) or event.kind.space > Space.TENSOR:
                continue
            memory = event.kind.space, event.owner
            if (key := (memory, event.kind.writes, event.pattern, event.base)) in seen:
                continue
            seen.add(key)
            bits = event.pattern.bits
            if event.kind.writes:
                written[memory] |= bits << event.base
            elif event.kind.role == Role.DATA and not event.maybe:
                found = written[memory] >> event.base & bits
                # A load takes whole groups of tensor-memory lanes, and a tile of 64 rows fills half of them.
                if not found or (found != bits and event.kind.space == Space.SHARED):
                    yield Fault(
                        Rule.UNWRITTEN, None, event, trace, Position(chunk_index, index), 0, event.mask
                    )


def overwritten_since(first: Access, second: Access, earlier_events: Iterable[Event]) -> bool:
    """Whether accesses between the two answer for every byte that they share.

    A write does, as it replaces the byte. So does an ordinary read if `second` overwrites: the data is dead.
    """
    base = max(first.base, second.base)
    shared = first.pattern.common_bytes(second.pattern, second.base - first.base)
    end = base + shared.bit_length()
    reads_count = first.kind.writes and second.kind.writes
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
