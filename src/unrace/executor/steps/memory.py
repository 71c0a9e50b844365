"""Loads and stores (PTX ISA 9.7.9.8 to 9.7.9.13)."""

from collections.abc import Callable

import numpy as np

from unrace.executor.memory import UNITS
from unrace.executor.simt.operands import Operands
from unrace.executor.simt.strand import Registers, Step, Strand
from unrace.executor.steps.addressing import Accessor, Issuers, gather, in_shared, scatter
from unrace.executor.steps.control import polls
from unrace.ir import ops
from unrace.ir.arithmetic.lanes import SIGNED, U32, UNSIGNED, DType, Lanes


def elements_of(data: Lanes, dtype: DType, count: int) -> list[Lanes]:
    if count == 1:
        return [data if data.dtype is dtype else data.view(dtype)]
    elements = np.asarray(data).reshape(-1).view(dtype).reshape(*data.shape, count)
    return [elements[..., index] for index in range(count)] if data.ndim else list(elements)


def packer(operands: Operands, values: ops.Operands, element_bytes: int) -> Callable[[Registers], Lanes]:
    """Reads a vector of registers as one element for each thread."""
    dtype = UNSIGNED[element_bytes]
    readers = [operands.reader(value, dtype) for value in values]
    if len(readers) == 1:
        return readers[0]
    unit = UNITS[element_bytes * len(readers)]

    def pack(registers: Registers) -> Lanes:
        elements = [read(registers) for read in readers]
        packed = np.empty((*np.broadcast(*elements).shape, len(elements)), dtype)
        for index, element in enumerate(elements):
            packed[..., index] = element
        return packed.view(unit)[..., 0]

    return pack


def load(op: ops.Load, operands: Operands) -> Step:
    accessor = Accessor(operands, op.space, op.address, op.size_bytes, peers=op.reaches_peers)
    dtype = (SIGNED if op.type[0] == "s" and op.element_bytes < 8 else UNSIGNED)[op.element_bytes]
    targets, is_poll = [operands.target(destination) for destination in op.destinations], polls(op)

    def run(strand: Strand, registers: Registers) -> None:
        places = accessor.places(strand, registers)
        data = gather(places)
        if is_poll:
            strand.wave.poll(op, places[0].index, data)
        if data.ndim and data.shape[1] == 1 and data.tobytes() == data[0].tobytes() * len(data):
            data = data[0, 0]  # what is computed from it is then computed once
        for target, element in zip(targets, elements_of(data, dtype, op.elements), strict=True):
            registers[target] = element

    return run


def store(op: ops.Store, operands: Operands) -> Step:
    accessor = Accessor(operands, op.space, op.address, op.size_bytes, peers=op.reaches_peers)
    pack = packer(operands, op.values, op.element_bytes)
    return lambda strand, registers: scatter(strand.wave, accessor.places(strand, registers), pack(registers))


def fill(op: ops.Fill, operands: Operands) -> Step:
    address, size = operands.reader(op.address, U32), operands.reader(op.size, U32)

    def run(strand: Strand, registers: Registers) -> None:
        for rows, (start, count) in strand.alike(address(registers), size(registers)):
            addresses = np.arange(start, start + count, 8, dtype=U32)
            if count:
                place = in_shared(Issuers(strand.wave, rows[:, None]), addresses, 8, peers=False)
                scatter(strand.wave, [place], np.uint64(0))

    return run
