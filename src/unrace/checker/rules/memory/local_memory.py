"""Local memory: each thread's own stack.

Rule: it is private to its thread (PTX ISA 5.1.5), so nothing races here. An access lies within its function's
frame, at a multiple of its size (6.4.1), and reads only what the thread has written. It can miss an access
that strays from one array of a frame into the next.
"""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np

from unrace.checker.bounds.guards import Guards, read_address
from unrace.checker.cells import Cells
from unrace.checker.rules.memory.addressing import by_space, may_use
from unrace.checker.rules.memory.arrays import Array, Arrays, first_stray
from unrace.checker.rules.memory.scattering import reach_of, stays_within
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.simt.scheduler import Scheduler
from unrace.checker.slicing.lowering import Lowering
from unrace.checker.values import UNDEFINED, Sameness, Source, Unknown, Value
from unrace.ir import ops
from unrace.ir.integers import mask_of, to_signed
from unrace.ir.ops import Op

_OFFSET_BITS = 0xFFFFFFFF


class Touch(NamedTuple):
    """Threads that use the same bytes. Unless it is `exact`, each uses only some of them."""

    lanes: Lanes
    start: int
    size: int
    exact: bool


def lower_local_access(lowering: Lowering, op: ops.MemoryOp) -> None:
    machine = lowering.machine
    if not may_use(lowering, op, "local"):
        return
    if machine.unit(Guards).is_behind_float_test(lowering.position):
        # sinf and cosf index a local array by their argument's exponent, once they have found it large.
        machine.assume(
            "local arrays are indexed within their bounds where a float comparison guards the access"
        )
        return
    check = partial(machine.unit(LocalMemory).check, op)
    lowering.emit(check, read_address(lowering, op.address), stateful=True)


class LocalMemory:
    """A cell holds the value of every thread of a CTA."""

    def __init__(self, machine: Machine) -> None:
        self.machine, kernel = machine, machine.kernel
        self.scheduler = machine.unit(Scheduler)
        frames = (each for each in kernel.program.variables.values() if each.space == "local")
        end = max((kernel.arguments.offsets[each.name] + each.size_bytes for each in frames), default=0)
        self.arrays = Arrays(kernel, "local", Array("the stack frame", 0, end))
        self.touches = machine.memo(self._touches)

    def reset(self) -> None:
        self.cells: dict[int, Cells] = defaultdict(lambda: Cells(self.machine.pool))
        # For each CTA and byte, the threads that may have written it.
        self._written: dict[int, list[int]] = defaultdict(lambda: [0] * self.arrays.whole.end)

    def check(self, op: ops.MemoryOp, lanes: Lanes, address: Value) -> tuple[()]:
        written = self._written[lanes.cta]
        for some, start, size, exact in self.touches[op, lanes, address]:
            bytes_ = written[start : start + size]
            if not isinstance(op, ops.Load):
                written[start : start + size] = [threads | some.mask for threads in bytes_]
            elif exact and not some.maybe and any(some.mask & ~threads for threads in bytes_):
                self.machine.run.unwritten_locals[op] = None
        return ()

    def load(self, op: Op, lanes: Lanes, address: Value, offset: int, size: int) -> Value:
        if isinstance(address, Unknown):
            return Unknown(address.sources, Sameness.NONE)
        value: Value = UNDEFINED
        for some, (place,) in self.machine.spread(lanes, op, "", address):
            stored = self.cells[lanes.cta].read(place + offset & _OFFSET_BITS, size)
            if stored is None:
                stored = Source("local memory that nothing has written", op).unknown(Sameness.NONE)
            value = self.machine.pool.choose(some.predicate, stored, value)
        return value

    def store(self, op: Op, lanes: Lanes, address: Value, offset: int, size: int, value: Value) -> None:
        cells, pool = self.cells[lanes.cta], self.machine.pool
        self.scheduler.changes += 1
        if isinstance(address, Unknown):
            for place, (length, _) in list(cells.stored.items()):
                cells.write(place, length, Unknown(address.sources, Sameness.NONE))
            return
        if not isinstance(value, Unknown):
            value = pool.apply(lambda bits: bits & mask_of(8 * size), value)
        for some, (place,) in self.machine.spread(lanes, op, "", address):
            place = place + offset & _OFFSET_BITS
            old = None if some.is_everyone and not some.maybe else cells.read(place, size)
            new = value
            if some.maybe:
                doubt = Source("a store under unknown data", op).unknown(Sameness.NONE)
                new = doubt if old is None else pool.choose(doubt, value, old)
            cells.write(place, size, new if old is None else pool.choose(some.predicate, new, old))

    def _touches(self, op: ops.MemoryOp, lanes: Lanes, address: Value) -> list[Touch]:
        machine, size, arrays = self.machine, op.size_bytes, self.arrays.meant_by(op.address)
        touches = []
        for some in (some for space, some in by_space(machine, op, lanes, address) if space == "local"):
            if isinstance(op, ops.Atomic) and not isinstance(address, Unknown):
                machine.misuse("out-of-bounds", "an atomic cannot reach a thread's own stack", op, some)
            if isinstance(address, Unknown):
                span = reach_of(machine, op, some, address, op.address.offset)
                if stays_within(machine, op, address, span, size, arrays, "a local address"):
                    touches.append(Touch(some, span.low, span.high + size - span.low, False))
                continue
            for same, (place,) in machine.spread(some, op, "", address):
                start = to_signed(place + op.address.offset, 32)
                if stray := first_stray(arrays, np.array([start]), size):
                    where = stray[0].stray(start, size, op.element_bytes)
                    machine.misuse("out-of-bounds", f"this touches {where}", op, same)
                elif start % size:
                    message = f"this needs a local address that is a multiple of {size}"
                    machine.misuse("misaligned-access", message, op, same)
                else:
                    touches.append(Touch(same, start, size, True))
        return touches
