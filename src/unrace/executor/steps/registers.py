"""Operations that take a thread's registers to its registers. `ir.arithmetic` says what they compute."""

import numpy as np

from unrace.executor.simt.operands import Operands
from unrace.executor.simt.strand import Registers, Step, Strand
from unrace.executor.steps.addressing import WINDOW_SHIFT, WINDOWS
from unrace.executor.stops import Undefined
from unrace.ir import ops
from unrace.ir.arithmetic import lane_function
from unrace.ir.arithmetic.lanes import BOOL, U32, U64, UNSIGNED, LaneFunction, join, read_as, select, split
from unrace.model.targets import RANK_SHIFT

_RANK_FIELD = np.uint64(0xFF << RANK_SHIFT)


def compute(op: ops.Compute, operands: Operands) -> Step:
    if op.operation.name == "selp":
        return _select(op, operands)
    function = lane_function(op.operation) or _address_function(op.operation)
    takes, apply, _ = function
    targets = [operands.target(destination) for destination in op.destinations]
    slots = [operands.slot(*pair) for pair in zip(op.arguments, takes, strict=True)]
    if len(targets) == 1 and len(slots) <= 3 and None not in slots:
        return _direct(function, targets[0], [slot or 0 for slot in slots])
    readers = [operands.reader(*pair) for pair in zip(op.arguments, takes, strict=True)]

    def run(strand: Strand, registers: Registers) -> None:
        results = apply(*[read(registers) for read in readers])
        for target, result in zip(targets, results if len(targets) > 1 else (results,), strict=True):
            registers[target] = result

    return run


def _direct(function: LaneFunction, target: int, slots: list[int]) -> Step:
    """Most steps are these, so each number of operands is written out."""
    apply = function.compute
    (i, j, k), (x, y, z) = (slots * 3)[:3], (function.takes * 3)[:3]

    def unary(strand: Strand, r: Registers) -> None:
        r[target] = apply(read_as(r[i], x))

    def binary(strand: Strand, r: Registers) -> None:
        a, b = r[i], r[j]
        r[target] = apply(a if a.dtype is x else read_as(a, x), b if b.dtype is y else read_as(b, y))

    def ternary(strand: Strand, r: Registers) -> None:
        r[target] = apply(read_as(r[i], x), read_as(r[j], y), read_as(r[k], z))

    return (unary, binary, ternary)[len(slots) - 1]


def _select(op: ops.Compute, operands: Operands) -> Step:
    dtype, target = UNSIGNED[int(op.operation.types[0][1:]) // 8], operands.target(op.destinations[0])
    chosen, other = (operands.as_held(argument, dtype) for argument in op.arguments[:2])
    condition = operands.reader(op.arguments[2], BOOL)

    def run(strand: Strand, registers: Registers) -> None:
        flags = condition(registers)
        count = np.count_nonzero(flags)
        if 0 < count < flags.size:
            registers[target] = select(flags, chosen(registers), other(registers))
        else:
            registers[target] = (chosen if count else other)(registers)

    return run


def move(op: ops.Move, operands: Operands) -> Step:
    targets = [operands.target(destination) for destination in op.destinations]
    whole = BOOL if op.bits == 1 else UNSIGNED[op.bits // 8]
    if len(targets) == len(op.values):
        readers, results = [operands.as_held(value, whole) for value in op.values], None
    elif len(targets) == 1:
        readers = [operands.reader(value, UNSIGNED[whole.itemsize // len(op.values)]) for value in op.values]
        results = lambda *pieces: [join(*pieces)]  # noqa: E731
    else:
        readers = [operands.reader(op.values[0], whole)]
        results = lambda packed: split(packed, len(targets))  # noqa: E731
    (target, *_), (read, *_) = targets, readers

    def copy(strand: Strand, registers: Registers) -> None:
        registers[target] = read(registers)

    def run(strand: Strand, registers: Registers) -> None:
        values = [read(registers) for read in readers]
        for target, value in zip(targets, results(*values) if results else values, strict=True):
            registers[target] = value

    return copy if len(targets) == len(readers) == 1 else run


def opaque(op: ops.Opaque, operands: Operands) -> Step:
    if op.meaning not in ("cache policy", "pending count"):
        raise Undefined("this instruction cannot be executed")
    # A policy is only ever a hint, and an arrival's state has its pending count in the high half.
    state = operands.reader(op.inputs[0] if op.meaning == "pending count" else 0, U64)
    target = operands.target((*op.results, "_")[0])

    def run(strand: Strand, registers: Registers) -> None:
        registers[target] = state(registers) >> 32

    return run


def _address_function(operation: ops.Operation) -> LaneFunction:
    name = operation.name
    if name == "mapa":
        return LaneFunction((U64, U32), lambda at, rank: at & ~_RANK_FIELD | (rank & 0xFF) << RANK_SHIFT)
    if name == "getctarank":
        return LaneFunction((U32,), lambda at: at >> RANK_SHIFT)
    if name not in ("cvta", "isspacep"):
        raise Undefined("it is not known which bits this form of the instruction gives")
    window = WINDOWS[operation.space]
    if name == "isspacep":
        return LaneFunction((U64,), lambda at: at >> WINDOW_SHIFT == window)
    if not window:
        return LaneFunction((U64,), lambda at: at)
    if operation.has("to"):
        return LaneFunction((U32,), lambda at: at)
    return LaneFunction((U32,), lambda at: at | np.uint64(window << WINDOW_SHIFT))
