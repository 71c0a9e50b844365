"""ld: the access itself, and the value where the run depends on it."""

from collections.abc import Iterator
from dataclasses import replace

from unrace.checker.bounds.formulas import loaded
from unrace.checker.bounds.guards import read_address
from unrace.checker.rules.flags.operations import Flags, is_flag_read, lower_flag_read
from unrace.checker.rules.memory.addressing import (
    by_space,
    is_polled,
    kind_of,
    may_use,
    strength,
)
from unrace.checker.rules.memory.global_accesses import lower_global_access
from unrace.checker.rules.memory.global_memory import GlobalMemory
from unrace.checker.rules.memory.local_memory import LocalMemory, lower_local_access
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.rules.memory.stored_pointers import StoredPointers
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.simt.segments import LANES
from unrace.checker.slicing.lowering import Lowering
from unrace.checker.values import MASK64, UNDEFINED, Action, Sameness, Source, Unknown, Value
from unrace.ir import ops
from unrace.ir.integers import extend, mask_of
from unrace.ir.operands import Address
from unrace.ir.program import Program
from unrace.ordering.events import Access, Space, Strength


def lower_load(lowering: Lowering, op: ops.Load) -> None:
    machine, position = lowering.machine, lowering.position
    lower_local_access(lowering, op)
    if op.space == "const":
        lower_global_access(lowering, op, op.address, op.size_bytes, kind_of(op, Space.GLOBAL, Strength.WEAK))
    if op.space in ("param", "local", "const"):
        return
    stated, flags = strength(op), machine.unit(Flags)
    if may_use(lowering, op, "global"):
        # A volatile load is data, unless something depends on what it reads.
        is_flag = stated == Strength.VOLATILE and steers(lowering.program, op)
        kind = kind_of(op, Space.GLOBAL, Strength.STRONG if is_flag else stated)
        lower_global_access(lowering, op, op.address, op.size_bytes, kind)
    if not may_use(lowering, op, "shared") or (machine.focus.skips_shared and stated == Strength.WEAK):
        return
    shared, offset = machine.unit(SharedMemory), op.address.offset

    def build(lanes: Lanes, value: Value) -> Iterator[Access]:
        is_flag = stated == Strength.VOLATILE and op in flags.valued and is_polled(lowering, position)
        kind = kind_of(op, Space.SHARED, Strength.STRONG if is_flag else stated)
        for space, some in by_space(machine, op, lanes, value):
            if space == "shared":
                yield from shared.accesses(
                    op, some, value, offset, op.size_bytes, kind, peers=op.reaches_peers
                )

    lowering.event_slots[op].append(lowering.emit(build, read_address(lowering, op.address)))


def steers(program: Program, load: ops.MemoryOp) -> bool:
    """Whether its value can reach a guard or a compare-and-swap, at most through one named word of memory."""
    tainted: set[object] = set(load.results)
    count = 0
    while count < len(tainted):
        count = len(tainted)
        for op in program.body:
            if op.guard in tainted:
                return True
            if isinstance(op, ops.Store) and not tainted.isdisjoint(op.values):
                tainted |= {_fixed_word(program, op)} - {None}
            elif isinstance(op, ops.Load) and (word := _fixed_word(program, op)) and word in tainted:
                tainted.update(op.results)
            elif not tainted.isdisjoint(op.sources):
                if isinstance(op, ops.Atomic) and op.update == "cas":
                    return True
                tainted.update(op.results)
    return False


def _fixed_word(program: Program, op: ops.MemoryOp) -> Address | None:
    """Its address, if that is a constant one in a variable, as when one thread polls for its CTA."""
    match program.written_by(op.address.base or ""):
        case [ops.Move(values=(str(name),))]:
            return Address(name, op.address.offset) if name in program.variables else None
    return op.address if op.address.base in program.variables else None


def lower_loaded_value(lowering: Lowering, op: ops.Load) -> None:
    machine, kernel = lowering.machine, lowering.kernel
    address, targets = op.address, op.destinations
    loader = _Loader(machine, op)
    if op.space == "param" and address.base in kernel.arguments.offsets:
        values = loader.load(machine.lanes.get(0, 1), kernel.arguments.offsets[str(address.base)])
        for target, value in zip(targets, values, strict=True):
            lowering.define(
                target, lowering.pool.memo("mov", lambda: lambda same: same), lowering.temporary(value)
            )
        return
    spaces = {space for space in ("shared", "local") if may_use(lowering, op, space)}
    if is_flag_read(lowering, op):
        lower_flag_read(lowering, op)
        return
    lowering.wants_values_of(*spaces)
    may_change = may_use(lowering, op, "global") and kernel.may_be_written(address)
    negated = op.negated

    def load(lanes: Lanes, guard: Value, place: Value) -> tuple[Value, ...]:
        if not isinstance(guard, int | Unknown) and guard.by_cluster and op.space == "global":
            return loader.load_where(lanes, lowering.negate(guard) if negated else guard, place)
        mask = (
            lanes.mask if isinstance(guard, Unknown) else machine.true_in[guard, lanes] ^ lanes.mask * negated
        )
        return loader.load(lanes.only(mask), place) if mask else (UNDEFINED,) * op.elements

    changes = spaces or may_change
    table = Action(load) if changes else machine.memo(load)
    lowering.define_each(targets, table, LANES, lowering.guard(), read_address(lowering, address))


class _Loader:
    def __init__(self, machine: Machine, op: ops.Load) -> None:
        self.machine, self.op = machine, op
        self.offset = op.address.offset

    def load(self, lanes: Lanes, address: Value) -> tuple[Value, ...]:
        pool, size = self.machine.pool, self.op.element_bytes
        values: list[Value] = [UNDEFINED] * self.op.elements
        for space, some in by_space(self.machine, self.op, lanes, address):
            for index in range(self.op.elements):
                value = loaded(self.op, self._element(space, some, address, self.offset + index * size, size))
                if self.op.type[0] == "s" and not isinstance(value, Unknown):
                    value = pool.apply(lambda bits: extend(bits, 8 * size, True), value)
                elif isinstance(value, Unknown) and self._has_known_top(value):
                    value = replace(value, bits=(0, mask_of(8 * size)))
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
            min(machine.kernel.pointers.roots(self.op.address.base), default=("", 0))
        )
        if allocation is None or allocation.data is None:
            return self.load(lanes, address)
        return self.load(
            lanes, machine.pool.choose(guard, address, allocation.address - self.offset & MASK64)
        )

    def _element(self, space: str, lanes: Lanes, address: Value, offset: int, size: int) -> Value:
        machine, op = self.machine, self.op
        if space == "shared":
            peers = op.reaches_peers
            return machine.unit(SharedMemory).load(op, lanes, address, offset, size, peers=peers)
        if space == "local":
            return machine.unit(LocalMemory).load(op, lanes, address, offset, size)
        if space == "param":
            return self._parameter(lanes, address, offset, size)
        has_flags = not machine.unit(Flags).valued.isdisjoint(machine.kernel.global_addresses)
        pointer = None if has_flags else machine.unit(StoredPointers).load(lanes, address, offset, size)
        if pointer is not None:
            return pointer
        return machine.unit(GlobalMemory).loaded(op, lanes, address, offset, has_flags=has_flags)

    def _has_known_top(self, data: Unknown) -> bool:
        """Data that is loaded into a wider register leaves room for a status beside it."""
        op = self.op
        is_extended = op.type[0] in "ub" and op.element_bytes < 8 and op.order is ops.Order.WEAK
        return is_extended and self.machine.pool.follows_bits and not data.bits

    def _parameter(self, lanes: Lanes, address: Value, offset: int, size: int) -> Value:
        machine, arguments = self.machine, self.machine.kernel.arguments
        if isinstance(address, Unknown):
            return Unknown(address.sources, address.sameness)
        result: Value = UNDEFINED
        for some, (place,) in machine.spread(lanes, self.op, "", address):
            place = place + offset & 0xFFFFFFFF
            value, param = arguments.params.read(place, size), arguments.param_at(place)
            if value is None:
                missing = arguments.missing(param, "with more of its bytes") if param else ""
                value = Source("a parameter", self.op, missing=missing).unknown(Sameness.CTA)
            result = value if some is lanes else machine.pool.choose(some.predicate, value, result)
        return result
