"""Atomics and reductions (PTX ISA 9.7.13.5 and 9.7.13.6). Threads that meet at an address go in
thread order.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from unrace.executor.memory import UNITS
from unrace.executor.simt.operands import Operands
from unrace.executor.simt.strand import Registers, Step, Strand
from unrace.executor.simt.wave import Wave
from unrace.executor.steps.addressing import Accessor, Place, flattened
from unrace.executor.steps.memory import elements_of, packer
from unrace.ir import ops
from unrace.ir.arithmetic import lane_function
from unrace.ir.arithmetic.formats import SINGLE
from unrace.ir.arithmetic.lanes import F32, UNSIGNED, Lanes, read_as

_BY_BITS: dict[str, Callable[..., Lanes]] = {
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


class Update:
    """Applies `name` to cells of any size, each a vector of values of the type."""

    def __init__(self, name: str, type_name: str, element_bytes: int, *, flushes: bool) -> None:
        self.name, self.type_name, self.dtype, self.flushes = (
            name,
            type_name,
            UNSIGNED[element_bytes],
            flushes,
        )
        self._combine = _BY_BITS.get(name) or _combination(name, type_name, flushes and type_name == "f32")

    def apply(self, wave: Wave, place: Place, *values: Lanes, wants_old: bool = False) -> Lanes:
        """Gives what each access found, if that is wanted."""
        index, *values_in_order = flattened(place, *values)
        cells = place.cells
        wave.grid.before_writing(place.region, cells, index)
        if len(index) < 2 or (index[1:] > index[:-1]).all():
            return self._once(cells, index, values_in_order)
        if (
            self.name == "add"
            and self.type_name == "f32"
            and not wants_old
            and self._sum(cells, index, values_in_order[0])
        ):
            return None
        order = np.argsort(index, kind="stable")
        is_first = np.diff(index[order], prepend=-1) != 0
        firsts = np.flatnonzero(is_first)[np.cumsum(is_first) - 1]
        old = np.empty(len(index), cells.dtype)
        if self.name == "add" and self.type_name[0] in "su" and cells.dtype is self.dtype:
            terms = values_in_order[0][order]
            before = np.cumsum(terms, dtype=cells.dtype) - terms
            old[order] = cells[index[order]] + (before - before[firsts])
            np.add.at(cells, index, values_in_order[0])
            return old
        turn = np.arange(len(index)) - firsts
        for those in np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1]):
            old[those] = self._once(cells, index[those], [each[those] for each in values_in_order])
        return old

    def _once(self, cells: Lanes, index: Lanes, values: list[Lanes]) -> Lanes:
        old = cells[index]
        dtype = cells.dtype if self.name in ("exch", "cas") else self.dtype
        new = self._combine(*(np.ascontiguousarray(each).view(dtype) for each in (old, *values)))
        cells[index] = np.ascontiguousarray(read_as(new, dtype) if new.dtype != dtype else new).view(
            cells.dtype
        )
        return old

    def _sum(self, cells: Lanes, index: Lanes, terms: Lanes) -> bool:
        """All at once, unless a value is so small that a subnormal could arise on the way."""
        numbers, terms = cells.view(F32).reshape(len(cells), -1), np.ascontiguousarray(terms).view(F32)
        for each in (terms, numbers[index]):
            if np.count_nonzero((each != 0) & ~(np.abs(each) > 2.0 ** (SINGLE.least_exponent + 24))):
                return False
        for lane, column in enumerate(terms.reshape(len(index), -1).T):
            np.add.at(numbers[:, lane], index, column)
        return True


@cache
def _combination(name: str, type_name: str, flushes: bool) -> Callable[..., Lanes]:
    function = lane_function(ops.Operation(name, (type_name,), ("ftz",) if flushes else ()))
    assert function
    return lambda old, value: function.compute(*map(read_as, (old, value), function.takes))


def atomic(op: ops.Atomic, operands: Operands) -> Step:
    accessor = Accessor(operands, op.space, op.address, op.size_bytes, peers=op.reaches_peers)
    update = Update(op.update, op.type, op.element_bytes, flushes=op.space is not ops.StateSpace.SHARED)
    vectors = [op.values[first : first + op.elements] for first in range(0, len(op.values), op.elements)]
    packers = [packer(operands, vector, op.element_bytes) for vector in vectors]
    targets = [operands.target(destination) for destination in op.destinations] if operands.wanted else []

    def run(strand: Strand, registers: Registers) -> None:
        values, found = [pack(registers) for pack in packers], np.zeros(strand.shape, UNITS[op.size_bytes])
        for place in (places := accessor.places(strand, registers)):
            old = update.apply(
                strand.wave, place._replace(index=strand.full(place.index)), *values, wants_old=bool(targets)
            )
            if targets:
                found[strand.full(np.True_ if place.mask is None else place.mask)] = old
        if targets:
            strand.wave.poll(op, places[0].index, found)
            for target, element in zip(targets, elements_of(found, update.dtype, op.elements), strict=True):
                registers[target] = element

    return run
