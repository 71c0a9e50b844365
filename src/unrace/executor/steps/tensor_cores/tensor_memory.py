"""Blackwell's tensor memory: allocation, loads, stores and copies (PTX ISA 9.7.16.7 to 9.7.16.9, and
9.7.16.12).
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from unrace.executor.simt.operands import Operands
from unrace.executor.simt.strand import Registers, Signal, Step, Strand
from unrace.executor.simt.wave import Wave
from unrace.executor.steps import mbarriers
from unrace.executor.steps.addressing import Issuers, Place, flattened, in_shared, scatter
from unrace.executor.steps.tensor_cores.matrices import SharedOperand, fields
from unrace.executor.stops import Fault
from unrace.hardware import fragments
from unrace.hardware.tensor_memory import COLUMNS, COPY_SHAPES, LANES, Allocator, is_allocation_size
from unrace.ir import ops
from unrace.ir.arithmetic import lane_function
from unrace.ir.arithmetic.lanes import S64, U16, U32, U64, Lanes, join, read_as, split
from unrace.model.threads import WARP

# The source row of each quarter of the lanes starts at this many times 32.
_QUARTERS = {"warpx4": (0, 0, 0, 0), "warpx2::02_13": (0, 1, 0, 1), "warpx2::01_23": (0, 0, 1, 1)}


class TensorMemory:
    """Cells by CTA, column and lane. `unfinished` holds MMAs that are put off in case more of their K
    follows.
    """

    def __init__(self, wave: Wave) -> None:
        self.wave = wave
        self.allocators = [Allocator() for _ in wave.rows]
        self.unfinished: dict[Any, Callable[[], None]] = {}
        self._cells = np.full((wave.size, COLUMNS, LANES), 0xFFFFFFFF, U32)

    def finish(self) -> Lanes:
        """The cells, with every MMA that has been issued in them."""
        work, self.unfinished = self.unfinished, {}
        for each in work.values():
            each()
        return self._cells


def columns_from(address: int, count: int) -> slice:
    column = address & 0xFFFF
    if column + count > COLUMNS:
        raise Fault(
            f"columns {column} to {column + count - 1} are outside tensor memory's {COLUMNS}", "stray"
        )
    return slice(column, column + count)


def with_peers(wave: Wave, rows: Lanes, paired: bool) -> Lanes:
    if paired and wave.grid.cluster_size % 2:
        raise Fault(f"a cluster of {wave.grid.cluster_size} has no pairs of CTAs")
    return ((rows & ~1)[:, None] + np.arange(2)).ravel() if paired else rows


def _leaders(strand: Strand, *values: Lanes) -> list[Lanes]:
    """The row and values of each warp."""
    return [each[::WARP] for each in strand.active(*values)]


def allocate(op: ops.TensorAllocate, operands: Operands) -> Step:
    address, size = operands.reader(op.address, U32), operands.reader(op.columns, U32)

    def run(strand: Strand, registers: Registers) -> Signal | None:
        wave = strand.wave
        allocators = wave.unit(TensorMemory).allocators
        rows, places, sizes = _leaders(strand, address(registers), size(registers))
        has_room = np.ones(wave.size, bool)
        for row, columns in zip(rows.tolist(), sizes.tolist(), strict=True):
            if not is_allocation_size(columns):
                raise Fault(f"tensor memory cannot be allocated in {columns} columns")
            has_room[row] = Allocator(allocators[row].taken).allocate(columns, None) is not None
        if strand.wait_for(has_room[strand.column], lambda: "for free columns of tensor memory"):
            return Signal.BLOCKED
        firsts = [
            allocators[row].allocate(int(columns), None) for row, columns in zip(rows, sizes, strict=True)
        ]
        if None in firsts:
            raise Fault("warps of one CTA together ask for more tensor memory than it has", "hang")
        scatter(wave, [in_shared(Issuers(wave, rows), places, 4, peers=False)], np.array(firsts, U32))
        return None

    return run


def free(op: ops.TensorFree, operands: Operands) -> Step:
    address, size = operands.reader(op.address, U32), operands.reader(op.columns, U32)

    def run(strand: Strand, registers: Registers) -> None:
        allocators = strand.wave.unit(TensorMemory).allocators
        freed = _leaders(strand, address(registers) & 0xFFFF, size(registers))
        for row, first, columns in zip(*(each.tolist() for each in freed), strict=True):
            if columns > COLUMNS or not allocators[row].holds(first, columns):
                raise Fault(f"{strand.wave.name_of(row)} frees tensor memory that it does not hold")
            allocators[row].free(first, columns)

    return run


def transfer(op: ops.TensorTransfer, operands: Operands) -> Step:
    address = operands.reader(op.address, U32)
    names = op.registers[:-1] if op.reduction else op.registers
    lanes, columns, offsets = fragments.tensor_memory_cells(
        op.shape, len(names), op.second_half or 0, op.packed
    )
    readers, targets = (
        [operands.reader(name, U32) for name in names],
        [operands.target(name) for name in op.registers],
    )
    span = max(offsets) // LANES + op.packed

    def first_cells(strand: Strand, registers: Registers) -> Lanes:
        """A warp reaches its own quarter of the lanes, whichever quarter the address names."""
        at, lane = address(registers).astype(S64), strand.threads % WARP
        column, within = (at & 0xFFFF) + columns[None, lane], (at >> 16) % WARP + lanes[None, lane]
        outside = (column + span >= COLUMNS) | (within + max(offset % LANES for offset in offsets) >= WARP)
        if np.count_nonzero(strand.among(outside)):
            raise Fault(f"{strand.name_first(outside)} reaches outside its part of tensor memory", "stray")
        cells = (column * LANES + within + (strand.threads - lane) % LANES) * ~outside
        return cells + strand.column * (COLUMNS * LANES)

    def load(strand: Strand, registers: Registers) -> None:
        cells, index = strand.wave.unit(TensorMemory).finish().reshape(-1), first_cells(strand, registers)
        values = [cells[offset:].take(index) for offset in offsets]
        if op.packed:
            highs = (cells[offset + LANES :].take(index).astype(U16) for offset in offsets)
            values = [join(low.astype(U16), high) for low, high in zip(values, highs, strict=True)]
        for target, value in zip(targets, [*values, *_reduced(op, values)], strict=True):
            registers[target] = value

    def store(strand: Strand, registers: Registers) -> None:
        cells = strand.wave.unit(TensorMemory).finish().reshape(-1)
        place = Place(cells, first_cells(strand, registers), strand.mask)
        index, *values = flattened(place, *(strand.full(read(registers)) for read in readers))
        for offset, value in zip(offsets, values, strict=True):
            for part, half in enumerate(split(value, 2) if op.packed else [value]):
                cells[offset + part * LANES :][index] = half

    return store if op.writes else load


def _reduced(op: ops.TensorTransfer, values: list[Lanes]) -> list[Lanes]:
    if not op.reduction:
        return []
    name = "min" if "min" in op.reduction else "max"
    types = tuple(each for each in op.reduction if each.endswith("32"))
    function = lane_function(ops.Operation(name, types, op.reduction))
    assert function
    return [reduce(function.compute, (read_as(value, function.takes[0]) for value in values))]


def copy(op: ops.TensorCopy, operands: Operands) -> Step:
    address, descriptor = operands.reader(op.address, U32), operands.reader(op.descriptor, U64)
    count, row_bytes = COPY_SHAPES[op.shape]
    source = SharedOperand(count, row_bytes, 1, mn_major=False, tcgen05=True)
    bits = {"b4x16_p64": 4, "b6x16_p32": 6}.get((*op.formats, "")[-2:][0])

    def run(strand: Strand, registers: Registers) -> None:
        cells = strand.wave.unit(TensorMemory).finish()
        for issuers, (at, matrix) in strand.alike(address(registers), descriptor(registers)):
            rows = with_peers(strand.wave, issuers, op.paired)
            data = source.read(strand.wave, rows, [matrix])
            words = (
                (fields(data, bits, "padded") << 2 * (bits == 4) if bits else data).view(U32).swapaxes(1, 2)
            )
            if op.multicast:
                words = np.concatenate(
                    [words[..., WARP * q :][..., :WARP] for q in _QUARTERS[op.multicast]], axis=2
                )
            lanes = np.s_[(at >> 16) % WARP :: WARP] if count == 4 else np.s_[:]
            cells[rows, columns_from(at, row_bytes // 4), lanes] = words

    return run


def commit(op: ops.TensorCommit, operands: Operands) -> Step:
    barrier, multicast = operands.reader(op.barrier, U32), operands.reader(op.multicast or 0, U16)

    def run(strand: Strand, registers: Registers) -> None:
        wave = strand.wave
        wave.unit(TensorMemory).finish()
        rows, addresses, masks = strand.active(barrier(registers), multicast(registers))
        if op.multicast is None:
            mbarriers.signal(wave, rows, addresses, arrivals=1)
        for rank in range(int(masks.max()).bit_length()):
            if (those := np.flatnonzero(masks >> rank & 1)).size:
                mbarriers.signal(wave, rows[those], mbarriers.in_rank(addresses[those], rank), arrivals=1)

    return run
