"""Hopper's warpgroup MMA: the shared memory that it reads (PTX ISA 9.7.15).

Each warp reads its own 16 rows of A and all of B, in the async proxy, until a wait retires the group. That
wait tells its own warpgroup only.

It can miss: a touch of the accumulator while the MMA is in flight. ptxas may repair it, so `scan` judges.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from unrace.checker.outcomes import Undecided
from unrace.checker.rules.asynchronous.tiles import note_product
from unrace.checker.rules.convergence.aligned import require_same_operands
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.values import Memo, Value
from unrace.footprints.patterns import Pattern
from unrace.hardware.matrix_descriptors import (
    CHUNK_BYTES,
    REPEAT_BYTES,
    Descriptor,
    Unsupported,
    decode,
    first_rows,
    operand_chunks,
)
from unrace.ir import ops
from unrace.ir.operands import Vector
from unrace.ir.ops import Op
from unrace.model.threads import WARP, WARPGROUP, warps_of
from unrace.ordering.events import Access, Done, Kind, Meet, Space

_READ = Kind(Space.SHARED, False, Done.MMA_GROUP, async_proxy=True, collective=True)
_ROWS_PER_WARP = 16
# A thread, its descriptor, and the rows that it reads.
Reader = tuple[int, Descriptor, range]


class Operands:
    """The footprints of matrices in shared memory, for wgmma and tcgen05."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.shared = machine, machine.unit(SharedMemory)
        self._placed = Memo(self._place)

    def reset(self) -> None:
        pass

    def decode(self, op: Op, bits: int) -> Descriptor:
        try:
            return decode(bits, tcgen05=not isinstance(op, ops.WarpgroupMma))
        except Unsupported as problem:
            raise Undecided(op, str(problem)) from None

    def read(
        self,
        op: Op,
        lanes: Lanes,
        readers: Sequence[Reader],
        layout: tuple[int, int, bool],
        kind: Kind,
        owner: int | None = None,
        *,
        is_a: bool = False,
    ) -> list[Access]:
        """`layout` is the bytes along K, the bytes of an element, and whether it is MN-major."""
        origin = min(descriptor.start for _, descriptor, _ in readers) // REPEAT_BYTES * REPEAT_BYTES
        moved = tuple((thread, d._replace(start=d.start - origin), rows) for thread, d, rows in readers)
        try:
            pattern, base = self._placed[moved, layout, is_a and kind.done]
        except Unsupported as problem:
            raise Undecided(op, str(problem)) from None
        return self.shared.pieces(op, lanes, pattern, origin + base, kind, align=CHUNK_BYTES, owner=owner)

    def _place(
        self, readers: Sequence[Reader], layout: tuple[int, int, bool], a_of: Done | bool
    ) -> tuple[Pattern, int]:
        chunks = [operand_chunks(descriptor, rows, *layout) for _, descriptor, rows in readers]
        threads = np.repeat([thread for thread, _, _ in readers], [len(each) for each in chunks])
        pattern, base = self.machine.kernel.patterns.place(threads, np.concatenate(chunks), CHUNK_BYTES)
        if a_of:
            # A's pattern carries its rows, so it must not be shared with a B of the same shape.
            pattern = Pattern(pattern.threads, pattern.starts, pattern.size)
            pattern.rows = threads if a_of == Done.MMA_GROUP else first_rows(readers[0][2], *layout)
        return pattern, base


def lower_fence(lowering: Lowering, op: ops.WarpgroupFence) -> None:
    lowering.emit(lambda lanes: [lowering.machine.event(Meet, op, lanes)], meets=not op.guard)


def lower_product(lowering: Lowering, op: ops.WarpgroupMma) -> None:
    machine, n, a_in_registers = lowering.machine, op.shape[1], isinstance(op.a, Vector)
    if machine.focus.skips_shared:
        return
    matrices = machine.unit(Operands)
    a_layout = 32, op.element_bytes, op.transposed[0]
    b_layout = 64 if op.sparsity else 32, op.element_bytes, op.transposed[1]

    def readers(lanes: Lanes, descriptor: Value, is_a: bool) -> Iterator[Reader]:
        groups = machine.spread(lanes, op, "a matrix descriptor", descriptor)
        require_same_operands(lowering, op, [some for some, _ in groups], "matrix descriptors", WARPGROUP)
        for some, (bits,) in groups:
            decoded = matrices.decode(op, bits)
            for warp in warps_of(some.mask):
                first = warp % 4 * _ROWS_PER_WARP
                yield warp * WARP, decoded, range(first, first + _ROWS_PER_WARP) if is_a else range(n)

    def build(lanes: Lanes, a: Value, b: Value) -> Iterator[Access]:
        if not a_in_registers:
            yield from matrices.read(op, lanes, list(readers(lanes, a, True)), a_layout, _READ, is_a=True)
        yield from matrices.read(op, lanes, list(readers(lanes, b, False)), b_layout, _READ)

    slots = lowering.read(0 if a_in_registers else op.a), lowering.read(op.b)
    note_product(lowering, lowering.emit(build, *slots, effect=Effect.SYNC, collective=WARPGROUP))
