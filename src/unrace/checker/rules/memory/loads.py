"""ld: the access itself, and the value where the run depends on it."""

from collections.abc import Iterator

from unrace.checker.rules.memory.addressing import (
    by_space,
    is_polled,
    may_use,
    reaches_peers,
    shape_of,
    strength_of,
)
from unrace.checker.rules.memory.flags import Flags, lower_flag_read
from unrace.checker.rules.memory.global_memory import GlobalMemory, lower_grid_wait_check
from unrace.checker.rules.memory.local_memory import LocalMemory
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.simt.segments import LANES
from unrace.checker.slicing.lowering import Lowering
from unrace.checker.values import MASK64, UNDEFINED, Action, Sameness, Source, Unknown, Value, sameness_of
from unrace.ir.integers import extend
from unrace.ir.operands import items_of
from unrace.ir.ops import Op
from unrace.ir.pointers import address_of, space_of
from unrace.ordering.events import Access, Kind, Space, Strength


def lower_load(lowering: Lowering, instruction: Op) -> None:
    machine, space = lowering.machine, space_of(instruction)
    if space in ("param", "local", "const", "shared" if machine.sees_global else "global"):
        return
    address, position = address_of(instruction), lowering.position
    follows_global = machine.sees_global and space != "shared" and lowering.kernel.may_be_written(address)
    if not may_use(lowering, instruction, "shared"):
        lower_grid_wait_check(lowering)
        if not follows_global:
            return
    shared, globals_, flags = machine.unit(SharedMemory), machine.unit(GlobalMemory), machine.unit(Flags)
    size, stated, peers = (
        shape_of(instruction.parts).size,
        strength_of(instruction.parts),
        reaches_peers(instruction),
    )

    def build(lanes: Lanes, value: Value) -> Iterator[Access]:
        is_flag = (
            stated == Strength.VOLATILE and instruction in flags.valued and is_polled(lowering, position)
        )
        strength = Strength.STRONG if is_flag else stated
        for space, some in by_space(machine, instruction, lanes, value):
            if space == "shared":
                kind = Kind(Space.SHARED, False, strength=strength)
                yield from shared.accesses(instruction, some, value, address.offset, size, kind, peers=peers)
            elif space == "global" and follows_global:
                kind = Kind(Space.GLOBAL, False, strength=strength)
                yield from globals_.accesses(instruction, some, value, address.offset, size, kind)

    lowering.emit(build, lowering.read(address))


def lower_loaded_value(lowering: Lowering, instruction: Op) -> None:
    machine, kernel = lowering.machine, lowering.kernel
    address, shape, targets = (
        address_of(instruction),
        shape_of(instruction.parts),
        items_of(instruction.operands[0]),
    )
    loader = _Loader(machine, instruction)
    if space_of(instruction) == "param" and address.base in kernel.arguments.offsets:
        values = loader.load(machine.lanes.get(0, 1), kernel.arguments.offsets[str(address.base)])
        for target, value in zip(targets, values, strict=True):
            lowering.define(
                target, lowering.pool.memo("mov", lambda: lambda same: same), lowering.temporary(value)
            )
        return
    spaces = {space for space in ("shared", "local") if may_use(lowering, instruction, space)}
    is_flag = strength_of(instruction.parts) != Strength.WEAK
    if may_use(lowering, instruction, "global") and (is_flag or kernel.may_be_written(address)):
        spaces |= {"global"} if machine.sees_global else set()
        loader.sees_writes = True
    lowering.wants_values_of(*spaces)
    if is_flag and spaces - {"local"} and shape.elements == 1:
        lower_flag_read(lowering, instruction, spaces - {"local"})
        return
    negated = instruction.negated

    def load(lanes: Lanes, guard: Value, place: Value) -> tuple[Value, ...]:
        if not isinstance(guard, int | Unknown) and guard.by_cluster and space_of(instruction) == "global":
            return loader.load_where(lanes, lowering.negate(guard) if negated else guard, place)
        mask = (
            lanes.mask if isinstance(guard, Unknown) else machine.true_in[guard, lanes] ^ lanes.mask * negated
        )
        return loader.load(lanes.only(mask), place) if mask else (UNDEFINED,) * shape.elements

    changes = spaces or loader.sees_writes
    table = Action(load) if changes else machine.memo(load)
    lowering.define_each(targets, table, LANES, lowering.guard(), lowering.read(address))


class _Loader:
    def __init__(self, machine: Machine, instruction: Op) -> None:
        self.machine, self.instruction = machine, instruction
        self.shape, self.offset = shape_of(instruction.parts), address_of(instruction).offset
        self.sees_writes = False

    def load(self, lanes: Lanes, address: Value) -> tuple[Value, ...]:
        pool, size = self.machine.pool, self.shape.element_bytes
        values: list[Value] = [UNDEFINED] * self.shape.elements
        for space, some in by_space(self.machine, self.instruction, lanes, address):
            for index in range(self.shape.elements):
                value = self._element(space, some, address, self.offset + index * size, size)
                if self.instruction.parts[-1][0] == "s" and not isinstance(value, Unknown):
                    value = pool.apply(lambda bits: extend(bits, 8 * size, True), value)
                values[index] = value if some is lanes else pool.choose(some.predicate, value, values[index])
        return tuple(values)

    def load_where(self, lanes: Lanes, guard: Value, address: Value) -> tuple[Value, ...]:
        """A guard that differs between clusters need not sort them: where it is off, they load any byte."""
        machine = self.machine
        if isinstance(address, Unknown) or not any(
            a.data for a in machine.kernel.arguments.allocations.values()
        ):
            return self.load(lanes, address)
        allocation = machine.kernel.arguments.targets.get(
            min(machine.kernel.pointers.roots(address_of(self.instruction).base), default=("", 0))
        )
        if allocation is None or allocation.data is None:
            return self.load(lanes, address)
        return self.load(
            lanes, machine.pool.choose(guard, address, allocation.address - self.offset & MASK64)
        )

    def _element(self, space: str, lanes: Lanes, address: Value, offset: int, size: int) -> Value:
        machine, instruction = self.machine, self.instruction
        if space == "shared":
            peers = reaches_peers(instruction)
            return machine.unit(SharedMemory).load(instruction, lanes, address, offset, size, peers=peers)
        if space == "local":
            return machine.unit(LocalMemory).load(instruction, lanes, address, offset, size)
        if space == "param":
            return self._parameter(lanes, address, offset, size)
        memory = machine.unit(GlobalMemory)
        if not self.sees_writes or isinstance(address, Unknown):
            return memory.contents(instruction, lanes, address, offset, size)
        roots = machine.kernel.pointers.roots(address_of(instruction).base)
        only_flags = not any(
            machine.kernel.arguments.targets.get(root) in memory.weakly_written for root in roots
        )
        if machine.sees_global and only_flags and self.shape.elements == 1:
            return machine.unit(Flags).update(instruction, "global", lanes, address)
        uniform = Sameness.CTA if lanes.count == 1 else sameness_of(address)
        return Source("global memory that the kernel also writes", instruction).unknown(uniform)

    def _parameter(self, lanes: Lanes, address: Value, offset: int, size: int) -> Value:
        machine, arguments = self.machine, self.machine.kernel.arguments
        if isinstance(address, Unknown):
            return Unknown(address.sources, address.sameness)
        result: Value = UNDEFINED
        for some, (place,) in machine.spread(lanes, self.instruction, "", address):
            place = place + offset & 0xFFFFFFFF
            value, param = arguments.params.read(place, size), arguments.param_at(place)
            if value is None:
                missing = arguments.missing(param, "with more of its bytes") if param else ""
                value = Source("a parameter", self.instruction, missing=missing).unknown(Sameness.CTA)
            result = value if some is lanes else machine.pool.choose(some.predicate, value, result)
        return result
