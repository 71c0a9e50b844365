"""Value numbering from the code alone (Alpern, Wegman and Zadeck, 1988), with a number for each thread.

Threads with equal strict numbers hold equal values in the same pass through the code, in every CTA. It
follows nothing through memory, so it is quick and proves most of a compiler's replicated stores equal.
Unequal numbers prove nothing.
"""

import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from unrace.checker.judging.dataflow.across_lanes import Lanewise
from unrace.checker.judging.dataflow.dependences import BY_CTA, Dependences
from unrace.checker.judging.dataflow.domain import Array, Bytes, as_bytes
from unrace.checker.judging.dataflow.numbers import Numbers
from unrace.checker.judging.dataflow.operands import destinations_of, operands_of
from unrace.checker.kernel import Kernel
from unrace.checker.special_registers import is_special, special_register
from unrace.checker.values import MASK64, Unknown, Value, Varying
from unrace.ir import ops
from unrace.ir.operands import Operand, Scalar
from unrace.ir.ops import Op, StateSpace
from unrace.model.threads import WARP, WARPGROUP, members

_MAX_PASSES = 12


class Numbered(NamedTuple):
    """An operation's operands and guard. `control` is its guard and the branches that lead to it."""

    inputs: list[Array]
    guard: Array
    control: Array


class Numbering:
    """`groups` gives, for a read, the sets of threads that have run it together. Others may read at other
    times."""

    def __init__(
        self, kernel: Kernel, dependences: Dependences, numbers: Numbers, groups: Mapping[Op, set[int]]
    ) -> None:
        self.kernel, self.dependences, self.numbers, self.groups = kernel, dependences, numbers, groups
        self.lanes = Lanewise(numbers, -(-kernel.threads // ops.WAVE) * ops.WAVE)
        self.nothing = np.zeros_like(self.lanes.thread)
        self.registers: dict[str, Array] = {}

    def of(self, targets: list[Op]) -> dict[Op, Numbered]:
        """Empty if the loops that feed them do not settle."""
        flow, position_of = self.kernel.flow, self.kernel.program.position_of
        cone, choosers = self._cone(targets)
        steps: dict[int, list[Op]] = defaultdict(list)
        for op in sorted({*cone, *targets}, key=position_of.__getitem__):
            steps[flow.block_of[position_of[op]]].append(op)
        self.registers, found, wanted, distinct = {}, {}, set(targets), -1
        leaving: dict[int, dict[str, Array]] = {}
        for _ in range(_MAX_PASSES):
            for block in range(flow.exit):
                earlier = [leaving[other] for other in flow.predecessors[block] if other in leaving]
                for register, names in choosers.items():
                    self._merge(register, [each[register] for each in earlier if register in each], names)
                for op in steps.get(block, ()):
                    inputs = [self.read(name) for name in operands_of(op)]
                    if op in wanted:
                        guard = self.read("!" * op.negated + op.guard if op.guard else 1)
                        branches = map(self.read, self.dependences.conditions(block))
                        found[op] = Numbered(inputs, guard, self.numbers.combine(guard, *branches))
                    if op in cone:
                        self._execute(op, inputs)
                leaving[block] = {name: self.registers[name] for name in choosers if name in self.registers}
            # Each pass can only tell more values apart, so they are settled once a pass tells none.
            arrays = {id(array): array[0] for each in leaving.values() for array in each.values()}
            before, distinct = distinct, len(np.unique(np.hstack(list(arrays.values())))) if arrays else 0
            if distinct in (before, 0):
                return found
        return {}

    def data_of(self, op: Op, numbered: Numbered) -> Bytes | None:
        """What a store writes at each thread's address."""
        values = [self.lanes.full(each) for each in numbered.inputs[1:]]
        match op:
            case ops.Store():
                return as_bytes(values, op.element_bytes)
            case ops.RemoteStore(reduction=None):
                return as_bytes(values, op.size_bytes // len(values))
            case ops.MatrixTransfer(writes=True):
                return self.lanes.stored_matrices(op, values)
            case ops.AsyncCopy() if not self.kernel.may_be_written(op.source):
                source = self.numbers.combine(values[0] + (op.source.offset & MASK64), values[1])
                data = as_bytes(
                    [self.numbers.combine(source, salt=at) for at in range(op.size_bytes // 4)], 4
                )
                is_empty = (values[1] == self.dependences.is_predicate(op.limit)).all(axis=0)
                return data * ~is_empty[:, None]
            case ops.TensorTransfer(writes=True) | ops.FragmentTransfer(writes=True):
                return as_bytes([self.lanes.over(WARP, self.numbers.combine(*values))], 8)
        return None

    def read(self, name: Scalar) -> Array:
        if isinstance(name, int):
            return self.nothing + (name & MASK64)
        if name[0] == "!":
            return self.read(name[1:]) ^ 1
        if name not in self.registers:
            if not is_special(name):
                return self.nothing + self.kernel.arguments.offsets.get(name, 0)
            value = None if name.startswith(BY_CTA) else special_register(self.kernel, name, 0, 0)
            self.registers[name] = self._of_value(value, name)
        return self.registers[name]

    def _of_value(self, value: Value | None, name: str) -> Array:
        if value is None or isinstance(value, Unknown):
            apart = self.lanes.thread * (name[0] == "%" and isinstance(value, Unknown) and not value.sameness)
            return self.numbers.input(apart + (zlib.crc32(name.encode()) << 32))
        return value.at(self.lanes.thread[0]) if isinstance(value, Varying) else self.nothing + value

    def _cone(self, targets: list[Op]) -> tuple[set[Op], dict[str, set[str]]]:
        """What feeds them; and for each register that several blocks write, the predicates that choose."""
        program, block_of = self.kernel.program, self.kernel.flow.block_of
        cone: set[Op] = set()
        choosers: dict[str, set[str]] = {}
        names, seen = [name for op in targets for name in (*op.sources, op.guard or "")], set()
        homes = {block_of[program.position_of[op]] for op in targets}
        names += [name for block in homes for name in self.dependences.conditions(block)]
        while names:
            if (name := names.pop()) in seen:
                continue
            seen.add(name)
            for op in set(program.written_by(name)) - cone:
                cone.add(op)
                names += [*op.sources, op.guard or ""]
            if len(blocks := {block_of[at] for at in program.writers.get(name, ())}) > 1:
                choosers[name] = {each for block in blocks for each in self.dependences.conditions(block)}
                names += choosers[name]
        return cone, choosers

    def _merge(self, register: str, arriving: list[Array], choosers: set[str]) -> None:
        """Where paths meet, threads agree if they agree on every path and on which they took."""
        if not arriving:
            self.registers.pop(register, None)
        elif all(number is arriving[0] for number in arriving):
            self.registers[register] = arriving[0]
        else:
            self.registers[register] = self.numbers.combine(*arriving, *map(self.read, sorted(choosers)))

    def _execute(self, op: Op, inputs: list[Array]) -> None:
        known = [each if len(each) == 1 else None for each in inputs]
        results = self.lanes.results(op, inputs, known) or self._read_from_memory(op, inputs)
        for name, result in zip(destinations_of(op), results, strict=False):
            if isinstance(name, str) and op.guard and name in self.registers:
                result = self.numbers.choose(
                    self.read("!" * op.negated + op.guard), result, self.registers[name]
                )
            if isinstance(name, str):
                self.registers[name] = result

    def _read_from_memory(self, op: Op, inputs: list[Array]) -> list[Array]:
        numbers, thread, count = self.numbers, self.lanes.thread, len(destinations_of(op))
        match op:
            case ops.Load(space=StateSpace.PARAM) if op.address.base in self.kernel.arguments.offsets:
                arguments, size = self.kernel.arguments, op.element_bytes
                starts = (
                    arguments.offsets[str(op.address.base)] + op.address.offset + at * size
                    for at in range(count)
                )
                words = [self._of_value(arguments.params.read(start, size), str(start)) for start in starts]
                return self.lanes.words(op, as_bytes(words, size))
            case ops.Load(order=ops.Order.WEAK) if not self.dependences.is_local(op.space, op.address):
                when = self.nothing if self.dependences.is_input(op) else self._when(op)
                starts = (op.address.offset + at * op.element_bytes & MASK64 for at in range(count))
                words = [numbers.combine(inputs[0] + start, when, salt=op.element_bytes) for start in starts]
                return self.lanes.words(op, as_bytes(words, op.element_bytes))
            case ops.MatrixTransfer(shape="m8n8"):
                start, when = inputs[0] + (op.address.offset & MASK64), self._when(op)
                rows = as_bytes([numbers.combine(start, when, salt=half) for half in range(2)], 8)
                return self.lanes.loaded_matrices(op, rows)
            case ops.WarpgroupMma() | ops.TensorTransfer() | ops.FragmentTransfer():
                width = WARP if isinstance(op, ops.FragmentTransfer) else WARPGROUP
                whole = numbers.combine(
                    self.lanes.over(WARP, numbers.combine(*inputs)), self._when(op), thread % width
                )
            case _:
                whole = numbers.combine(thread * (not isinstance(op, ops.NamedBarrier)), self._when(op))
        return [numbers.combine(whole, salt=index) for index in range(count)]

    def _when(self, op: Op) -> Array:
        """Memory that changes is the same only for threads that read it at one instruction, together."""
        when = self.nothing + self.kernel.program.position_of[op] + 1
        for mask in self.groups.get(op, ()):
            when[0, members(mask)] += hash(mask) * 0x9E3779B97F4A7C15 & MASK64
        return when


def operand_numbers(kernel: Kernel, op: Op, operand: Operand) -> Array:
    """Threads that run the operation together, and have equal numbers, have the same in this operand."""
    numbering = Numbering(kernel, Dependences(kernel), Numbers(strict_only=True), {})
    found = numbering.of([op])
    return (found[op].inputs[operands_of(op).index(str(operand))] if found else numbering.lanes.thread)[0]


def guard_numbers(kernel: Kernel, position: int) -> Array:
    """Lanes of a warp with equal numbers go the same way at this guard in one pass, in every CTA."""
    numbering, op = (
        Numbering(kernel, Dependences(kernel), Numbers(strict_only=True), {}),
        kernel.program.body[position],
    )
    found = numbering.of([op])
    return (found[op].guard if found else numbering.lanes.thread)[0, : kernel.threads]
