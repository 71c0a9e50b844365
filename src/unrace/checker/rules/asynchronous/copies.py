"""cp.async, and the commits and waits of every kind of copy."""

from collections.abc import Iterator

from unrace.checker.rules.asynchronous.bulk_copies import lower_bulk_copy
from unrace.checker.rules.barriers.mbarriers import channels
from unrace.checker.rules.barriers.phases import Contribution, Delivery, lower_delivery
from unrace.checker.rules.memory.global_memory import GlobalMemory, lower_grid_wait_check
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.simt.lanes import Lanes
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.values import Unknown, Value
from unrace.ir.ops import Op
from unrace.ir.pointers import address_of
from unrace.ordering.events import Access, Commit, Done, Drain, Event, Kind, Publishes, Space

MAX_PENDING_GROUPS = 64
_COPIES = (Done.COPY_GROUP,)
_BULK = (Done.BULK_READ, Done.BULK_WRITE)


def lower_copy(lowering: Lowering, instruction: Op) -> None:
    parts = instruction.parts
    queues = _BULK if "bulk" in parts else _COPIES
    if "commit_group" in parts:
        lower_commit(lowering, queues)
    elif "wait_group" in parts:
        lower_group_wait(lowering, (Done.BULK_READ,) if "read" in parts else queues)
    elif "wait_all" in parts:
        lower_commit(lowering, queues)
        lower_group_wait(lowering, queues)
    elif "prefetch" in parts:
        return
    elif "bulk" in parts:
        lower_bulk_copy(lowering, instruction)
    elif "mbarrier" in parts:
        _lower_arrival(lowering, instruction)
    else:
        _lower_small_copy(lowering, instruction)


def lower_commit(lowering: Lowering, queues: tuple[Done, ...], collective: int = 0) -> None:
    """A group that may or may not be committed changes what every later wait covers, so it is no guess."""
    machine, instruction = lowering.machine, lowering.instruction
    lowering.emit(
        lambda lanes: [machine.event(Commit, instruction, lanes, queues)],
        effect=Effect.SYNC,
        collective=collective,
    )


def lower_group_wait(lowering: Lowering, queues: tuple[Done, ...], collective: int = 0) -> None:
    machine, instruction = lowering.machine, lowering.instruction
    keep = instruction.operands[0] if instruction.operands else 0
    if not isinstance(keep, int) or keep < 0:
        raise ValueError

    def build(lanes: Lanes) -> list[Event]:
        if keep > MAX_PENDING_GROUPS:
            return []
        return [machine.event(Drain, instruction, lanes, queues, keep, None, lanes.maybe)]

    lowering.emit(build, collective=collective)


def _lower_small_copy(lowering: Lowering, instruction: Op) -> None:
    """A short source is filled with zeros, so the whole destination is written either way."""
    machine, size = lowering.machine, instruction.operands[2]
    if size not in (4, 8, 16):
        raise ValueError
    shared, destination = machine.unit(SharedMemory), address_of(instruction)
    kind = Kind(Space.SHARED, True, Done.COPY_GROUP)
    if not machine.sees_global:
        lowering.emit(
            lambda lanes, address: shared.accesses(
                instruction, lanes, address, destination.offset, size, kind
            ),
            lowering.read(destination),
            overwrites=True,
        )
        return
    lower_grid_wait_check(lowering)
    if lowering.kernel.may_be_written(address_of(instruction, 1)):
        _lower_source(lowering, instruction, size)


def _lower_source(lowering: Lowering, instruction: Op, size: int) -> None:
    machine, source, program = lowering.machine, address_of(instruction, 1), lowering.program
    has_length = len(instruction.operands) > 3 + ("cache_hint" in instruction.opcode)
    length = instruction.operands[3] if has_length else size
    writers = (program.body[at] for at in program.writers.get(str(length), ()))
    says_ignore = any(writer.parts[0] == "setp" or writer.parts[-1] == "pred" for writer in writers)

    def build(lanes: Lanes, address: Value, amount: Value) -> Iterator[Access]:
        if isinstance(amount, Unknown):
            machine.gap(instruction, machine.explain(amount, "the length of a copy"))
            return
        for some, (number,) in machine.spread(lanes, instruction, "", amount):
            if taken := size * (not number) if says_ignore else min(size, number & 0xFFFFFFFF):
                kind = Kind(Space.GLOBAL, False, Done.COPY_GROUP)
                yield from machine.unit(GlobalMemory).accesses(
                    instruction, some, address, source.offset, taken, kind
                )

    lowering.emit(build, lowering.read(source), lowering.read(length))


def _lower_arrival(lowering: Lowering, instruction: Op) -> None:
    """Without .noinc the arrival first raises the pending count, so it only holds the phase open."""
    arrivals = int("noinc" in instruction.parts)
    steps = (Publishes.COPIES,) if arrivals else (Publishes.FENCED, Publishes.COPIES)

    def build(lanes: Lanes, address: Value) -> Delivery:
        found = channels(lowering, instruction, lanes, address)
        return Delivery(
            (), [Contribution(instruction, some, at, how, arrivals) for some, at, _ in found for how in steps]
        )

    lower_delivery(lowering, build, lowering.read(address_of(instruction)))
