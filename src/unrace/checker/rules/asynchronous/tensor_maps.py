"""Tensor maps in memory: reading one for a copy, and the instructions that edit and publish them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from unrace.checker.arguments import WINDOW_SHIFT, WINDOWS
from unrace.checker.cells import Cells
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Undecided
from unrace.checker.rules.memory.addressing import by_space, shape_of
from unrace.checker.rules.memory.global_memory import NOBODY, GlobalMemory
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.values import MASK64, Known, Unknown, Value
from unrace.hardware.tensor_maps import MAP_BYTES, MAX_RANK, Box, field_place, is_valid
from unrace.ir.integers import mask_of
from unrace.ir.operands import Address, items_of
from unrace.ir.ops import Op
from unrace.ir.pointers import LOADED, address_of
from unrace.model.errors import InputError
from unrace.model.threads import WARP
from unrace.ordering.events import Access, Done, Event, Kind, ProxyFence, Space

_MAP_WRITE = Kind(Space.MAPS, True)
_MAP_READ = Kind(Space.MAPS, False, Done.BULK_READ)


class Map(NamedTuple):
    """A map as one copy sees it. `home` is its address if it lies in global memory, where it can change.

    `tensor` is the address of the tensor, and `shape` and `strides` its sizes; they may be unknown.
    """

    box: Box
    home: int | None
    tensor: Value
    shape: tuple[Value, ...]
    strides: tuple[Value, ...]


class TensorMaps:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.globals = machine, machine.unit(GlobalMemory)
        self._maps = machine.memo(self._decode, stateful=True)

    def reset(self) -> None:
        self.version = 0

    def read(self, instruction: Op, lanes: Lanes, operand: Address, address: Value) -> Map:
        found: Map = self._maps[instruction, lanes, operand, address, self.version]
        return found

    def home(self, instruction: Op, lanes: Lanes, address: Value, offset: int) -> int:
        """Each cluster may keep its maps somewhere else; the first one's places stand for all."""
        machine = self.machine
        example = address if isinstance(address, Unknown) else machine.group.example(address)
        return (
            machine.spread(lanes, instruction, "the address of a tensor map", example)[0][1][0] + offset
            & MASK64
        )

    def access(self, instruction: Op, lanes: Lanes, home: int, size: int, *, writes: bool) -> Access:
        pattern, _ = self.machine.kernel.patterns.place(lanes.threads[:1], np.zeros(1, np.int64), size)
        self.version += writes
        return self.machine.event(
            Access, instruction, lanes, _MAP_WRITE if writes else _MAP_READ, NOBODY, pattern, home
        )

    def _decode(self, instruction: Op, lanes: Lanes, operand: Address, address: Value, _: int) -> Map:
        machine = self.machine
        home = self.home(instruction, lanes, address, operand.offset)
        in_params = home >> WINDOW_SHIFT == WINDOWS["param"]
        cells, start = (
            (machine.kernel.arguments.params, home & 0xFFFFFFFF) if in_params else (self.globals.cells, home)
        )

        def field(name: str, dimension: int = 0) -> Value:
            offset, size = field_place(name, dimension)
            value = cells.read(start + offset, size)
            if value is None or (in_params and start not in machine.kernel.arguments.maps_in_params):
                raise self._not_given(instruction, operand, start if in_params else None)
            return value

        def number(name: str, dimension: int = 0) -> int:
            return machine.spread(lanes, instruction, "the size of a tensor copy", field(name, dimension))[0][
                1
            ][0]

        dimensions = range(min(number("rank") + 1, MAX_RANK))
        if number("interleave_layout"):
            raise Undecided(instruction, "there is no rule for interleaved tensor maps")
        steps = [1, *(max(1, number("element_stride", at)) for at in dimensions[1:])]
        extents = tuple(-(-number("box_dim", at) // steps[at]) for at in dimensions)
        box = Box(number("elemtype"), extents, number("swizzle_mode"))
        if not is_valid(box):
            raise Undecided(instruction, "the tensor map's box or element type is not a valid one")
        shape = tuple(field("global_dim", at) for at in dimensions) if max(steps) == 1 else ()
        strides = tuple(field("global_stride", at) for at in dimensions[:-1])
        return Map(box, None if in_params else home, field("global_address"), shape, strides)

    def _not_given(self, instruction: Op, operand: Address, offset: int | None) -> Exception:
        kernel = self.machine.kernel
        arguments, roots = kernel.arguments, {name for name, _ in kernel.pointers.roots(operand.base)}
        absent = (
            p for at, p in enumerate(kernel.program.params) if p.name in roots and at not in arguments.given
        )
        param = next(absent, None) if offset is None else arguments.param_at(offset)
        if param and (offset is not None or not kernel.program.has("tensormap.")):
            return InputError(arguments.missing(param, "a tensor map"))
        return Undecided(
            instruction, "this copy uses a tensor map in global memory whose contents are unknown"
        )


def stores_to_map(kernel: Kernel, instruction: Op) -> bool:
    """Whether a plain store writes into the memory that a copy takes its map from."""
    if instruction.parts[0] != "st" or not kernel.global_map_bases:
        return False
    homes = {root for base in kernel.global_map_bases for root in kernel.pointers.roots(base)} - {LOADED}
    copies_bytes = shape_of(instruction.parts).size >= 8
    return copies_bytes and bool(homes & kernel.pointers.roots(address_of(instruction).base))


def lower_map_store(lowering: Lowering, instruction: Op) -> None:
    machine, address, shape = lowering.machine, address_of(instruction), shape_of(instruction.parts)
    maps, shared = machine.unit(TensorMaps), machine.unit(SharedMemory)

    def store(lanes: Lanes, place: Value, *values: Value) -> Iterator[Event]:
        for thread in lanes.units(1):
            home = maps.home(instruction, thread, place, address.offset)
            for index, value in enumerate(values):
                at = home + index * shape.element_bytes
                maps.globals.cells.write(at, shape.element_bytes, shared.of_thread(value, thread.first))
            yield maps.access(instruction, thread, home, shape.size, writes=True)

    slots = map(lowering.read, (address, *items_of(instruction.operands[1])))
    lowering.emit(store, *slots, effect=Effect.SYNC, stateful=True)


def lower_edit(lowering: Lowering, instruction: Op) -> None:
    lowering.wants_values_of("shared")
    (_lower_replace if instruction.parts[1] == "replace" else _lower_publish)(lowering, instruction)


def lower_acquire(lowering: Lowering, instruction: Op) -> None:
    machine, address, maps = lowering.machine, address_of(instruction), lowering.machine.unit(TensorMaps)

    def acquire(lanes: Lanes, place: Value) -> Iterator[Event]:
        if isinstance(place, Unknown):
            machine.ask_for(place)
            return  # a copy through the same address will say so
        for some, (home,) in machine.spread(lanes, instruction, "", machine.group.example(place)):
            named = maps.access(instruction, some, home + address.offset & MASK64, MAP_BYTES, writes=False)
            yield machine.event(ProxyFence, instruction, some, (Space.MAPS,), lanes.maybe, named)

    lowering.emit(acquire, lowering.read(address))


def _lower_replace(lowering: Lowering, instruction: Op) -> None:
    machine, address, operands = lowering.machine, address_of(instruction), instruction.operands
    maps, shared = machine.unit(TensorMaps), machine.unit(SharedMemory)
    dimension = operands[1] if len(operands) > 2 else 0
    assert isinstance(dimension, int)
    offset, size = field_place(instruction.parts[3], dimension)

    def edit(cells: Cells, start: int, value: Value, thread: Lanes) -> None:
        value = shared.of_thread(value, thread.first)
        cells.write(start + offset, size, machine.pool.apply(lambda bits: bits & mask_of(8 * size), value))

    def replace(lanes: Lanes, place: Value, value: Value) -> Iterator[Event]:
        for space, thread in (
            pair for one in lanes.units(1) for pair in by_space(machine, instruction, one, place)
        ):
            if space == "shared":
                for access in _whole_map(machine, instruction, thread, place, address.offset, writes=True):
                    edit(shared.cells[access.owner], access.base, value, thread)
                    yield access
            else:
                home = maps.home(instruction, thread, place, address.offset)
                edit(maps.globals.cells, home, value, thread)
                yield maps.access(instruction, thread, home, MAP_BYTES, writes=True)

    lowering.emit(
        replace, lowering.read(address), lowering.read(operands[-1]), effect=Effect.SYNC, stateful=True
    )


def _lower_publish(lowering: Lowering, instruction: Op) -> None:
    """tensormap.cp_fenceproxy copies a map from shared to global memory, and releases it."""
    machine, (destination, source) = lowering.machine, (address_of(instruction, at) for at in (0, 1))
    maps, shared = machine.unit(TensorMaps), machine.unit(SharedMemory)

    def publish(lanes: Lanes, to: Value, place: Value) -> Iterator[Event]:
        for warp in lanes.units(WARP):
            leader, home = warp.units(1)[0], maps.home(instruction, warp, to, destination.offset)
            for access in _whole_map(machine, instruction, leader, place, source.offset, writes=False):
                shared.cells[access.owner].copy_to(maps.globals.cells, access.base, home, MAP_BYTES)
                yield access
            yield maps.access(instruction, leader, home, MAP_BYTES, writes=True)
            yield machine.event(ProxyFence, instruction, warp, (Space.MAPS,))

    slots = lowering.read(destination), lowering.read(source)
    lowering.emit(publish, *slots, effect=Effect.SYNC, stateful=True, collective=WARP)


def _whole_map(
    machine: Machine, instruction: Op, thread: Lanes, address: Value, offset: int, *, writes: bool
) -> list[Access]:
    shared = machine.unit(SharedMemory)
    place: Known = machine.spread(thread, instruction, "the address of a tensor map", address)[0][1][0]
    assert isinstance(place, int)
    kind = Kind(Space.SHARED, writes)
    return shared.pieces(
        instruction, thread, shared.stretch(thread, MAP_BYTES), place + offset, kind, align=8
    )
