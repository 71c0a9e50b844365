"""Hopper's warpgroup MMA: the shared memory that it reads, and its groups."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from unrace.checker.outcomes import Undecided
from unrace.checker.rules.asynchronous.copies import lower_commit, lower_group_wait
from unrace.checker.rules.asynchronous.tiles import lower_product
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

    def decode(self, instruction: Op, bits: int) -> Descriptor:
        try:
            return decode(bits, tcgen05=instruction.parts[0] == "tcgen05")
        except Unsupported as problem:
            raise Undecided(instruction, str(problem)) from None

    def read(
        self,
        instruction: Op,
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
            raise Undecided(instruction, str(problem)) from None
        return self.shared.pieces(
            instruction, lanes, pattern, origin + base, kind, align=CHUNK_BYTES, owner=owner
        )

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


def lower_wgmma(lowering: Lowering, instruction: Op) -> None:
    name, machine = instruction.parts[1], lowering.machine
    if name == "fence":
        lowering.emit(lambda lanes: [machine.event(Meet, instruction, lanes)], meets=not instruction.guard)
    elif machine.sees_global:
        return
    elif name == "commit_group":
        lower_commit(lowering, (Done.MMA_GROUP,), WARPGROUP)
    elif name == "wait_group":
        lower_group_wait(lowering, (Done.MMA_GROUP,), WARPGROUP)
    else:
        _lower_product(lowering, instruction)


def _lower_product(lowering: Lowering, instruction: Op) -> None:
    """Each warp reads its own 16 rows of A, and all of B."""
    machine, operands, parts = lowering.machine, instruction.operands, instruction.parts
    matrices = machine.unit(Operands)
    n = int(next(filter(None, (re.fullmatch(r"m64n(\d+)k\d+", part) for part in parts)))[1])
    element_bytes = 2 if "f16" in parts[-1] else 4 if parts[-1] == "tf32" else 1
    a_in_registers = isinstance(operands[1], Vector)
    a_transposed, b_transposed = (
        (bool(operands[-2]), bool(operands[-1])) if element_bytes == 2 else (False, False)
    )
    a_layout, b_layout = (
        (32, element_bytes, a_transposed),
        (64 if "sp" in parts else 32, element_bytes, b_transposed),
    )

    def readers(lanes: Lanes, descriptor: Value, is_a: bool) -> Iterator[Reader]:
        for some, (bits,) in machine.spread(lanes, instruction, "a matrix descriptor", descriptor):
            decoded = matrices.decode(instruction, bits)
            for warp in warps_of(some.mask):
                first = warp % 4 * _ROWS_PER_WARP
                yield warp * WARP, decoded, range(first, first + _ROWS_PER_WARP) if is_a else range(n)

    def build(lanes: Lanes, a: Value, b: Value) -> Iterator[Access]:
        if not a_in_registers:
            yield from matrices.read(
                instruction, lanes, list(readers(lanes, a, True)), a_layout, _READ, is_a=True
            )
        yield from matrices.read(instruction, lanes, list(readers(lanes, b, False)), b_layout, _READ)

    slots = lowering.read(0 if a_in_registers else operands[1]), lowering.read(operands[2])
    lower_product(lowering, lowering.emit(build, *slots, effect=Effect.SYNC, collective=WARPGROUP))
