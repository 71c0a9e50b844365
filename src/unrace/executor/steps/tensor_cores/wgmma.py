"""wgmma (PTX ISA 9.7.15). A chain of instructions on one accumulator is one product with a longer K."""

from collections.abc import Iterator

import numpy as np

from unrace.executor.simt.operands import Operands
from unrace.executor.simt.strand import Registers, Step, Strand
from unrace.executor.steps.control import sides
from unrace.executor.steps.tensor_cores.matrices import (
    ELEMENTS_AT_ONCE,
    SharedOperand,
    accumulated,
    expanded,
    numbers,
)
from unrace.executor.steps.tensor_cores.warp_mma import by_warp, new_registers, old_elements, sparse_indices
from unrace.executor.stops import Fault
from unrace.hardware import fragments
from unrace.ir import ops
from unrace.ir.arithmetic.lanes import BOOL, F32, F64, U32, U64, Lanes
from unrace.ir.operands import Vector
from unrace.model.threads import WARP, WARPGROUP

_ROWS, _K_BYTES = 64, 32
_ROWS_PER_WARP = _ROWS * WARP // WARPGROUP


class _Link:
    def __init__(self, op: ops.WarpgroupMma, operands: Operands) -> None:
        self.op, self.accumulates = op, operands.reader(op.accumulates, BOOL)
        self.b = operands.reader(op.b, U64)
        self.a = None if isinstance(op.a, Vector) else operands.reader(op.a, U64)
        self.a_registers = (
            [operands.reader(each, U32) for each in op.a.items] if isinstance(op.a, Vector) else []
        )
        self.indices = sparse_indices(operands, op.sparsity, op.types[1], 4) if op.sparsity else None
        self.negates = (op.signs or (1, 1)).count(1) == 1
        self.form = bool(self.a), op.transposed, self.negates, op.sparsity


def chain(members: list[ops.WarpgroupMma], operands: Operands) -> Step:
    links, first = [_Link(op, operands) for op in members], members[0]
    d_type, slots = first.types[0], [operands.target(register) for register in first.accumulator]
    saturates = "satfinite" in first.modifiers

    def run(strand: Strand, registers: Registers) -> None:
        for joined, accumulates in _runs(strand, registers, links):
            products = list(_product(strand, registers, joined).swapaxes(0, 1))
            keeps_some, drops_some = sides(strand, accumulates)
            old: list[Lanes] = (
                old_elements([registers[slot] for slot in slots], d_type)
                if keeps_some
                else [None] * len(products)
            )
            old = [np.where(accumulates, each, 0) for each in old] if keeps_some and drops_some else old
            new = [
                accumulated(*pair, d_type, saturates=saturates) for pair in zip(products, old, strict=True)
            ]
            for slot, value in zip(slots, new_registers(new, d_type), strict=True):
                registers[slot] = value

    return run


def _runs(strand: Strand, registers: Registers, links: list[_Link]) -> Iterator[tuple[list[_Link], Lanes]]:
    """The links that can be joined, and whether the first of them adds to the accumulator."""
    joined, accumulates = links[:1], links[0].accumulates(registers)
    for link in links[1:]:
        flags = link.accumulates(registers)
        if link.form != joined[0].form or link.indices or sides(strand, flags)[1]:
            yield joined, accumulates
            joined, accumulates = [], flags
        joined.append(link)
    yield joined, accumulates


def _product(strand: Strand, registers: Registers, links: list[_Link]) -> Lanes:
    """By CTA, accumulator element and thread."""
    first, op = links[0], links[0].op
    n, (d_type, a_type, b_type) = op.shape[1], op.types
    shared_a = SharedOperand(_ROWS, _K_BYTES, op.element_bytes, op.transposed[0], tcgen05=False)
    shared_b = SharedOperand(
        n, _K_BYTES << bool(op.sparsity), op.element_bytes, op.transposed[1], tcgen05=False
    )
    descriptors = [link.b(registers) for link in links] + [link.a(registers) for link in links if link.a]
    held = None if first.a else _rows_in_registers(strand, registers, links)
    indices = first.indices and first.indices(strand, registers).reshape(
        strand.shape[0], strand.shape[1] // 2, -1
    )
    result = np.empty((strand.shape[0], n // 2, strand.shape[1]), F64 if d_type == "s32" else F32)
    for rows, warpgroups in _batches(strand, descriptors, max(1, ELEMENTS_AT_ONCE // (n * _ROWS))):
        ctas, known = strand.rows[rows], {}
        for column, values in warpgroups:
            of_b, of_a = values[: len(links)], values[len(links) :]
            if of_b not in known:
                known[of_b] = shared_b.numbers(shared_b.read(strand.wave, ctas, of_b), b_type)
            own = rows, np.s_[column // 2 : column // 2 + _ROWS]
            data = shared_a.read(strand.wave, ctas, of_a) if held is None else held[own]
            if indices is not None:
                data = data.view(f"u{op.element_bytes}").swapaxes(1, 2).copy() if op.transposed[0] else data
                a = numbers(expanded(data, indices[own], a_type), a_type)
            else:
                a = shared_a.numbers(data, a_type)
            product = (-a if first.negates else a) @ known[of_b].swapaxes(1, 2)
            result[rows, :, column : column + WARPGROUP] = fragments.warpgroup_elements(product)
    return result


def _rows_in_registers(strand: Strand, registers: Registers, links: list[_Link]) -> Lanes:
    """A's words by CTA, row and K. Each warp has 16 rows."""
    words = by_warp(strand, [read(registers) for link in links for read in link.a_registers])
    return fragments.operand_rows(words, _ROWS_PER_WARP).reshape(strand.shape[0], strand.shape[1] // 2, -1)


def _batches(
    strand: Strand, descriptors: list[Lanes], most: int
) -> Iterator[tuple[Lanes, list[tuple[int, tuple[int, ...]]]]]:
    """Rows of the strand that have the same descriptors, with each warpgroup's first column and
    descriptors.
    """
    own, threads = strand.own(), strand.threads
    columns = np.flatnonzero(threads[: len(threads) - WARPGROUP + 1] % WARPGROUP == 0)
    columns = columns[threads[columns + WARPGROUP - 1] == threads[columns] + WARPGROUP - 1]
    active = own[:, columns]
    if np.count_nonzero(own) != WARPGROUP * np.count_nonzero(active):
        raise Fault("only a part of a warpgroup runs this instruction")
    table = np.empty((*active.shape, len(descriptors)), U64)
    for index, each in enumerate(descriptors):
        table[:, :, index] = each[:, columns] if each.ndim and each.shape[1] > 1 else each
    table &= np.uint64(0xC00E3FFF3FFF3FFF) * active[:, :, None]  # only the fields, which CTAs have in common
    left = np.flatnonzero(active.any(axis=1))
    while left.size:
        same = (table[left] == table[left[0]]).all(axis=(1, 2))
        values = zip(columns.tolist(), map(tuple, table[left[0]].tolist()), active[left[0]], strict=True)
        warpgroups = [(column, each) for column, each, runs in values if runs]
        for start in range(0, np.count_nonzero(same), most):
            rows = left[same][start : start + most]
            yield (np.s_[rows[0] : rows[-1] + 1] if rows[-1] - rows[0] + 1 == len(rows) else rows), warpgroups
        left = left[~same]
