"""Generic pointers to shared or local memory that a kernel keeps in global memory.

Rule: a generic address means the same wherever it has been stored (PTX ISA 6.4.1.1). The check does not keep
the contents of global memory, so the buffers that can get such a pointer are followed here. A pointer that
cannot be read back stays unknown, and an access through it is a gap.
"""

from functools import cached_property

from unrace.checker.rules.memory.addressing import by_space
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.slicing.lowering import Lowering
from unrace.checker.values import MASK64, UNDEFINED, Known, Unknown, Value
from unrace.ir import ops

_POINTER_BYTES = 8


def lower_pointer_store(lowering: Lowering, op: ops.Store | ops.Atomic) -> None:
    pointers = lowering.machine.unit(StoredPointers)
    if op in pointers.writers:
        values = op.values if isinstance(op, ops.Store) and op.element_bytes == _POINTER_BYTES else ()
        slots = map(lowering.read, (op.address, *values))
        lowering.emit(lambda *operands: pointers.store(op, *operands), *slots, stateful=True)


class StoredPointers:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.kernel = machine, machine.kernel

    def reset(self) -> None:
        # By its address in the class's first cluster: its address in every cluster, and the pointer.
        self._cells: dict[int, tuple[Value, Value]] = {}

    @cached_property
    def writers(self) -> set[ops.Op]:
        """Every write to a buffer that can get such a pointer; none, if a copy could change one unseen."""
        kernel = self.kernel
        writes = {
            op: at for op, at in kernel.global_addresses.items() if isinstance(op, ops.Store | ops.Atomic)
        }
        homes = {
            buffer
            for op, at in writes.items()
            if op in kernel.pointers.escapes
            for buffer in kernel.buffers(at)
        }
        found = {
            kernel.program.body[position]
            for position, address, is_write in (kernel.pointers.global_accesses if homes else ())
            if is_write and homes & kernel.buffers(address)
        }
        return found if found <= writes.keys() else set()

    def store(self, op: ops.Store | ops.Atomic, lanes: Lanes, address: Value, *values: Value) -> tuple[()]:
        of_thread = self.machine.unit(SharedMemory).of_thread
        for some in (some for space, some in by_space(self.machine, op, lanes, address) if space == "global"):
            if isinstance(address, Unknown):
                self._cells.clear()
                continue
            for thread in some.threads.tolist():
                start, _ = self._place(address, thread, op.address.offset)
                for stale in range(start - _POINTER_BYTES + 1, start + op.size_bytes):
                    self._cells.pop(stale, None)
                for index, value in enumerate(() if lanes.maybe else values):
                    at, everywhere = self._place(address, thread, op.address.offset + index * _POINTER_BYTES)
                    self._cells[at] = everywhere, of_thread(value, thread)
        return ()

    def load(self, lanes: Lanes, address: Value, offset: int, size: int) -> Value | None:
        """None unless every thread reads one that this cluster has stored."""
        if not self._cells or size != _POINTER_BYTES or isinstance(address, Unknown):
            return None
        result: Value = UNDEFINED
        for thread in lanes.units(1):
            at, everywhere = self._place(address, thread.first, offset)
            home, pointer = self._cells.get(at, (None, UNDEFINED))
            if home != everywhere or isinstance(pointer, Unknown):
                return None
            result = (
                pointer if result == pointer else self.machine.pool.choose(thread.predicate, pointer, result)
            )
        return result

    def _place(self, address: Known, thread: int, offset: int) -> tuple[int, Value]:
        own = self.machine.unit(SharedMemory).of_thread(address, thread)
        everywhere = self.machine.pool.apply(lambda base: base + (offset & MASK64) & MASK64, own)
        assert not isinstance(everywhere, Unknown)
        first = self.machine.group.example(everywhere)
        assert isinstance(first, int)
        return first, everywhere
