"""Copies of a few bytes for each thread: cp.async, st.async and red.async (PTX ISA 9.7.9.25.3, 9.7.9.12).

Each touches its bytes from its issue until a thread sees it finish, through its group or an mbarrier. They
are in the generic proxy. A short source is filled with zeros, so the whole destination is always written.
The source may not be longer than the copy.
"""

from functools import partial
from typing import Any

from unrace.checker.rules.barriers.mbarriers import channels
from unrace.checker.rules.barriers.phases import (
    Contribution,
    Delivery,
    lower_delivery,
    require_barrier_beside,
)
from unrace.checker.rules.memory.global_accesses import lower_global_access
from unrace.checker.rules.memory.global_memory import GlobalMemory
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.values import MASK64, Unknown, Value, where
from unrace.ir import ops
from unrace.ir.operands import Operand
from unrace.ir.program import Program
from unrace.ordering.events import Access, Done, Kind, Publishes, Space, Strength


def lower_copy(lowering: Lowering, op: ops.AsyncCopy) -> None:
    machine, size = lowering.machine, op.size_bytes
    if not machine.focus.skips_shared:
        _lower_write(lowering, op)
        if op.limit is not None and not op.lockstep and not _is_short(lowering.program, op.limit, size):
            lowering.emit(partial(_check_source, machine, op), lowering.read(op.limit), effect=Effect.NONE)
    read = Kind(Space.GLOBAL, False, Done.AT_ONCE if op.lockstep else Done.COPY_GROUP, lockstep=op.lockstep)
    sizes = None if op.limit is None else partial(_source_bytes, lowering, op.limit, size)
    lower_global_access(lowering, op, op.source, size, read, sizes)


def _written(machine: Machine, op: ops.AsyncCopy, lanes: Lanes, address: Value) -> list[Access]:
    kind = Kind(Space.SHARED, True, Done.COPY_GROUP, lockstep=op.lockstep)
    return machine.unit(SharedMemory).accesses(op, lanes, address, op.destination.offset, op.size_bytes, kind)


def _lower_write(lowering: Lowering, op: ops.AsyncCopy) -> None:
    lowering.emit(partial(_written, lowering.machine, op), lowering.read(op.destination), overwrites=True)


def follow_table_copies(lowering: Lowering) -> None:
    """The slice reads shared memory, to which a pipelined loop may have copied its indices."""
    machine, kernel, shared = lowering.machine, lowering.kernel, lowering.machine.unit(SharedMemory)
    for position, op in lowering.program.find(ops.AsyncCopy):
        table, *others = [*map(kernel.arguments.targets.get, kernel.pointers.roots(op.source.base))] or [None]
        is_fixed = table and table.data and not others and not kernel.may_be_written(op.source)
        if (
            not (table and is_fixed)
            or op.lockstep
            or lowering.flow.block_of[position] in lowering.flow.trapping
        ):
            continue
        lowering.at(position)
        shared.table_copies.add(op)
        if machine.focus.skips_shared:
            _lower_write(lowering, op)
        if op in machine.tracked:
            shared.followed_stores.add(op)
            length = _source_bytes(lowering, op.size_bytes if op.limit is None else op.limit, op.size_bytes)
            places = lowering.read(op.destination), lowering.read(op.source)
            lowering.emit(partial(_copy_words, lowering, op, table.address), *places, length, stateful=True)


def _copy_words(
    lowering: Lowering, op: ops.AsyncCopy, table: int, lanes: Lanes, to: Value, source: Value, length: Value
) -> tuple[()]:
    """A thread that reads nothing may have any address, so it is given the table's."""
    machine, pool = lowering.machine, lowering.pool

    def word(at: int) -> Value:
        kept = pool.apply(lambda count: where(count > at + 4, 4, where(count > at, count - at, 0)), length)
        place = pool.apply(
            lambda count, start: where(count > 0, start + (op.source.offset + at & MASK64) & MASK64, table),
            kept,
            source,
        )
        if isinstance(place, Unknown):
            return place
        value = machine.unit(GlobalMemory).contents(op, lanes, place, 0, 4)
        return pool.apply(lambda bits, count: bits & (1 << 8 * count) - 1, value, kept)

    words = [word(at) for at in range(0, op.size_bytes, 4)]
    machine.unit(SharedMemory).store(_written(machine, op, lanes, to), words, 4)
    lowering.scheduler.changes += 1
    return ()


def _is_short(program: Program, limit: Operand, size: int) -> bool:
    """Whether the code alone shows it, as where a mask chooses between all and nothing."""
    if not isinstance(limit, str):
        return isinstance(limit, int) and 0 <= limit <= size
    for op in program.written_by(limit.lstrip("!")):
        is_choice = isinstance(op, ops.Compute) and op.operation.name == "selp"
        sides = op.inputs[:2] if is_choice or isinstance(op, ops.Move) else [None]
        if not _gives_predicate(op) and not all(
            isinstance(each, int) and 0 <= each <= size for each in sides
        ):
            return False
    return True


def _check_source(machine: Machine, op: ops.AsyncCopy, lanes: Lanes, limit: Value) -> tuple[()]:
    is_long = machine.pool.apply(lambda count: where(count & 0xFFFFFFFF > op.size_bytes, 1, 0), limit)
    if not isinstance(is_long, Unknown) and (mask := machine.true_in[is_long, lanes]):
        problem = f"this copy of {op.size_bytes} bytes is told to read more than that"
        machine.misuse("out-of-bounds", problem, op, lanes.only(mask))
    return ()


def _source_bytes(lowering: Lowering, limit: Operand, size: int) -> int:
    """The slot that holds how many bytes each thread reads."""
    says_ignore = any(map(_gives_predicate, lowering.program.written_by(str(limit).lstrip("!"))))

    def taken(number: Any) -> Any:
        length = number & 0xFFFFFFFF
        return where(number & 1, 0, size) if says_ignore else where(length < size, length, size)

    table = lowering.pool.memo(
        ("source bytes", size, says_ignore), lambda: partial(lowering.pool.apply, taken)
    )
    return lowering.compute(table, lowering.read(limit))


def _gives_predicate(op: ops.Op) -> bool:
    if isinstance(op, ops.Compute):
        return op.operation.name == "setp" or op.operation.types[-1:] == ("pred",)
    return isinstance(op, ops.Move) and op.bits == 1


def lower_arrival(lowering: Lowering, op: ops.CopyArrive) -> None:
    """Without .noinc the arrival first raises the pending count, so it only holds the phase open."""
    arrivals = int(op.counts)
    steps = (Publishes.COPIES,) if arrivals else (Publishes.FENCED, Publishes.COPIES)

    def build(lanes: Lanes, address: Value) -> Delivery:
        found = channels(lowering, op, lanes, address)
        return Delivery(
            (), [Contribution(op, some, at, how, arrivals) for some, at, _ in found for how in steps]
        )

    lower_delivery(lowering, build, lowering.read(op.barrier))


def lower_remote_store(lowering: Lowering, op: ops.RemoteStore) -> None:
    """Each thread's bytes count on a barrier in the CTA that they go to."""
    shared, size = lowering.machine.unit(SharedMemory), op.size_bytes
    kind = Kind(Space.SHARED, True, Done.SIGNAL, strength=Strength.STRONG if op.reduction else Strength.WEAK)

    def build(lanes: Lanes, place: Value, barrier: Value) -> Delivery:
        contributions = []
        for some, channel, _ in channels(lowering, op, lanes, barrier):
            stores = tuple(shared.accesses(op, some, place, op.address.offset, size, kind, peers=True))
            for store in stores:
                require_barrier_beside(lowering.machine, op, some, store.owner, channel.owner)
            contributions.append(
                Contribution(op, some, channel, Publishes.CARRIED, lands=size, carried=stores)
            )
        return Delivery(tuple(store for made in contributions for store in made.carried), contributions)

    lower_delivery(lowering, build, lowering.read(op.address), lowering.read(op.barrier))
