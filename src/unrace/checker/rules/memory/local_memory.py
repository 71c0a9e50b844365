"""Local memory: each thread's own stack.

Rule: it is private to its thread (PTX ISA 5.1.5), so nothing races here and it only carries values. It can
miss an access outside the stack.
"""

from collections import defaultdict

from unrace.checker.cells import Cells
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.simt.scheduler import Scheduler
from unrace.checker.values import UNDEFINED, Sameness, Unknown, Value
from unrace.ir.integers import mask_of
from unrace.ir.ops import Op

_OFFSET_BITS = 0xFFFFFFFF


class LocalMemory:
    """A cell holds the value of every thread of a CTA."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.scheduler = machine.unit(Scheduler)

    def reset(self) -> None:
        self.cells: dict[int, Cells] = defaultdict(lambda: Cells(self.machine.pool))

    def load(self, op: Op, lanes: Lanes, address: Value, offset: int, size: int) -> Value:
        if isinstance(address, Unknown):
            return Unknown(address.sources, Sameness.NONE)
        value: Value = UNDEFINED
        for some, (place,) in self.machine.spread(lanes, op, "", address):
            stored = self.cells[lanes.cta].read(place + offset & _OFFSET_BITS, size)
            value = self.machine.pool.choose(some.predicate, UNDEFINED if stored is None else stored, value)
        return value

    def store(self, op: Op, lanes: Lanes, address: Value, offset: int, size: int, value: Value) -> None:
        cells, pool = self.cells[lanes.cta], self.machine.pool
        self.scheduler.changes += 1
        if isinstance(address, Unknown):
            for place, (length, _) in list(cells.stored.items()):
                cells.write(place, length, Unknown(address.sources, Sameness.NONE))
            return
        if lanes.maybe:
            value = Unknown(UNDEFINED.sources, Sameness.NONE)
        elif not isinstance(value, Unknown):
            value = pool.apply(lambda bits: bits & mask_of(8 * size), value)
        for some, (place,) in self.machine.spread(lanes, op, "", address):
            place = place + offset & _OFFSET_BITS
            others = None if some.is_everyone else cells.read(place, size)
            cells.write(place, size, value if others is None else pool.choose(some.predicate, value, others))
