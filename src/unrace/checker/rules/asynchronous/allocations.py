"""Allocating and freeing tensor memory, and placing accesses in it."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from unrace.checker.outcomes import Misuse
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Cta, Machine
from unrace.checker.simt.scheduler import Obstacle, Scheduler
from unrace.checker.simt.segments import Group, Segment
from unrace.checker.slicing.lowering import Lowering
from unrace.checker.values import Memo, Value
from unrace.footprints.patterns import Pattern
from unrace.hardware.tensor_memory import (
    COLUMNS,
    PIECE_LANES,
    Allocator,
    Block,
    is_allocation_size,
    whole_columns,
)
from unrace.ir.ops import Op
from unrace.ir.pointers import address_of
from unrace.model.threads import WARP
from unrace.ordering.events import Access, Kind, Role, Space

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
        self.calls: dict[tuple[int, str], int] = defaultdict(int)
        self.announced: dict[Group, int] = {}
        self.waiting: list[Group] = []

    def access(
        self,
        instruction: Op,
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
                self.machine.misuse(MISUSE, problem, instruction, lanes)
                return []
        moved = tuple((thread, block._replace(column=block.column - origin)) for thread, block in blocks)
        pattern, base = self._placed[moved,]
        return [
            self.machine.event(
                Access, instruction, lanes, kind, owner, pattern, base + origin * 128, lanes.maybe
            )
        ]

    def allocate(self, instruction: Op, warp: Lanes, address: int, columns: int) -> bool:
        machine, allocator = self.machine, self.allocators[warp.cta]
        if allocator.relinquished:
            machine.fail(
                MISUSE, "tensor memory is allocated after the permit was relinquished", instruction, warp
            )
        first = allocator.allocate(columns, machine.party(instruction, warp))
        if first is None:
            return False
        place = address + address_of(instruction).offset
        for store in self.shared.pieces(
            instruction, warp, self.shared.stretch(warp, 4), place, _ADDRESS, align=4
        ):
            self.shared.cells[store.owner].write(store.base, 4, first)
            machine.emit([store])
        return True

    def free(self, instruction: Op, warp: Lanes, address: int, columns: int) -> bool:
        block = whole_columns(address, columns)
        self.machine.emit(self.access(instruction, warp, [(warp.first, block)], _FREE, warp.cta))
        self.allocators[warp.cta].free(min(block.column, COLUMNS), columns)
        self.scheduler.wake(self.waiting)
        return True

    def peer_has_come(self, instruction: Op, group: Group) -> bool:
        """The manual lets a paired call block until the peer makes it. If nothing hangs so, nothing can."""
        cta, name = group.cta, instruction.parts[1]
        if len(cta.peers) % 2:
            self.machine.fail(
                MISUSE, "cta_group::2 needs a cluster of an even number of CTAs", instruction, group.lanes
            )
        if group not in self.announced:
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
        return self.machine.kernel.patterns.place(threads, np.concatenate(cells), PIECE_LANES)


def lower_allocation(lowering: Lowering, instruction: Op) -> None:
    """tcgen05.alloc and tcgen05.dealloc."""
    machine, scheduler, memory = lowering.machine, lowering.scheduler, lowering.machine.unit(TensorMemory)
    act = memory.allocate if instruction.parts[1] == "alloc" else memory.free

    def plan(lanes: Lanes, *values: Value) -> list[tuple[Lanes, int, int]]:
        found = []
        for warp in lanes.units(WARP):
            address, columns = machine.spread(warp, instruction, "a tensor-memory allocation", *values)[0][1]
            if not is_allocation_size(columns & 0xFFFFFFFF):
                problem = f"tensor memory comes in powers of two from 32 to 512 columns, not {columns}"
                machine.fail(MISUSE, problem, instruction, warp)
            found.append((warp, address, columns & 0xFFFFFFFF))
        return found

    plans, key, reads = lowering.plan(plan, *map(lowering.read, instruction.operands[:2]))

    def finish(group: Group, segment: Segment) -> Segment | None:
        planned = plans[key(group.registers)]
        if not planned:
            return segment.next
        warp, address, columns = planned[0]
        if rest := group.lanes.mask ^ warp.mask:
            return scheduler.diverge(group, [(warp.mask, segment.again), (rest, segment.again)], segment.next)
        if "cta_group::2" in instruction.parts and not memory.peer_has_come(instruction, group):
            peer = group.cta.peers[group.cta.rank ^ 1]
            obstacle = Obstacle(
                "the other CTA of its pair", "it never makes the same call", ((peer.index, peer.live),), 1
            )
        elif act(instruction, warp, address, columns):
            memory.announced.pop(group, None)
            return segment.next
        else:
            obstacle = Obstacle("tensor memory", f"{columns} columns never become free", rank=1)
        scheduler.block(group, segment.again, instruction, lambda: obstacle)
        memory.waiting.append(group)
        return None

    lowering.stop(finish, reads, collective=WARP)
