"""Loads and stores by which a whole warp moves a matrix: ldmatrix, stmatrix and wmma (PTX ISA 9.7.14)."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from unrace.checker.rules.exchanges import from_lanes
from unrace.checker.rules.functions import integer_function
from unrace.checker.rules.memory.addressing import by_space, may_use
from unrace.checker.rules.memory.global_accesses import lower_global_pieces
from unrace.checker.rules.memory.global_memory import lower_grid_wait_check
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.rules.registers import lower_opaque
from unrace.checker.rules.tiled_arithmetic import applied
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.segments import LANES
from unrace.checker.slicing.lowering import Lowering
from unrace.checker.values import Action, Value
from unrace.ir import ops
from unrace.ir.ops import Operation
from unrace.model.threads import WARP
from unrace.ordering.events import Access, Kind, Space

_WORD_BYTES = 4


def lower_matrix_transfer(lowering: Lowering, op: ops.MatrixTransfer) -> None:
    """Each of the first lanes gives the address of one 16-byte row."""
    if not lowering.machine.focus.skips_shared:
        _lower_rows(lowering, op)


def _lower_rows(lowering: Lowering, op: ops.MatrixTransfer) -> None:
    shared, kind = lowering.machine.unit(SharedMemory), Kind(Space.SHARED, op.writes, collective=True)
    givers = sum((1 << min(op.rows, WARP)) - 1 << first for first in range(0, lowering.kernel.threads, WARP))

    def build(lanes: Lanes, value: Value) -> list[Access]:
        if not lanes.mask & givers:
            return []
        return shared.accesses(op, lanes.only(lanes.mask & givers), value, op.address.offset, 16, kind)

    lowering.emit(build, lowering.read(op.address), collective=WARP, overwrites=op.writes)


def lower_matrix_value(lowering: Lowering, op: ops.MatrixTransfer) -> None:
    """Triton changes the layout of indices, too, by way of these instructions."""
    if not _moves_whole_words(op):
        lower_opaque(lowering, op)
        return
    lowering.wants_values_of("shared")
    shared = lowering.machine.unit(SharedMemory)
    load = Action(lambda lanes, at: shared.load(op, lanes, at, op.address.offset, _WORD_BYTES, peers=False))
    for register, address in zip(op.registers, _word_addresses(lowering, op), strict=True):
        lowering.define(register, load, LANES, address)


def follow_matrix_stores(lowering: Lowering) -> None:
    """The slice reads shared memory, so it must see what each stmatrix leaves there."""
    machine, shared = lowering.machine, lowering.machine.unit(SharedMemory)
    for position, op in lowering.program.find(ops.MatrixTransfer):
        if not op.writes or lowering.flow.block_of[position] in lowering.flow.trapping:
            continue
        lowering.at(position)
        if machine.focus.skips_shared:
            _lower_rows(lowering, op)
        if op in machine.tracked and _moves_whole_words(op):
            shared.followed_stores.add(op)
            store = Action(partial(_store_words, lowering, op))
            for register, address in zip(op.registers, _word_addresses(lowering, op), strict=True):
                lowering.compute(store, LANES, address, lowering.read(register))


def _store_words(
    lowering: Lowering, op: ops.MatrixTransfer, lanes: Lanes, address: Value, value: Value
) -> None:
    shared, kind = lowering.machine.unit(SharedMemory), Kind(Space.SHARED, True)
    shared.store(
        shared.accesses(op, lanes, address, op.address.offset, _WORD_BYTES, kind), [value], _WORD_BYTES
    )
    lowering.scheduler.changes += 1


def _moves_whole_words(op: ops.MatrixTransfer) -> bool:
    return op.shape == "m8n8" and not op.transposed and not op.guard


def _word_addresses(lowering: Lowering, op: ops.MatrixTransfer) -> list[int]:
    """A slot for each matrix. Four lanes share a row, and hold a word of it each."""
    pool, lane = lowering.pool, np.arange(lowering.kernel.threads)[None, :] % WARP

    def word(rows: Any, giver: Any, own: Any) -> Any:
        return from_lanes(rows, giver, own) + own % 4 * _WORD_BYTES

    table, own = (
        pool.memo("matrix word", lambda: partial(pool.apply, word)),
        lowering.temporary(pool.of(lane)),
    )
    givers = (lowering.temporary(pool.of(8 * matrix + lane // 4)) for matrix in range(op.matrices))
    return [
        lowering.compute(table, lowering.read(op.address), giver, own, collective=WARP) for giver in givers
    ]


def lower_fragment_transfer(lowering: Lowering, op: ops.FragmentTransfer) -> None:
    machine, offset, size = lowering.machine, op.address.offset, op.length * op.element_bits // 8
    if may_use(lowering, op, "global"):
        lower_grid_wait_check(lowering)
        if op in machine.focus.followed:
            _lower_global_lines(lowering, op, size)
    if machine.focus.skips_shared or not may_use(lowering, op, "shared"):
        return
    shared, kind = machine.unit(SharedMemory), Kind(Space.SHARED, op.writes, collective=True)

    def build(lanes: Lanes, place: Value, stride: Value) -> Iterator[Access]:
        for space, warp in (
            pair for unit in lanes.units(WARP) for pair in by_space(machine, op, unit, place)
        ):
            if space == "shared":
                start, pitch = machine.spread(warp, op, "a matrix address", place, stride)[0][1]
                starts = np.arange(op.lines) * ((pitch & 0xFFFFFFFF) * op.element_bits // 8)
                pattern, _ = machine.kernel.patterns.place(np.full(op.lines, warp.first), starts, size)
                yield from shared.pieces(op, warp, pattern, start + offset, kind, align=4)

    slots = lowering.read(op.address), lowering.read(op.stride)
    lowering.emit(build, *slots, collective=WARP, overwrites=op.writes)


def _lower_global_lines(lowering: Lowering, op: ops.FragmentTransfer, size: int) -> None:
    """The warp answers for the whole matrix, so its first lanes can stand for one line each."""
    pool, threads = lowering.pool, np.arange(lowering.kernel.threads)[None, :]
    line, sizes = pool.of(threads % WARP), pool.of(np.where(threads % WARP < op.lines, size, 0))
    scale = pool.memo(
        ("line", op.element_bits),
        lambda: partial(pool.apply, lambda at, stride: at * (stride & 0xFFFFFFFF) * op.element_bits // 8),
    )
    add = Operation("add", ("s64",), arity=2)
    function = integer_function(add)
    assert function
    steps = lowering.compute(scale, lowering.temporary(line), lowering.read(op.stride))
    place = lowering.compute(
        pool.memo(add, lambda: applied(pool, add, function)), lowering.read(op.address), steps
    )
    kind = Kind(Space.GLOBAL, op.writes, collective=True)
    lower_global_pieces(lowering, op, place, op.address.offset, size, kind, lowering.temporary(sizes))
