"""Tensor maps in memory: reading one for a copy, and editing and publishing it (PTX ISA 9.7.9.28, 9.7.13.16).

A copy reads its map in a proxy of its own until it has finished. An edit in global memory must be released
and then acquired in that proxy before a copy uses it.

It can miss: a map that one cluster edits and another uses, unless each is the first of its class.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from unrace.checker.arguments import WINDOW_SHIFT, WINDOWS
from unrace.checker.cells import Cells
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Undecided
from unrace.checker.rules.memory.addressing import by_space
from unrace.checker.rules.memory.global_accesses import GlobalAccesses
from unrace.checker.rules.memory.global_memory import NOBODY, GlobalMemory
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.values import MASK64, Known, Unknown, Value
from unrace.hardware.im2col import Walk, walk_of
from unrace.hardware.tensor_maps import MAP_BYTES, MAX_RANK, Box, field_place, problem_with, tile_extents
from unrace.ir import ops
from unrace.ir.integers import mask_of
from unrace.ir.operands import Address
from unrace.ir.ops import Op
from unrace.ir.pointers import LOADED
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
    walk: Walk | None = None


class TensorMaps:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.globals = machine, machine.unit(GlobalMemory)
        self._maps = machine.memo(self._decode, stateful=True)
        self._clusters_at: dict[int, tuple[set[int], set[int]]] = defaultdict(lambda: (set(), set()))

    def reset(self) -> None:
        self.version = 0

    def read(self, op: ops.BulkCopy, lanes: Lanes, operand: Address, address: Value) -> Map:
        found: Map = self._maps[op, lanes, operand, address, self.version]
        return found

    def home(self, op: Op, lanes: Lanes, address: Value, offset: int) -> int:
        """Each cluster may keep its maps somewhere else; the first one's places stand for all."""
        machine = self.machine
        example = address if isinstance(address, Unknown) else machine.group.example(address)
        return machine.spread(lanes, op, "the address of a tensor map", example)[0][1][0] + offset & MASK64

    def access(self, op: Op, lanes: Lanes, home: int, size: int, *, writes: bool) -> Access:
        pattern, _ = self.machine.kernel.patterns.place(lanes.threads[:1], np.zeros(1, np.int64), size)
        self.version += writes
        self._check_sharing(op, lanes, home, writes=writes)
        return self.machine.event(
            Access, op, lanes, _MAP_WRITE if writes else _MAP_READ, NOBODY, pattern, home
        )

    def _check_sharing(self, op: Op, lanes: Lanes, home: int, *, writes: bool) -> None:
        """A cluster is run with the maps that it started with or made itself, never with another's."""
        editors, users = self._clusters_at[home // MAP_BYTES]
        (editors if writes else users).add(self.machine.run.cluster_of[lanes.cta])
        if editors and users - editors:
            self.machine.gap(op, "one cluster edits a tensor map that another uses")

    def _decode(self, op: ops.BulkCopy, lanes: Lanes, operand: Address, address: Value, _: int) -> Map:
        machine = self.machine
        home = self.home(op, lanes, address, operand.offset)
        in_params = home >> WINDOW_SHIFT == WINDOWS["param"]
        self._check_sharing(op, lanes, home, writes=False)
        cells, start = (
            (machine.kernel.arguments.params, home & 0xFFFFFFFF) if in_params else (self.globals.cells, home)
        )

        def field(name: str, dimension: int = 0) -> Value:
            offset, size = field_place(name, dimension)
            value = cells.read(start + offset, size)
            if value is None or (in_params and start not in machine.kernel.arguments.maps_in_params):
                raise self._not_given(op, operand, start if in_params else None)
            return value

        def number(name: str, dimension: int = 0) -> int:
            return machine.spread(lanes, op, "the size of a tensor copy", field(name, dimension))[0][1][0]

        dimensions, walk = range(min(number("rank") + 1, MAX_RANK)), walk_of(number)
        box, is_dense = _box(op, len(operand.coordinates), number, walk)
        shape = tuple(field("global_dim", at) for at in dimensions) if is_dense else ()
        strides = tuple(field("global_stride", at) for at in dimensions[:-1])
        return Map(box, None if in_params else home, field("global_address"), shape, strides, walk)

    def _not_given(self, op: Op, operand: Address, offset: int | None) -> Exception:
        kernel = self.machine.kernel
        arguments, roots = kernel.arguments, {name for name, _ in kernel.pointers.roots(operand.base)}
        absent = (
            p for at, p in enumerate(kernel.program.params) if p.name in roots and at not in arguments.given
        )
        param = next(absent, None) if offset is None else arguments.param_at(offset)
        if param and (offset is not None or not kernel.program.find(ops.TensorMapEdit, ops.TensorMapPublish)):
            return InputError(arguments.missing(param, "a tensor map"))
        return Undecided(op, "this copy uses a tensor map in global memory whose contents are unknown")


def _box(
    op: ops.BulkCopy, coordinates: int, number: Callable[..., int], walk: Walk | None
) -> tuple[Box, bool]:
    """What a copy moves, and whether its place in the tensor can be followed."""
    rank, is_im2col = min(number("rank") + 1, MAX_RANK), "im2col" in (op.mode or "")
    sizes, steps = ([number(name, at) for at in range(rank)] for name in ("box_dim", "element_stride"))
    slice_bytes = 16 * number("interleave_layout")
    if slice_bytes and op.mode != "tile":
        raise Undecided(op, f"there is no rule for {op.mode} copies of an interleaved tensor")
    if walk and not is_im2col:
        raise Undecided(op, "this tiled copy has an im2col tensor map")
    extents = tuple(sizes[:2]) if walk else tile_extents(sizes, steps, bool(slice_bytes))
    box = Box(number("elemtype"), extents, number("swizzle_mode"), number("swizzle_atomicity"))
    if problem := problem_with(box, is_im2col=is_im2col):
        raise Undecided(op, problem)
    if (walk or op.mode == "tile") and coordinates != rank:
        raise Undecided(op, f"this copy has {coordinates} coordinates, and its tensor map {rank} dimensions")
    if not box.has_whole_spans(slice_bytes):
        raise Undecided(op, "there is no rule for interleaved rows that do not fill their swizzle")
    if slice_bytes:
        return box.of_slices(slice_bytes), False
    return box, bool(walk) or max([1, *steps[1:]]) == 1


def stores_to_map(kernel: Kernel, op: ops.Store | ops.Atomic) -> bool:
    """Whether a plain store writes into the memory that a copy takes its map from."""
    if not isinstance(op, ops.Store) or not kernel.global_map_bases:
        return False
    homes = {root for base in kernel.global_map_bases for root in kernel.pointers.roots(base)} - {LOADED}
    copies_bytes = op.size_bytes >= 8
    return copies_bytes and bool(homes & kernel.pointers.roots(op.address.base))


def lower_map_store(lowering: Lowering, op: ops.Store | ops.Atomic) -> None:
    machine, address = lowering.machine, op.address
    maps, shared = machine.unit(TensorMaps), machine.unit(SharedMemory)

    def store(lanes: Lanes, place: Value, *values: Value) -> Iterator[Event]:
        for thread in lanes.units(1):
            home = maps.home(op, thread, place, address.offset)
            for index, value in enumerate(values):
                at = home + index * op.element_bytes
                maps.globals.cells.write(at, op.element_bytes, shared.of_thread(value, thread.first))
            yield maps.access(op, thread, home, op.size_bytes, writes=True)
            yield from _as_global_write(machine, op, thread, place, address.offset, op.size_bytes)

    slots = map(lowering.read, (address, *op.values))
    lowering.emit(store, *slots, effect=Effect.SYNC, stateful=True)


def lower_acquire(lowering: Lowering, op: ops.TensorMapFence) -> None:
    machine, address, maps = lowering.machine, op.acquires, lowering.machine.unit(TensorMaps)
    assert address

    def acquire(lanes: Lanes, place: Value) -> Iterator[Event]:
        if isinstance(place, Unknown):
            machine.ask_for(place)
            return  # a copy through the same address will say so
        for some, (home,) in machine.spread(lanes, op, "", machine.group.example(place)):
            named = maps.access(op, some, home + address.offset & MASK64, MAP_BYTES, writes=False)
            yield machine.event(ProxyFence, op, some, (Space.MAPS,), lanes.maybe, named)

    lowering.emit(acquire, lowering.read(address), stateful=True)


def lower_edit(lowering: Lowering, op: ops.TensorMapEdit) -> None:
    machine, address = lowering.machine, op.address
    maps, shared = machine.unit(TensorMaps), machine.unit(SharedMemory)
    offset, size = field_place(op.field, op.dimension)
    lowering.wants_values_of("shared")

    def edit(cells: Cells, start: int, value: Value, thread: Lanes) -> None:
        value = shared.of_thread(value, thread.first)
        cells.write(start + offset, size, machine.pool.apply(lambda bits: bits & mask_of(8 * size), value))

    def replace(lanes: Lanes, place: Value, value: Value) -> Iterator[Event]:
        for space, thread in (pair for one in lanes.units(1) for pair in by_space(machine, op, one, place)):
            if space == "shared":
                for access in _whole_map(machine, op, thread, place, address.offset, writes=True):
                    edit(shared.cells[access.owner], access.base, value, thread)
                    yield access
            else:
                home = maps.home(op, thread, place, address.offset)
                edit(maps.globals.cells, home, value, thread)
                yield maps.access(op, thread, home, MAP_BYTES, writes=True)
                yield from _as_global_write(machine, op, thread, place, address.offset, MAP_BYTES)

    lowering.emit(replace, lowering.read(address), lowering.read(op.value), effect=Effect.SYNC, stateful=True)


def lower_publish(lowering: Lowering, op: ops.TensorMapPublish) -> None:
    """tensormap.cp_fenceproxy copies a map from shared to global memory, and releases it."""
    lowering.wants_values_of("shared")
    machine, destination, source = lowering.machine, op.destination, op.source
    maps, shared = machine.unit(TensorMaps), machine.unit(SharedMemory)

    def publish(lanes: Lanes, to: Value, place: Value) -> Iterator[Event]:
        for warp in lanes.units(WARP):
            leader, home = warp.units(1)[0], maps.home(op, warp, to, destination.offset)
            for access in _whole_map(machine, op, leader, place, source.offset, writes=False):
                for at in range(access.base, access.base + MAP_BYTES, 8):  # Which stores must be followed?
                    if isinstance(word := shared.load(op, leader, at, 0, 8, peers=False), Unknown):
                        machine.note_unknown(word)
                shared.cells[access.owner].copy_to(maps.globals.cells, access.base, home, MAP_BYTES)
                yield access
            yield maps.access(op, leader, home, MAP_BYTES, writes=True)
            yield from _as_global_write(machine, op, leader, to, destination.offset, MAP_BYTES)
            yield machine.event(ProxyFence, op, warp, (Space.MAPS,))

    slots = lowering.read(destination), lowering.read(source)
    lowering.emit(publish, *slots, effect=Effect.SYNC, stateful=True, collective=WARP)


def _as_global_write(
    machine: Machine, op: Op, thread: Lanes, address: Value, offset: int, size: int
) -> list[Access]:
    """So that its bounds are checked, and other clusters' writes to the same map are met."""
    if op not in machine.focus.followed:
        return []
    return machine.unit(GlobalAccesses).stretch(
        op, Kind(Space.GLOBAL, True), thread, address, offset, size, 8
    )


def _whole_map(
    machine: Machine, op: Op, thread: Lanes, address: Value, offset: int, *, writes: bool
) -> list[Access]:
    shared = machine.unit(SharedMemory)
    place: Known = machine.spread(thread, op, "the address of a tensor map", address)[0][1][0]
    assert isinstance(place, int)
    kind = Kind(Space.SHARED, writes)
    return shared.pieces(op, thread, shared.stretch(thread, MAP_BYTES), place + offset, kind, align=8)
