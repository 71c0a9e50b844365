"""Global flags as one class of clusters sees them, with the other clusters absent.

A counter that single threads step deals its numbers to the clusters in turn. What any other flag holds is
unknown here; if it matters, the clusters are run side by side.
"""

from typing import Any

import numpy as np

from unrace.checker.bounds.formulas import stated
from unrace.checker.bounds.spans import between
from unrace.checker.rules.flags.words import atomic_update
from unrace.checker.rules.memory.global_memory import GlobalMemory
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.values import Known, Sameness, Source, Unknown, Value, Varying
from unrace.ir import ops
from unrace.ir.integers import mask_of

_MOST_TICKETS = (1 << 31) - 1
_CTAS_TRIED_IN_ANY_ORDER = 8


class Counters:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.globals = machine, machine.unit(GlobalMemory)
        self.of_thread = machine.unit(SharedMemory).of_thread

    def reset(self) -> None:
        self._next: dict[int, Value] = {}
        self._takers: dict[int, Lanes] = {}

    def read(
        self, op: ops.MemoryOp, lanes: Lanes, address: Value, operands: list[Value], polls: bool
    ) -> Value:
        step = None if polls else self._step(op, lanes, operands)
        if step and lanes.count == 1 and not lanes.maybe:
            place = self.of_thread(address, lanes.first)
            if not isinstance(place, Unknown):
                return self._deal(op, lanes, place, step)
        result = Source("a flag in global memory", op).unknown(
            Sameness.CTA if lanes.count == 1 else Sameness.NONE
        )
        if step and isinstance(address, int) and self.machine.kernel.writers_of(op.address) == [op]:
            highest = self._highest(op, lanes, address, step) // step * step
            return stated(result, between(0, highest, step)._replace(counter=op))
        return result

    def _highest(self, op: ops.MemoryOp, lanes: Lanes, address: int, step: int) -> int:
        """Outside a loop, each thread of the grid draws at most one number."""
        kernel = self.machine.kernel
        start = self.globals.flag(op, lanes, address + op.address.offset, op.element_bytes)
        if start != 0 or kernel.flow.on_cycle(kernel.flow.block_of[kernel.program.position_of[op]]):
            return _MOST_TICKETS
        return min((kernel.clusters * kernel.cluster_size * kernel.threads - 1) * step, _MOST_TICKETS)

    def _step(self, op: ops.MemoryOp, lanes: Lanes, operands: list[Value]) -> int | None:
        if not isinstance(op, ops.Atomic) or op.update not in ("add", "inc") or not atomic_update(op):
            return None
        step = (
            1
            if op.update == "inc"
            else operands[0]
            if lanes.count > 1
            else self.of_thread(operands[0], lanes.first)
        )
        return step if isinstance(step, int) and 0 < step <= _MOST_TICKETS else None

    def _deal(self, op: ops.MemoryOp, lanes: Lanes, place: Known, step: int) -> Value:
        machine, pool, size = self.machine, self.machine.pool, op.element_bytes
        turns = machine.group.clusters
        sharers = np.full(len(turns), machine.resident_clusters or machine.kernel.clusters)
        if isinstance(place, Varying):
            _, which, counted = np.unique(place.array[:, 0], return_inverse=True, return_counts=True)
            order = np.argsort(which, kind="stable")
            turns, sharers = np.empty_like(order), counted[which]
            turns[order] = np.arange(len(order)) - (np.cumsum(counted) - counted)[which[order]]
        example = machine.group.example(place)
        assert isinstance(example, int)
        is_shared = self._takers.setdefault(example + op.address.offset, lanes) is not lanes
        is_small = machine.kernel.clusters * machine.kernel.cluster_size <= _CTAS_TRIED_IN_ANY_ORDER
        machine.run.needs_real_counters |= is_shared or is_small
        start = self._next.get(example + op.address.offset)
        if start is None:
            start = self.globals.contents(op, lanes, place, op.address.offset, size)
            start = 0 if isinstance(start, Unknown) else start
        machine.assume(
            "a global counter starts at zero unless its contents are given, and serves the CTAs in turn"
        )

        def advanced(value: Any, times: Any) -> Any:
            return value + times * step & mask_of(8 * size)

        self._next[example + op.address.offset] = pool.apply(advanced, start, pool.of(sharers[:, None]))
        return pool.apply(advanced, start, pool.of(turns[:, None]))
