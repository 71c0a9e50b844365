"""ldmatrix, stmatrix, movmatrix, and wmma's loads and stores (PTX ISA 9.7.14.4 and 9.7.14.5)."""

import numpy as np

from unrace.executor.memory import UNITS
from unrace.executor.simt.operands import Operands
from unrace.executor.simt.strand import Registers, Step, Strand
from unrace.executor.steps.addressing import Accessor, Issuers, Who, gather, locate, only, scatter
from unrace.executor.steps.tensor_cores.matrices import fields
from unrace.executor.steps.tensor_cores.warp_mma import by_warp, new_registers
from unrace.hardware import fragments
from unrace.ir import ops
from unrace.ir.arithmetic.lanes import U8, U16, U32, U64, UNSIGNED, Lanes, split
from unrace.model.threads import WARP

_ROW_BYTES = 16
_PADDED_BITS = {"b4x16_p64": 4, "b6x16_p32": 6}


def matrix_transfer(op: ops.MatrixTransfer, operands: Operands) -> Step:
    accessor = Accessor(operands, ops.StateSpace.SHARED, op.address, _ROW_BYTES, peers=False)
    bits = _PADDED_BITS.get(op.formats[-1])

    def addressers(strand: Strand) -> Who:
        return strand if op.rows == WARP else only(strand, (strand.threads % WARP < op.rows)[None, :])

    def load(strand: Strand, registers: Registers) -> None:
        data = strand.full(gather(accessor.places(addressers(strand), registers)))
        rows = data.view(U8).reshape(-1, WARP, _ROW_BYTES)[:, : op.rows]
        words = fragments.loaded_words(
            fields(rows, bits, "padded") if bits else rows, op.shape, op.transposed
        )
        for target, value in zip(targets, words.reshape(-1, *strand.shape), strict=True):
            registers[target] = value

    def store(strand: Strand, registers: Registers) -> None:
        words = by_warp(strand, [read(registers) for read in readers])
        rows = np.empty((words.shape[1], WARP, _ROW_BYTES), U8)
        rows[:, : op.rows] = fragments.stored_rows(words, op.shape, op.transposed)
        data = rows.view(UNITS[_ROW_BYTES]).reshape(strand.shape)
        scatter(strand.wave, accessor.places(addressers(strand), registers), data)

    targets = [operands.target(register) for register in op.registers]
    readers = [operands.reader(register, U32) for register in op.registers]
    return store if op.writes else load


def transpose(op: ops.Transpose, operands: Operands) -> Step:
    read, target = operands.reader(op.source, U32), operands.target(op.destination)

    def run(strand: Strand, registers: Registers) -> None:
        matrices = by_warp(strand, [read(registers)]).view(U16).reshape(-1, 8, 8)
        registers[target] = matrices.swapaxes(1, 2).copy().view(U32).reshape(strand.shape)

    return run


def fragment_transfer(op: ops.FragmentTransfer, operands: Operands) -> Step:
    """The manual leaves wmma's layout open. Here it is that of mma, repeated to fill the shape."""
    size = max(1, op.element_bits // 8)
    address, stride = operands.reader(op.address, U64), operands.reader(op.stride, U32)
    readers = [operands.reader(register, U64 if size == 8 else U32) for register in op.registers]
    targets = [operands.target(register) for register in op.registers]
    # Operands are held with K last, and accumulators with N last.
    is_flipped = op.row_major == (op.matrix == "b")

    def places(strand: Strand, registers: Registers) -> list:
        start, pitch, active, rows = (
            strand.full(each)[:, ::WARP].reshape(-1, 1, 1)
            for each in (address(registers), stride(registers), strand.own(), strand.column)
        )
        lines = np.arange(op.lines, dtype=U64)[:, None] * (pitch.astype(U64) * op.element_bits // 8)
        addresses = start + lines + np.arange(0, op.length * op.element_bits // 8, size, dtype=U64)
        addresses = np.ascontiguousarray(addresses.swapaxes(1, 2)) if is_flipped else addresses
        return locate(Issuers(strand.wave, rows, active), op.space, addresses, size, peers=False, site=op)

    def load(strand: Strand, registers: Registers) -> None:
        matrix = gather(places(strand, registers))
        if op.matrix == "c":
            values = new_registers(
                list(fragments.accumulator_elements(matrix).reshape(-1, *strand.shape)), op.type
            )
        else:
            values = list(
                fragments.operand_words(matrix.view(UNSIGNED[max(size, 4)])).reshape(-1, *strand.shape)
            )
        for index, target in enumerate(targets):
            registers[target] = values[index % len(values)]

    def store(strand: Strand, registers: Registers) -> None:
        values: list[Lanes] = [read(registers) for read in readers]
        elements = [half for value in values for half in split(value, 2)] if size == 2 else values
        matrix = fragments.accumulator_rows(by_warp(strand, elements), op.shape[0])
        scatter(strand.wave, places(strand, registers), matrix)

    return store if op.writes else load
