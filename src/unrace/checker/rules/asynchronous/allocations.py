"""Allocating and freeing tensor memory, and placing accesses in it (PTX ISA 9.7.16.1, 9.7.16.5, 9.7.16.7).

An access stays inside one allocation, and all are freed before exit. Freeing counts as a write, so every
access must be ordered before it. An allocation blocks until its columns are free, and is no larger than
any before it.

A paired call may or may not wait for the peer's. So it is taken to wait when hangs are looked for, and to
order nothing otherwise. The pair's allocations talk through each other's shared memory. With no cluster
barrier before the allocation or the free, one CTA can free and exit first, and the launch fails (CUTLASS
issue 3435). The manual wants that barrier before the allocation.

It can miss: a peer that is delayed between that barrier and its allocation; a kernel that relies on getting
column 0; and a wait for columns that another CTA holds.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from unrace.checker.outcomes import Misuse
from unrace.checker.rules.convergence.aligned import require_same_operands
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Cta, Machine
from unrace.checker.simt.scheduler import Obstacle, Scheduler
from unrace.checker.simt.segments import Group, Segment
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.values import Memo, Value
from unrace.footprints.patterns import Pattern
from unrace.hardware.tensor_memory import (
    COLUMNS,
    Allocator,
    Block,
    is_allocation_size,
    whole_columns,
)
from unrace.ir import ops
from unrace.ir.ops import Op
from unrace.model.threads import WARP
from unrace.ordering.events import Access, Kind, NeedsPeer, Role, Space

MISUSE = "tensor-memory-misuse"
_FREE = Kind(Space.TENSOR, True, role=Role.ALLOCATION, collective=True)
_ADDRESS = Kind(Space.SHARED, True, role=Role.ALLOCATION, collective=True)


class TensorMemory:
    """`calls` counts each CTA's paired allocations and frees, which may wait for the peer's."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.scheduler, self.shared = (
            machine,
            machine.unit(Scheduler),
            machine.unit(SharedMemory),
        )
        self.scheduler.exit_hooks.append(self._check_freed)
        self._placed = Memo(self._place)

    def reset(self) -> None:
        self.allocators: dict[int, Allocator] = defaultdict(Allocator)
        self.calls: dict[tuple[int, type], int] = defaultdict(int)
        self.announced: dict[Group, int] = {}
        self.waiting: list[Group] = []
        self.smallest: dict[int, int] = {}  # by CTA: the fewest columns that it has allocated at once

    def access(
        self,
        op: Op,
        lanes: Lanes,
        blocks: Sequence[tuple[int, Block]],
        kind: Kind,
        owner: int,
    ) -> list[Access]:
        """`blocks` pairs a thread with the cells that it touches."""
        origin = min(block.column for _, block in blocks)
        for _, block in blocks:
            last = block.column + block.columns - 1
            # A peer's allocation may lag behind in this schedule; then the ordering pass reports it.
            if last >= COLUMNS or not self.allocators[lanes.cta].holds(block.column, block.columns):
                problem = f"columns {block.column} to {last} of tensor memory are not allocated"
                self.machine.misuse(MISUSE, problem, op, lanes)
                return []
            if self.allocators[lanes.cta].crosses_an_end(block.column, block.columns):
                problem = (
                    f"columns {block.column} to {last} of tensor memory run past the end of their allocation"
                )
                self.machine.misuse(MISUSE, problem, op, lanes)
        moved = tuple((thread, block._replace(column=block.column - origin)) for thread, block in blocks)
        pattern, base = self._placed[moved,]
        return [self.machine.event(Access, op, lanes, kind, owner, pattern, base + origin * 128, lanes.maybe)]

    def allocate(self, op: ops.TensorAllocate, warp: Lanes, address: int, columns: int) -> bool:
        machine, allocator = self.machine, self.allocators[warp.cta]
        if allocator.relinquished:
            machine.fail(MISUSE, "tensor memory is allocated after the permit was relinquished", op, warp)
        first = allocator.allocate(columns, machine.party(op, warp))
        if first is None:
            return False
        if columns > self.smallest.get(warp.cta, columns):
            problem = (
                f"a CTA's allocations must not grow, as from {self.smallest[warp.cta]} columns to {columns}"
            )
            machine.misuse(MISUSE, problem, op, warp)
        self.smallest[warp.cta] = min(columns, self.smallest.get(warp.cta, columns))
        place = address + op.address.offset
        for store in self.shared.pieces(op, warp, self.shared.stretch(warp, 4), place, _ADDRESS, align=4):
            self.shared.cells[store.owner].write(store.base, 4, first)
            machine.emit([store])
        return True

    def free(self, op: Op, warp: Lanes, address: int, columns: int) -> bool:
        block = whole_columns(address, columns)
        if (
            self.allocators[warp.cta].holds(block.column, 1)
            and block.column not in self.allocators[warp.cta].owners
        ):
            self.machine.misuse(MISUSE, f"no allocation starts at column {block.column}", op, warp)
        self.machine.emit(self.access(op, warp, [(warp.first, block)], _FREE, warp.cta))
        self.allocators[warp.cta].free(min(block.column, COLUMNS), columns)
        self.scheduler.wake(self.waiting)
        return True

    def peer_has_come(self, op: Op, group: Group) -> bool:
        """The manual lets a paired call block until the peer makes it. If nothing hangs so, nothing can."""
        cta, name = group.cta, type(op)
        if len(cta.peers) % 2:
            self.machine.fail(
                MISUSE, "cta_group::2 needs a cluster of an even number of CTAs", op, group.lanes
            )
        if group not in self.announced:
            peer = cta.peers[cta.rank ^ 1].index
            self.machine.emit([self.machine.event(NeedsPeer, op, group.lanes, peer)])
            self.calls[cta.index, name] += 1
            self.announced[group] = self.calls[cta.index, name]
            self.scheduler.wake(self.waiting)
        return self.calls[cta.peers[cta.rank ^ 1].index, name] >= self.announced[group]

    def _check_freed(self, cta: Cta) -> None:
        for party in () if cta.live else self.allocators[cta.index].leaked():
            self.machine.run.misuses.append(
                Misuse(MISUSE, "the CTA exits without freeing this tensor memory", (party,))
            )

    def _place(self, blocks: Sequence[tuple[int, Block]]) -> tuple[Pattern, int]:
        cells = [block.cells() for _, block in blocks]
        threads = np.repeat([thread for thread, _ in blocks], [len(each) for each in cells])
        return self.machine.kernel.patterns.place(threads, np.concatenate(cells), blocks[0][1].height)


def lower_relinquish(lowering: Lowering, _: ops.TensorRelinquish) -> None:
    memory = lowering.machine.unit(TensorMemory)

    def relinquish(lanes: Lanes) -> tuple[()]:
        memory.allocators[lanes.cta].relinquished = True
        return ()

    if not lowering.machine.focus.skips_shared:
        lowering.emit(relinquish, effect=Effect.SYNC, stateful=True)


def lower_allocation(lowering: Lowering, op: ops.TensorAllocate | ops.TensorFree) -> None:
    if lowering.machine.focus.skips_shared:
        return
    machine, scheduler, memory = lowering.machine, lowering.scheduler, lowering.machine.unit(TensorMemory)
    act = partial(memory.allocate, op) if isinstance(op, ops.TensorAllocate) else partial(memory.free, op)

    def plan(lanes: Lanes, *values: Value) -> list[tuple[Lanes, int, int]]:
        found = []
        for warp in lanes.units(WARP):
            groups = machine.spread(warp, op, "a tensor-memory allocation", *values)
            require_same_operands(lowering, op, [some for some, _ in groups], "operands")
            address, columns = groups[0][1]
            if not is_allocation_size(columns & 0xFFFFFFFF):
                problem = f"tensor memory comes in powers of two from 32 to 512 columns, not {columns}"
                machine.fail(MISUSE, problem, op, warp)
            found.append((warp, address, columns & 0xFFFFFFFF))
        return found

    plans, key, reads = lowering.plan(plan, lowering.read(op.address), lowering.read(op.columns))

    def finish(group: Group, segment: Segment) -> Segment | None:
        planned = plans[key(group.registers)]
        if not planned:
            return segment.next
        warp, address, columns = planned[0]
        if rest := group.lanes.mask ^ warp.mask:
            return scheduler.diverge(group, [(warp.mask, segment.again), (rest, segment.again)], segment.next)
        if op.paired and not memory.peer_has_come(op, group):
            peer = group.cta.peers[group.cta.rank ^ 1]
            obstacle = Obstacle(
                "the other CTA of its pair", "it never makes the same call", ((peer.index, peer.live),), 1
            )
        elif act(warp, address, columns):
            memory.announced.pop(group, None)
            return segment.next
        else:
            obstacle = Obstacle("tensor memory", f"{columns} columns never become free", rank=1)
        scheduler.block(group, segment.again, op, lambda: obstacle)
        memory.waiting.append(group)
        return None

    lowering.stop(finish, reads, collective=WARP)
