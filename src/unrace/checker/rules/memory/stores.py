"""st, atom and red (PTX ISA 9.7.9.11, 9.7.13.5, 9.7.13.6): the access, and its value where it is needed."""

from collections.abc import Iterator

from unrace.checker.bounds.guards import read_address
from unrace.checker.rules.asynchronous.copies import follow_table_copies
from unrace.checker.rules.asynchronous.tensor_maps import lower_map_store, stores_to_map
from unrace.checker.rules.flags.operations import Flags, lower_flag_read, lower_flag_update
from unrace.checker.rules.flags.turns import Turns
from unrace.checker.rules.flags.words import atomic_update, names_of
from unrace.checker.rules.memory.addressing import by_space, kind_of, may_use, reach_of, strength
from unrace.checker.rules.memory.global_accesses import lower_global_access
from unrace.checker.rules.memory.global_memory import NOBODY
from unrace.checker.rules.memory.loads import steers
from unrace.checker.rules.memory.local_memory import LocalMemory, lower_local_access
from unrace.checker.rules.memory.matrices import follow_matrix_stores
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.rules.memory.stored_pointers import lower_pointer_store
from unrace.checker.rules.registers import is_cheap, lower_opaque
from unrace.checker.simt.lanes import Lanes
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.values import Action, Value
from unrace.ir import ops
from unrace.ir.ops import Order
from unrace.model.threads import WARP
from unrace.ordering.events import Access, Channel, Event, FlagWrite, Kind, Space, Strength

Write = ops.Store | ops.Atomic


def lower_store(lowering: Lowering, op: Write) -> None:
    lower_local_access(lowering, op)
    if op.space in ("param", "local"):
        return
    if op.space != "shared" and stores_to_map(lowering.kernel, op):
        lower_map_store(lowering, op)
        lowering.wants_values_of("shared")
        return
    if may_use(lowering, op, "global"):
        lower_pointer_store(lowering, op)
        lower_global_access(
            lowering, op, op.address, op.size_bytes, kind_of(op, Space.GLOBAL, _global_strength(lowering, op))
        )
        if lowering.machine.focus.as_events and op in lowering.kernel.signals:
            _announce(lowering, op)
    # Where shared memory is skipped, a plain store is lowered only if the slice turns out to read there.
    if not lowering.machine.focus.skips_shared or op.order is not Order.WEAK:
        _lower_shared_write(lowering, op)


def _global_strength(lowering: Lowering, op: Write) -> Strength:
    """Unless the word is a flag, a volatile store that meets an atomic may or may not undo its update."""
    kernel = lowering.kernel
    if op.order is not Order.VOLATILE or not any(
        isinstance(each, ops.Atomic) for each in kernel.writers_of(op.address)
    ):
        return strength(op)
    strong = (each for _, each in kernel.program.find(ops.MemoryOp) if each.order is not Order.WEAK)
    readers = (each for each in strong if kernel.buffers(each.address) & kernel.buffers(op.address))
    is_flag = any(isinstance(each, ops.Load) or steers(kernel.program, each) for each in readers)
    return Strength.VOLATILE if is_flag else Strength.WEAK


def lower_atomic_value(lowering: Lowering, op: ops.Atomic) -> None:
    if atomic_update(op) is None:
        lower_opaque(lowering, op)
    else:
        lower_flag_read(lowering, op)


def follow_stores(lowering: Lowering, space: str) -> None:
    """Tracks the values that are stored in a state space, where they are needed or cheap."""
    machine, program = lowering.machine, lowering.program
    shared, flags = machine.unit(SharedMemory), machine.unit(Flags)
    if space == "shared":
        shared.is_read = True
        follow_matrix_stores(lowering)
        follow_table_copies(lowering)
    for position, op in program.find(ops.MemoryOp):
        is_reached = lowering.flow.block_of[position] not in lowering.flow.trapping
        if not isinstance(op, Write) or not may_use(lowering, op, space) or not is_reached:
            continue
        lowering.at(position)
        if space == "local":
            _follow_local(lowering, op)
            continue
        _lower_shared_write(lowering, op)
        if op in flags.carried_out:
            continue
        if isinstance(op, ops.Atomic):
            if op in machine.tracked and atomic_update(op):
                lower_flag_update(lowering, op)
        elif op in machine.tracked or all(is_cheap(program, value) for value in op.values):
            shared.followed_stores.add(op)
            _follow_shared(lowering, op)


def _lower_shared_write(lowering: Lowering, op: Write) -> None:
    if not may_use(lowering, op, "shared") or not lowering.first_time(("shared write", op)):
        return
    machine, offset, kind = lowering.machine, op.address.offset, kind_of(op, Space.SHARED, strength(op))
    shared = machine.unit(SharedMemory)

    def build(lanes: Lanes, value: Value) -> Iterator[Event]:
        for space, some in by_space(machine, op, lanes, value):
            if space == "shared":
                yield from shared.accesses(
                    op, some, value, offset, op.size_bytes, kind, peers=op.reaches_peers
                )

    lowering.event_slots[op].append(lowering.emit(build, read_address(lowering, op.address), overwrites=True))


def _announce(lowering: Lowering, op: Write) -> None:
    """A flag that only a later kernel reads is still a promise about this one's stores."""
    machine, flags = lowering.machine, lowering.machine.unit(Flags)
    fields = Channel("flag", NOBODY, 0), reach_of(op.scope), op.order.releases, True

    def build(lanes: Lanes) -> list[Event]:
        is_heard = flags.buffers and op in flags.carried_out
        return [] if is_heard or lanes.maybe else [machine.event(FlagWrite, op, lanes, *fields)]

    lowering.emit(build, effect=Effect.GLOBAL)


def _follow_shared(lowering: Lowering, op: Write) -> None:
    machine, size = lowering.machine, op.element_bytes
    shared, flags, turns = machine.unit(SharedMemory), machine.unit(Flags), machine.unit(Turns)
    values = [lowering.read(item) for item in op.values]

    def store(accesses: tuple[Access, ...], *stored: Value) -> None:
        if not accesses or op in flags.carried_out:
            return
        versions = [shared.cells[access.owner].version for access in accesses]
        shared.store(accesses, stored, size)
        for access, version in zip(accesses, versions, strict=True):
            if shared.cells[access.owner].version != version:
                lowering.scheduler.changes += 1
                starts = access.pattern.starts[:WARP].tolist() if flags.in_shared else []
                for name in (
                    n for at in starts for n in names_of(access.owner, access.base + at, op.size_bytes)
                ):
                    turns.changed(name)

    if slots := lowering.event_slots[op]:
        lowering.compute(Action(store), slots[-1], *values)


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
