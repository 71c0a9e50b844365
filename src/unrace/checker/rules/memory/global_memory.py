"""Global memory: the accesses that the global pass follows, and the contents of small buffers."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from unrace.checker.arguments import Allocation
from unrace.checker.cells import Cells
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine, in_threads
from unrace.checker.slicing.lowering import Lowering
from unrace.checker.values import MASK64, Known, Memo, Sameness, Source, Unknown, Value, sameness_of
from unrace.footprints.patterns import Pattern
from unrace.ir import ops
from unrace.ir.ops import Op, Order
from unrace.model.threads import Indices
from unrace.ordering.events import Access, Event, Kind, NeedsGridWait

NOBODY = -1  # the owner of global memory


class GlobalMemory:
    """`cells` holds what the kernel has written to flags, counters and tensor maps."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.kernel = machine, machine.kernel
        self._placed = Memo(self._place)

    def reset(self) -> None:
        self.cells = Cells(self.machine.pool)
        self.cells.stored = dict(self.kernel.arguments.global_cells.stored)

    def accesses(
        self, op: Op, lanes: Lanes, address: Value, offset: int, size: int, kind: Kind
    ) -> list[Access]:
        machine = self.machine
        if isinstance(address, Unknown):
            machine.ask_for(address)
            machine.gap(op, machine.explain(address, "a global address"))
            return []
        pattern, base = self._placed[machine.group.example(address), lanes, size]
        return self._access(op, lanes, pattern, base + offset, kind)

    def pieces(self, op: Op, lanes: Lanes, starts: Indices, size: int, kind: Kind) -> list[Access]:
        """Bytes that one thread moves."""
        if not len(starts):
            return []
        self.machine.pool.elements += len(starts)
        pattern, base = self.kernel.patterns.place(np.full(len(starts), lanes.first), starts, size)
        return self._access(op, lanes, pattern, base, kind)

    def contents(self, op: ops.MemoryOp, lanes: Lanes, address: Value, offset: int, size: int) -> Value:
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

    @cached_property
    def weakly_written(self) -> set[object]:
        """The buffers with a writer that is not an atomic or a flag store."""
        body, targets = self.kernel.program.body, self.kernel.arguments.targets
        return {
            targets.get(root)
            for position, address, writes in self.kernel.pointers.global_accesses
            if writes and not (isinstance(op := body[position], ops.MemoryOp) and op.order is not Order.WEAK)
            for root in self.kernel.pointers.roots(address.base)
        }

    def _is_table(self, load: ops.MemoryOp) -> bool:
        targets = map(self.kernel.arguments.targets.get, self.kernel.pointers.roots(load.address.base))
        return any(target and target.data for target in targets)

    def _access(self, op: Op, lanes: Lanes, pattern: Pattern, base: int, kind: Kind) -> list[Access]:
        if lanes.maybe:
            self.machine.gap(op, "unknown data, or a parameter that was not given, decides a global access")
            return []
        self.machine.pool.elements += len(pattern.starts) // 2 + 32
        return [Access(op, lanes.cta, lanes.mask, kind, NOBODY, pattern, base)]

    def _place(self, address: Known, lanes: Lanes, size: int) -> tuple[Pattern, int]:
        return self.kernel.patterns.place(lanes.threads, in_threads(address, lanes).view(np.int64), size)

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
    machine, op = lowering.machine, lowering.instruction
    if machine.sees_global and machine.kernel.is_dependent:

        def build(lanes: Lanes) -> Iterable[Event]:
            return [machine.event(NeedsGridWait, op, lanes)]

        lowering.emit(build)
