"""A kernel as a list of steps, each a function that runs one operation for a whole strand."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from unrace.executor.bundles import bundled
from unrace.executor.layout import block_order, live_after_blocks, reads_of
from unrace.executor.simt.grid import CLOCKS, UNMODELLED_REGISTERS
from unrace.executor.simt.operands import Operands, Reader
from unrace.executor.simt.strand import Registers, Step
from unrace.executor.simt.wave import Wave
from unrace.executor.steering import Schedule, Steering
from unrace.executor.steps import control
from unrace.executor.steps.table import CAN_BLOCK, steps_for
from unrace.executor.stops import MISFITS, Undefined, misfit
from unrace.ir import ops
from unrace.ir.flow import Flow
from unrace.ir.program import Program
from unrace.model.targets import RANK_SHIFT

_ONLY_COMPUTE = (ops.Compute, ops.Move)


class Code:
    """`ops` gives the operation behind each step. It serves every launch of its kernel."""

    def __init__(self, program: Program, schedule: Schedule | None = None) -> None:
        self.program, self.is_steered = program, schedule is not None
        self.steps: list[Step] = []
        self.ops: list[ops.Op] = []
        self.operands = Operands()
        self._live: list[int] = []
        self._live_slots: dict[int, list[int]] = {}
        self._steering = schedule and Steering(schedule, program, self.operands)
        self._flow = Flow(program)
        self._starts: dict[int, int] = {}
        self._lay_out()

    def live_at(self, pc: int) -> list[int]:
        """The slots that hold a value which is still needed."""
        if pc not in self._live_slots:
            bits = bin(self._live[pc])[:1:-1]
            self._live_slots[pc] = [slot for slot, bit in enumerate(bits) if bit == "1"]
        return self._live_slots[pc]

    def registers_for(self, wave: Wave) -> Registers:
        registers, grid = self.operands.initial.copy(), wave.grid
        cluster, rank = wave.cluster[:, None], wave.rank[:, None]
        for name in self._given:
            slot, address = self.operands.lasting[name], grid.arguments.addresses.get(name)
            if address is None:
                value = grid.special_register(name, cluster, rank)
                registers[slot] = registers[slot] if value is None else value
            elif self.program.variables[name].space != "shared":
                registers[slot] = np.uint64(address)
            elif grid.cluster_size > 1:
                registers[slot] = (rank << RANK_SHIFT | address).astype(np.uint32)
            else:
                registers[slot] = np.uint32(address)
        return registers

    def _lay_out(self) -> None:
        flow, program = self._flow, self.program
        order = block_order(flow)
        live_out = live_after_blocks(flow, order)
        reads = Counter(name for op in program.body for name in reads_of(op))
        self._given = sorted(reads.keys() - program.writers.keys())
        self._odd = {
            name for name in self._given if CLOCKS.fullmatch(name) or UNMODELLED_REGISTERS.fullmatch(name)
        }
        self._odd -= program.variables.keys()
        for name in sorted(
            set(self._given).union(*live_out.values(), program.writers if self.is_steered else ())
        ):
            self.operands.make_lasting(name)
        for block, following in zip(order, [*order[1:], flow.exit], strict=False):
            self._starts[block] = len(self.steps)
            body = program.body[flow.starts[block] : flow.starts[block + 1]]
            self._add_block(body if self.is_steered else bundled(body, reads), live_out[block])
            if (
                block + 1 in flow.targets[block]
                and following != block + 1
                and control.falls_through(body[-1])
            ):
                self._add(body[-1], self._jump_to(block + 1))
        self._starts[flow.exit] = len(self.steps)
        self.operands.live = 0
        self._add(program.body[-1] if program.body else ops.Exit(False), control.leave)

    def _add_block(self, body: list[ops.Op], live_out: set[str]) -> None:
        live, kept = set(live_out), []
        for op in reversed(body):
            wanted = live.intersection(op.results)
            if wanted or not isinstance(op, _ONLY_COMPUTE):
                reads = reads_of(op)
                kept.append((op, wanted, {*reads, *op.results} - live))
                live.difference_update(op.results)
                live.update(reads)
        operands = self.operands
        operands.live = _bits(operands.make_lasting(name) for name in live)
        for op, operands.wanted, ending in reversed(kept):
            for step in self._steps_for(op):
                self._add(op, step)
            operands.live |= _bits(map(operands.target, op.results))
            for name in ending:
                operands.forget(name)

    def _steps_for(self, op: ops.Op) -> list[Step]:
        operands = self.operands
        try:
            if isinstance(op, ops.Branch):
                return [self._branch(op)]
            steps = steps_for(op, operands)
            for name in self._odd.intersection(op.sources) if self._odd else ():
                steps.insert(0, control.read_clock(name, operands.target(name)))
        except Undefined as undefined:
            steps = [control.stop(undefined.reason)]
        except MISFITS as error:
            steps = [control.stop(misfit(error).reason)]
        if self._steering:
            steps = self._steering.steered(op, steps)
        if not op.guard or not steps:
            return steps
        if (
            len(steps) == 1
            and not isinstance(op, CAN_BLOCK)
            and not (self._steering and self._steering.delays(op))
        ):
            return [control.guarded(op, operands, steps[0])]
        after = len(self.steps) + len(steps) + 1
        return [
            control.jump(control.guard_of(op, operands, opposite=True), lambda: after, len(self.steps) + 1),
            *steps,
        ]

    def _branch(self, op: ops.Branch) -> Step:
        flow = self._flow
        targets = [flow.block_of[self.program.labels[label]] for label in op.targets]
        if op.index is None:
            return self._jump_to(targets[0], control.guard_of(op, self.operands) if op.guard else None)
        return control.jump_by_index(
            op, self.operands, lambda at: self._starts[targets[at]], len(self.steps) + 1
        )

    def _jump_to(self, block: int, guard: Reader | None = None) -> Step:
        polls = block in self._starts and any(map(control.polls, self.ops[self._starts[block] :]))
        return control.jump(guard, lambda: self._starts[block], len(self.steps) + 1, polls=polls)

    def _add(self, op: ops.Op, step: Step) -> None:
        self.steps.append(step)
        self.ops.append(op)
        self._live.append(self.operands.live)


def _bits(slots: Iterable[int]) -> int:
    bits = 0
    for slot in slots:
        bits |= 1 << slot
    return bits
