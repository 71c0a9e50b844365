"""Loads and stores by which a whole warp moves a matrix: ldmatrix, stmatrix and wmma (PTX ISA 9.7.14)."""

from collections.abc import Iterator

import numpy as np

from unrace.checker.rules.memory.addressing import by_space, may_use
from unrace.checker.rules.memory.global_memory import GlobalMemory
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.simt.lanes import Lanes
from unrace.checker.slicing.lowering import Lowering
from unrace.checker.values import Unknown, Value
from unrace.ir import ops
from unrace.model.threads import WARP
from unrace.ordering.events import Access, Kind, Space


def lower_matrix_transfer(lowering: Lowering, op: ops.MatrixTransfer) -> None:
    """Each of the first lanes gives the address of one 16-byte row."""
    if lowering.machine.sees_global:
        return
    shared, kind = lowering.machine.unit(SharedMemory), Kind(Space.SHARED, op.writes, collective=True)
    givers = sum((1 << min(op.rows, WARP)) - 1 << first for first in range(0, lowering.kernel.threads, WARP))

    def build(lanes: Lanes, value: Value) -> list[Access]:
        if not lanes.mask & givers:
            return []
        return shared.accesses(op, lanes.only(lanes.mask & givers), value, op.address.offset, 16, kind)

    lowering.emit(build, lowering.read(op.address), collective=WARP, overwrites=op.writes)


def lower_fragment_transfer(lowering: Lowering, op: ops.FragmentTransfer) -> None:
    machine, address, writes = lowering.machine, op.address, op.writes
    follows_global = machine.sees_global and (writes or lowering.kernel.may_be_written(address))
    if not may_use(lowering, op, "shared") and not follows_global:
        return
    lines, length, bits = op.lines, op.length, op.element_bits
    shared, globals_ = machine.unit(SharedMemory), machine.unit(GlobalMemory)

    def build(lanes: Lanes, place: Value, stride: Value) -> Iterator[Access]:
        for space, warp in (
            pair for unit in lanes.units(WARP) for pair in by_space(machine, op, unit, place)
        ):
            if space != "shared" and (not follows_global or isinstance(place, Unknown)):
                continue
            start, pitch = machine.spread(warp, op, "a matrix address", place, stride)[0][1]
            starts, size = np.arange(lines) * ((pitch & 0xFFFFFFFF) * bits // 8), length * bits // 8
            if space == "shared":
                pattern, _ = machine.kernel.patterns.place(np.full(lines, warp.first), starts, size)
                kind = Kind(Space.SHARED, writes, collective=True)
                yield from shared.pieces(op, warp, pattern, start + address.offset, kind, align=4)
            else:
                kind = Kind(Space.GLOBAL, writes, collective=True)
                yield from globals_.pieces(op, warp, starts + start + address.offset, size, kind)

    stride = lowering.read(op.stride)
    lowering.emit(build, lowering.read(address), stride, collective=WARP, overwrites=writes)
