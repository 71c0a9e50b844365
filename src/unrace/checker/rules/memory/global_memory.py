"""The contents of global memory: small buffers as the launch gives them, flags, and tensor maps.

A load gets what the launch gives until its own class writes that buffer. Another cluster's write could come
first only by a race, which is reported, or through a flag; and where flags are read, no such load is trusted.
"""

import numpy as np

from unrace.checker.arguments import Allocation
from unrace.checker.cells import Cells
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine, in_threads
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.values import MASK64, Known, Sameness, Source, Unknown, Value, sameness_of
from unrace.ir import ops
from unrace.ir.ops import Op
from unrace.ordering.events import Access, Kind, NeedsGridWait, Strength

NOBODY = -1  # the owner of global memory


class GlobalMemory:
    """`cells` holds what the kernel has written to flags, counters and tensor maps."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.kernel = machine, machine.kernel
        self._first_values: dict[tuple[int, int], Value] = {}

    def reset(self) -> None:
        self.cells = Cells(self.machine.pool)
        self.cells.stored = dict(self.kernel.arguments.global_cells.stored)
        self._written: set[object] = set()
        self._plain_writes: list[tuple[int, int]] = []

    def note(self, op: Op, kind: Kind, access: Access | None = None) -> None:
        """The access is made. A flag that it may have overwritten is unknown, unless it is stored again."""
        kinds = self.machine.run.global_kinds
        if op not in kinds:
            kinds[op] = kind
            self._written |= self.kernel.buffers(self.kernel.global_addresses[op]) if kind.writes else set()
        if access and kind.writes and kind.strength == Strength.WEAK and self.machine.focus.runs_flags:
            self._plain_writes.append((access.base, access.base + access.pattern.span))
            self.cells.erase(access.base, access.pattern.span)

    def loaded(self, op: ops.Load, lanes: Lanes, address: Value, offset: int, *, has_flags: bool) -> Value:
        """What a plain load gets. `has_flags` says that the slice reads some global flag."""
        kernel, focus, size = self.kernel, self.machine.focus, op.element_bytes
        if isinstance(address, Unknown) or not kernel.may_be_written(op.address):
            return self.contents(op, lanes, address, offset, size)
        place = self.machine.group.shifted(address, lanes) if focus.runs_flags else None
        place = None if place is None else self.machine.known(place, lanes, op, "")
        if isinstance(place, int) and (stored := self.cells.read(place + offset & MASK64, size)) is not None:
            return stored
        if not self._written.isdisjoint(kernel.buffers(op.address)) and not focus.as_events:
            kernel.rewritten.add(op)
        is_trusted = op in focus.followed or focus.as_events
        if is_trusted and not (
            has_flags or op in kernel.rewritten or self._written & kernel.buffers(op.address)
        ):
            return self.contents(op, lanes, address, offset, size)
        uniform = Sameness.CTA if lanes.count == 1 else sameness_of(address)
        return Source("global memory that the kernel also writes", op).unknown(uniform)

    def flag(self, op: ops.MemoryOp, lanes: Lanes, address: int, size: int, *, assumes: bool = True) -> Value:
        if (stored := self.cells.read(address, size)) is not None:
            return stored
        if any(start < address + size and address < end for start, end in self._plain_writes):
            return Source("a flag that a plain store may have changed", op).unknown(Sameness.CTA)
        if (address, size) not in self._first_values:
            self._first_values[address, size] = self.contents(op, lanes, address, 0, size)
        if not isinstance(value := self._first_values[address, size], Unknown):
            return value
        if assumes:
            self.machine.assume("a flag in global memory starts at zero unless its contents are given")
        return 0

    def contents(self, op: Op, lanes: Lanes, address: Value, offset: int, size: int) -> Value:
        """What the buffer held at launch."""
        if isinstance(address, Unknown):
            if all(source.needs for source in address.sources) and self._is_table(op):
                return Unknown(address.sources, address.sameness)  # A wider slice may know it.
            return Unknown(address.sources | {Source("data in global memory", op)}, address.sameness)
        machine = self.machine
        example = int(in_threads(machine.group.example(address), lanes)[0]) + offset & MASK64
        if isinstance(address, int) and (stored := self.cells.read(example, size)) is not None:
            return stored
        allocation = self.kernel.arguments.allocation_at(example)
        if allocation and allocation.data is not None and size <= len(allocation.data):
            value = self._gather(allocation, lanes, address, offset, size)
            if value is not None:
                machine.assume("small buffers hold the contents that the launch gives them")
                return value
        name = f"the contents of {allocation.name}" if allocation else "data in global memory"
        uniform = isinstance(address, int) or not address.by_thread or lanes.count == 1
        return Source(name, op).unknown(Sameness.CTA if uniform else sameness_of(address))

    def _is_table(self, load: Op) -> bool:
        roots = self.kernel.pointers.roots(load.address.base) if isinstance(load, ops.MemoryOp) else ()
        targets = map(self.kernel.arguments.targets.get, roots)
        return any(target and target.data for target in targets)

    def _gather(
        self, allocation: Allocation, lanes: Lanes, address: Known, offset: int, size: int
    ) -> Known | None:
        assert allocation.data is not None
        if isinstance(address, int):
            start = (address + offset & MASK64) - allocation.address
            inside = 0 <= start <= len(allocation.data) - size
            return int.from_bytes(allocation.data[start : start + size], "little") if inside else None
        starts = address.array.view(np.int64) + (offset - allocation.address)
        outside = (starts < 0) | (starts > len(allocation.data) - size)
        running = outside[:, lanes.threads % outside.shape[1]]
        group = self.machine.group
        if running[group.row if address.by_cluster else 0].any():
            return None
        if address.by_cluster:
            group.alive &= ~running.any(axis=1)
        data, starts = np.frombuffer(allocation.data, np.uint8), np.where(outside, 0, starts)
        pieces = [data[starts + byte].astype(np.uint64) << 8 * byte for byte in range(size)]
        return self.machine.pool.of(np.bitwise_or.reduce(pieces))


def lower_grid_wait_check(lowering: Lowering) -> None:
    """In a dependent launch, a global access should follow griddepcontrol.wait."""
    machine, op, kernel = lowering.machine, lowering.instruction, lowering.kernel
    if machine.focus.needs_grid_wait and op in kernel.may_precede_grid_wait:
        lowering.emit(lambda lanes: [machine.event(NeedsGridWait, op, lanes)], effect=Effect.GLOBAL)
