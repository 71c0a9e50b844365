"""Sees a compiled program's own loads and stores in pinned and managed memory that the GPU may be using.

Those pages are protected until the host has waited. A fault is put on the timeline as an access of one byte,
and opens its page. So a race is missed if an access of the same kind to the same page comes first.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from mmap import PAGESIZE, PROT_READ, PROT_WRITE

from unrace.ir.operands import Location
from unrace.streams.timeline import Timeline, Touch
from unrace.streams.uses import Operation, Use, View
from unrace.virtual.cuda.channel import Channel
from unrace.virtual.memory import Allocation

_OPEN, _CLOSED = PROT_READ | PROT_WRITE, 0
_MOST_USES = 64  # With more in flight, the whole allocation is closed.
_FAULTS_PER_DOUBLING = 8  # of what a fault opens, so that a sweep over a large buffer takes few


@dataclass
class _Watched:
    """`uses` are those that its pages are now closed for."""

    start: int
    end: int
    uses: list[Use] = field(default_factory=list)
    faults: int = 0


class HostWatch:
    def __init__(self, program: Channel, timeline: Timeline) -> None:
        self._program, self._timeline = program, timeline
        self._watched: dict[Allocation, _Watched] = {}

    def follow(self, block: Allocation, *, owns_pages: bool) -> None:
        """The GPU uses it. Unless it `owns_pages`, its first and last may hold the program's other data."""
        if not self._program.is_local and block not in self._watched:
            start, end = block.address, block.address + block.size_bytes
            start, end = (start, _up(end)) if owns_pages else (_up(start), _down(end))
            self._watched[block] = _Watched(start, end)

    def renew(self) -> None:
        """As the program goes on after a call."""
        for block, watched in list(self._watched.items()):
            uses = self._timeline.pending(block.history, _MOST_USES)
            if uses != watched.uses:
                self._open(watched)
                watched.uses = uses
                for start, end, protection in _closed_for(block, uses):
                    self._protect(watched, start, end, protection)
            if not uses:
                del self._watched[block]

    def lift(self, address: int = 0, size: int = 1 << 64) -> None:
        """Until the call ends, since the stand-in itself is about to use this memory."""
        for watched in self._watched.values():
            if address < watched.end and watched.start < address + size:
                self._open(watched)

    def forget(self, block: Allocation) -> None:
        if watched := self._watched.pop(block, None):
            self._open(watched)

    def accessed(self, block: Allocation, address: int, size: int, writes: bool, site: Location) -> None:
        view = View(address - block.address, (size,))
        access = Operation("a store" if writes else "a load", site)
        self._timeline.on_host(access, [Touch(block.history, view, writes)])
        if watched := self._watched.get(block):
            reach = max(size, (PAGESIZE << watched.faults // _FAULTS_PER_DOUBLING) - PAGESIZE)
            watched.faults += 1
            self._protect(watched, address, address + reach, _OPEN if writes else PROT_READ)

    def _open(self, watched: _Watched) -> None:
        if watched.uses:
            self._protect(watched, watched.start, watched.end, _OPEN)
            watched.uses, watched.faults = [], 0

    def _protect(self, watched: _Watched, start: int, end: int, protection: int) -> None:
        start, end = max(_down(start), watched.start), min(_up(end), watched.end)
        if start < end:
            self._program.protect(start, end - start, protection)


def _closed_for(block: Allocation, uses: list[Use]) -> Iterator[tuple[int, int, int]]:
    """The stricter come last. Only a launch's check knows which bytes it touches."""
    whole = block.address, block.address + block.size_bytes
    for use in sorted(uses, key=lambda each: each.may_write):
        start, end = whole
        if isinstance(view := use.part, View):
            start += view.offset_bytes
            end = (
                start
                + 1
                + sum((size - 1) * step for size, step in zip(view.shape, view.strides, strict=True))
            )
        yield start, end, _CLOSED if use.may_write else PROT_READ
    if len(uses) == _MOST_USES:
        yield *whole, _CLOSED


def _down(address: int) -> int:
    return address // PAGESIZE * PAGESIZE


def _up(address: int) -> int:
    return _down(address + PAGESIZE - 1)
