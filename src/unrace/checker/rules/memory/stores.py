"""st, atom and red, and the matrix loads and stores of a whole warp."""

from collections.abc import Iterator

from unrace.checker.bounds.guards import read_address
from unrace.checker.rules.asynchronous.tensor_maps import lower_map_store, stores_to_map
from unrace.checker.rules.memory.addressing import by_space, kind_of, may_use, strength
from unrace.checker.rules.memory.flags import Flags, atomic_update, lower_flag_read, operands_of_update
from unrace.checker.rules.memory.global_memory import GlobalMemory, lower_grid_wait_check
from unrace.checker.rules.memory.local_memory import LocalMemory, lower_local_access
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.rules.registers import is_cheap, lower_opaque
from unrace.checker.simt.lanes import Lanes
from unrace.checker.slicing.lowering import Lowering
from unrace.checker.values import Action, Value
from unrace.ir import ops
from unrace.ordering.events import Access, Event, Kind, Space, Strength

Write = ops.Store | ops.Atomic


def lower_store(lowering: Lowering, op: Write) -> None:
    machine, space = lowering.machine, op.space
    lower_local_access(lowering, op)
    if space in ("param", "local"):
        return
    elif space != "shared" and stores_to_map(lowering.kernel, op):
        lower_map_store(lowering, op)
        lowering.wants_values_of("shared")
    elif machine.sees_global and space == "shared":
        return  # lowered later, if the slice reads shared memory
    elif may_use(lowering, op, "shared"):
        _lower_write(lowering, op)
    elif machine.sees_global:
        lower_grid_wait_check(lowering)
        _lower_write(lowering, op)


def lower_atomic_value(lowering: Lowering, op: ops.Atomic) -> None:
    if atomic_update(op) is None or op.elements > 1:
        lower_opaque(lowering, op)
        return
    simulated = ("shared", "global") if lowering.machine.sees_global else ("shared",)
    spaces = {space for space in simulated if may_use(lowering, op, space)}
    lowering.wants_values_of(*spaces)
    lower_flag_read(lowering, op, spaces)


def follow_stores(lowering: Lowering, space: str) -> None:
    """Tracks the values that are stored in a state space, where they are needed or cheap."""
    machine, program = lowering.machine, lowering.program
    shared = machine.unit(SharedMemory)
    shared.is_read |= space == "shared"
    for position, op in program.find(ops.MemoryOp):
        if not isinstance(op, Write):
            continue
        lowering.at(position)
        if not may_use(lowering, op, space) or lowering.flow.block_of[position] in lowering.flow.trapping:
            continue
        if machine.sees_global and space == op.space == "shared":
            _lower_write(lowering, op)
        is_plain = isinstance(op, ops.Store)
        is_flag = strength(op) != Strength.WEAK and op.elements == 1
        if space == "local":
            _follow_local(lowering, op)
        elif is_flag and (space == "global" or not is_plain) and atomic_update(op):
            if space == "global" or op in machine.tracked or op in machine.unit(Flags).valued:
                shared.followed_stores.add(op)
                _follow_flag(lowering, op, space)
        elif (
            space == "shared"
            and is_plain
            and (op in machine.tracked or all(is_cheap(program, value) for value in op.values))
        ):
            shared.followed_stores.add(op)
            _follow_shared(lowering, op)


def _lower_write(lowering: Lowering, op: Write) -> None:
    machine, address = lowering.machine, op.address
    shared, globals_, flags = machine.unit(SharedMemory), machine.unit(GlobalMemory), machine.unit(Flags)
    size, stated, peers = (
        op.size_bytes,
        strength(op),
        op.reaches_peers,
    )
    kinds = {space: kind_of(op, space, stated) for space in (Space.SHARED, Space.GLOBAL)}

    def build(lanes: Lanes, value: Value) -> Iterator[Event]:
        for space, some in by_space(machine, op, lanes, value):
            if space == "shared":
                yield from shared.accesses(
                    op, some, value, address.offset, size, kinds[Space.SHARED], peers=peers
                )
            elif space == "global" and machine.sees_global:
                yield from globals_.accesses(op, some, value, address.offset, size, kinds[Space.GLOBAL])
            else:
                continue
            if stated in (Strength.VOLATILE, Strength.STRONG):
                yield from flags.signals(op, space, some, value)

    lowering.event_slots[op] = lowering.emit(build, read_address(lowering, address), overwrites=True)


def _follow_shared(lowering: Lowering, op: Write) -> None:
    machine, size = lowering.machine, op.element_bytes
    shared, flags = machine.unit(SharedMemory), machine.unit(Flags)
    values = [lowering.read(item) for item in op.values]

    def store(accesses: tuple[Access, ...], *stored: Value) -> None:
        if accesses:
            shared.store(accesses, stored, size)
            flags.changed()

    if op in lowering.event_slots:
        lowering.compute(Action(store), lowering.event_slots[op], *values)


def _follow_flag(lowering: Lowering, op: Write, wanted: str) -> None:
    machine = lowering.machine
    flags = machine.unit(Flags)

    def update(lanes: Lanes, address: Value, *operands: Value) -> tuple[()]:
        for space, some in by_space(machine, op, lanes, address):
            if space == wanted and op not in flags.valued:
                flags.update(op, space, some, address, *operands)
        return ()

    slots = map(lowering.read, (op.address, *operands_of_update(op)))
    lowering.emit(update, *slots, stateful=True)


def _follow_local(lowering: Lowering, op: Write) -> None:
    machine, size, offset = (
        lowering.machine,
        op.element_bytes,
        op.address.offset,
    )
    local = machine.unit(LocalMemory)

    def store(lanes: Lanes, address: Value, *values: Value) -> tuple[()]:
        for space, some in by_space(machine, op, lanes, address):
            for index, value in enumerate(values if space == "local" else ()):
                local.store(op, some, address, offset + index * size, size, value)
        return ()

    slots = map(lowering.read, (op.address, *op.values))
    lowering.emit(store, *slots, stateful=True)


def lower_fill(lowering: Lowering, op: ops.Fill) -> None:
    machine, offset = lowering.machine, op.address.offset
    shared = machine.unit(SharedMemory)

    def build(lanes: Lanes, *values: Value) -> Iterator[Access]:
        for some, (address, size) in machine.spread(lanes, op, "a bulk store", *values):
            if size:
                pattern = shared.stretch(some, min(size, 1 << 24))
                yield from shared.pieces(
                    op, some, pattern, address + offset, Kind(Space.SHARED, True), align=8
                )

    lowering.emit(build, *map(lowering.read, (op.address, op.size)), overwrites=True)
