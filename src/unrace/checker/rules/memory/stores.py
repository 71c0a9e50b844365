"""st, atom and red, and the matrix loads and stores of a whole warp."""

from collections.abc import Iterator

import numpy as np

from unrace.checker.rules.asynchronous.tensor_maps import lower_map_store, stores_to_map
from unrace.checker.rules.barriers import mbarriers
from unrace.checker.rules.memory.addressing import by_space, may_use, reaches_peers, shape_of, strength_of
from unrace.checker.rules.memory.flags import Flags, atomic_update, lower_flag_read, operands_of_update
from unrace.checker.rules.memory.global_memory import GlobalMemory, lower_grid_wait_check
from unrace.checker.rules.memory.local_memory import LocalMemory
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.rules.registers import is_cheap, lower_opaque
from unrace.checker.simt.lanes import Lanes
from unrace.checker.slicing.lowering import Lowering
from unrace.checker.values import Action, Unknown, Value
from unrace.ir import ops
from unrace.ir.operands import items_of
from unrace.ir.ops import Op
from unrace.ir.pointers import address_of, space_of
from unrace.model.threads import WARP
from unrace.ordering.events import Access, Event, Kind, Space, Strength

_FRAGMENT_BITS = {"f16": 16, "bf16": 16, "tf32": 32, "f32": 32, "s32": 32, "f64": 64, "s8": 8, "u8": 8}
_FRAGMENT_BITS |= {"s4": 4, "u4": 4, "b1": 1}


def lower_store(lowering: Lowering, instruction: Op) -> None:
    machine, space = lowering.machine, space_of(instruction)
    if "async" in instruction.parts and len(instruction.operands) > 2:
        mbarriers.lower_remote_store(lowering, instruction)
    elif "bulk" in instruction.parts:
        _lower_fill(lowering, instruction)
    elif space in ("param", "local"):
        return
    elif space != "shared" and stores_to_map(lowering.kernel, instruction):
        lower_map_store(lowering, instruction)
        lowering.wants_values_of("shared")
    elif machine.sees_global and space == "shared":
        return  # lowered later, if the slice reads shared memory
    elif may_use(lowering, instruction, "shared"):
        _lower_write(lowering, instruction)
    elif machine.sees_global:
        lower_grid_wait_check(lowering)
        _lower_write(lowering, instruction)


lower_atomic = lower_store


def lower_atomic_value(lowering: Lowering, instruction: Op) -> None:
    if atomic_update(instruction) is None or shape_of(instruction.parts).elements > 1:
        lower_opaque(lowering, instruction)
        return
    simulated = ("shared", "global") if lowering.machine.sees_global else ("shared",)
    spaces = {space for space in simulated if may_use(lowering, instruction, space)}
    lowering.wants_values_of(*spaces)
    lower_flag_read(lowering, instruction, spaces)


def follow_stores(lowering: Lowering, space: str) -> None:
    """Tracks the values that are stored in a state space, where they are needed or cheap."""
    machine, program = lowering.machine, lowering.program
    shared = machine.unit(SharedMemory)
    shared.is_read |= space == "shared"
    for position, _ in program.find(ops.Store, ops.Atomic):
        instruction = lowering.at(position)
        if (
            not may_use(lowering, instruction, space)
            or lowering.flow.block_of[position] in lowering.flow.trapping
        ):
            continue
        is_bulk = "async" in instruction.parts or "bulk" in instruction.parts
        if machine.sees_global and space == space_of(instruction) == "shared" and not is_bulk:
            _lower_write(lowering, instruction)
        is_plain = instruction.parts[0] == "st"
        is_flag = (
            strength_of(instruction.parts) != Strength.WEAK and shape_of(instruction.parts).elements == 1
        )
        if space == "local":
            _follow_local(lowering, instruction)
        elif is_bulk:
            continue
        elif is_flag and (space == "global" or not is_plain) and atomic_update(instruction):
            if (
                space == "global"
                or instruction in machine.tracked
                or instruction in machine.unit(Flags).valued
            ):
                shared.followed_stores.add(instruction)
                _follow_flag(lowering, instruction, space)
        elif (
            space == "shared"
            and is_plain
            and (instruction in machine.tracked or is_cheap(program, instruction.operands[1]))
        ):
            shared.followed_stores.add(instruction)
            _follow_shared(lowering, instruction)


def _lower_write(lowering: Lowering, instruction: Op) -> None:
    machine, address = lowering.machine, address_of(instruction)
    shared, globals_, flags = machine.unit(SharedMemory), machine.unit(GlobalMemory), machine.unit(Flags)
    size, strength, peers = (
        shape_of(instruction.parts).size,
        strength_of(instruction.parts),
        reaches_peers(instruction),
    )
    kinds = {space: Kind(space, True, strength=strength) for space in (Space.SHARED, Space.GLOBAL)}

    def build(lanes: Lanes, value: Value) -> Iterator[Event]:
        for space, some in by_space(machine, instruction, lanes, value):
            if space == "shared":
                yield from shared.accesses(
                    instruction, some, value, address.offset, size, kinds[Space.SHARED], peers=peers
                )
            elif space == "global" and machine.sees_global:
                yield from globals_.accesses(
                    instruction, some, value, address.offset, size, kinds[Space.GLOBAL]
                )
            else:
                continue
            if strength in (Strength.VOLATILE, Strength.STRONG):
                yield from flags.signals(instruction, space, some, value)

    lowering.event_slots[instruction] = lowering.emit(build, lowering.read(address), overwrites=True)


def _follow_shared(lowering: Lowering, instruction: Op) -> None:
    machine, size = lowering.machine, shape_of(instruction.parts).element_bytes
    shared, flags = machine.unit(SharedMemory), machine.unit(Flags)
    values = [lowering.read(item) for item in items_of(instruction.operands[1])]

    def store(accesses: tuple[Access, ...], *stored: Value) -> None:
        if accesses:
            shared.store(accesses, stored, size)
            flags.changed()

    if instruction in lowering.event_slots:
        lowering.compute(Action(store), lowering.event_slots[instruction], *values)


def _follow_flag(lowering: Lowering, instruction: Op, wanted: str) -> None:
    machine = lowering.machine
    flags = machine.unit(Flags)

    def update(lanes: Lanes, address: Value, *operands: Value) -> tuple[()]:
        for space, some in by_space(machine, instruction, lanes, address):
            if space == wanted and instruction not in flags.valued:
                flags.update(instruction, space, some, address, *operands)
        return ()

    slots = map(lowering.read, (address_of(instruction), *operands_of_update(instruction)))
    lowering.emit(update, *slots, stateful=True)


def _follow_local(lowering: Lowering, instruction: Op) -> None:
    machine, size, offset = (
        lowering.machine,
        shape_of(instruction.parts).element_bytes,
        address_of(instruction).offset,
    )
    local = machine.unit(LocalMemory)

    def store(lanes: Lanes, address: Value, *values: Value) -> tuple[()]:
        for space, some in by_space(machine, instruction, lanes, address):
            for index, value in enumerate(values if space == "local" else ()):
                local.store(instruction, some, address, offset + index * size, size, value)
        return ()

    slots = map(lowering.read, (address_of(instruction), *items_of(instruction.operands[1])))
    lowering.emit(store, *slots, stateful=True)


def _lower_fill(lowering: Lowering, instruction: Op) -> None:
    machine, offset = lowering.machine, address_of(instruction).offset
    shared = machine.unit(SharedMemory)

    def build(lanes: Lanes, *values: Value) -> Iterator[Access]:
        for some, (address, size) in machine.spread(lanes, instruction, "a bulk store", *values):
            if size:
                pattern = shared.stretch(some, min(size, 1 << 24))
                yield from shared.pieces(
                    instruction, some, pattern, address + offset, Kind(Space.SHARED, True), align=8
                )

    lowering.emit(build, *map(lowering.read, instruction.operands[:2]), overwrites=True)


def lower_matrix_transfer(lowering: Lowering, instruction: Op) -> None:
    """Each of the first lanes gives the address of one 16-byte row."""
    machine, address, parts = lowering.machine, address_of(instruction), instruction.parts
    if machine.sees_global:
        return
    shared, writes = machine.unit(SharedMemory), parts[0] == "stmatrix"
    rows = next(int(part[1]) for part in parts if part in ("x1", "x2", "x4")) * (
        16 if "m16n16" in parts else 8
    )
    givers = sum((1 << min(rows, WARP)) - 1 << first for first in range(0, lowering.kernel.threads, WARP))
    kind = Kind(Space.SHARED, writes, collective=True)

    def build(lanes: Lanes, value: Value) -> list[Access]:
        if not lanes.mask & givers:
            return []
        return shared.accesses(instruction, lanes.only(lanes.mask & givers), value, address.offset, 16, kind)

    lowering.emit(build, lowering.read(address), collective=WARP, overwrites=writes)


def lower_fragment_transfer(lowering: Lowering, instruction: Op) -> None:
    """wmma.load and wmma.store move a whole matrix for each warp."""
    machine, parts = lowering.machine, instruction.parts
    if parts[1] == "mma":
        return
    address, writes = address_of(instruction), parts[1] == "store"
    follows_global = machine.sees_global and (writes or lowering.kernel.may_be_written(address))
    if not may_use(lowering, instruction, "shared") and not follows_global:
        return
    shape = next(part for part in parts if part[0] == "m" and "k" in part)
    m, n, k = map(int, shape[1:].replace("n", " ").replace("k", " ").split())
    lines, length = {"a": (m, k), "b": (k, n)}.get(parts[2], (m, n))[:: 1 if "row" in parts else -1]
    bits, shared, globals_ = _FRAGMENT_BITS[parts[-1]], machine.unit(SharedMemory), machine.unit(GlobalMemory)

    def build(lanes: Lanes, place: Value, stride: Value) -> Iterator[Access]:
        for space, warp in (
            pair for unit in lanes.units(WARP) for pair in by_space(machine, instruction, unit, place)
        ):
            if space != "shared" and (not follows_global or isinstance(place, Unknown)):
                continue
            start, pitch = machine.spread(warp, instruction, "a matrix address", place, stride)[0][1]
            starts, size = np.arange(lines) * ((pitch & 0xFFFFFFFF) * bits // 8), length * bits // 8
            if space == "shared":
                pattern, _ = machine.kernel.patterns.place(np.full(lines, warp.first), starts, size)
                kind = Kind(Space.SHARED, writes, collective=True)
                yield from shared.pieces(instruction, warp, pattern, start + address.offset, kind, align=4)
            else:
                kind = Kind(Space.GLOBAL, writes, collective=True)
                yield from globals_.pieces(instruction, warp, starts + start + address.offset, size, kind)

    stride = lowering.read((*instruction.operands, length)[2])
    lowering.emit(build, lowering.read(address), stride, collective=WARP, overwrites=writes)
