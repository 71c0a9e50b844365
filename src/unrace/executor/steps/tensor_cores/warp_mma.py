"""mma and wmma.mma (PTX ISA 9.7.14.3 to 9.7.14.6)."""

from collections.abc import Callable

import numpy as np

from unrace.executor.simt.operands import Operands
from unrace.executor.simt.strand import Registers, Step, Strand
from unrace.executor.steps.tensor_cores.matrices import (
    ELEMENTS_AT_ONCE,
    Packing,
    accumulated,
    expanded,
    numbers,
    scaled,
)
from unrace.executor.stops import Undefined
from unrace.hardware import fragments
from unrace.ir import ops
from unrace.ir.arithmetic.formats import FORMATS
from unrace.ir.arithmetic.lanes import F32, F64, S32, U8, U32, U64, DType, Lanes, join, read_as, split
from unrace.ir.operands import items_of
from unrace.model.threads import WARP

Fragment = Callable[[Strand, Registers], Lanes]
_ACCUMULATORS: dict[str, DType] = {"f32": F32, "f64": F64, "s32": S32}


def by_warp(strand: Strand, values: list[Lanes]) -> Lanes:
    """Registers as one array: by register, warp and lane."""
    stacked = np.empty((len(values), *strand.shape), values[0].dtype)
    for index, value in enumerate(values):
        stacked[index] = value
    return stacked.reshape(len(values), -1, WARP)


def old_elements(values: list[Lanes], type_name: str) -> list[Lanes]:
    """The numbers in an accumulator's registers."""
    if type_name == "f16":
        return [FORMATS["f16"].decode(half) for value in values for half in split(read_as(value, U32), 2)]
    return [read_as(value, _ACCUMULATORS[type_name]) for value in values]


def new_registers(elements: list[Lanes], type_name: str) -> list[Lanes]:
    return list(map(join, elements[::2], elements[1::2])) if type_name == "f16" else elements


def _types(op: ops.WarpMma) -> tuple[str, ...]:
    """D, A, B and C, and then the scales'."""
    return (op.types[0], "f16", "f16", op.types[1]) if len(op.types) == 2 else op.types


def warp_mma(op: ops.WarpMma, operands: Operands) -> Step:
    d_type, a_type, b_type, c_type, *_ = _types(op)
    if op.shape == (8, 8, 4) and a_type == "f16":
        raise Undefined("Volta's mma.m8n8k4 cannot be executed")
    a, b = _fragment(op, operands, "a", a_type), _fragment(op, operands, "b", b_type)
    c = [operands.as_held(register, U64 if c_type == "f64" else U32) for register in op.c]
    targets, saturates = [operands.target(register) for register in op.d], "satfinite" in op.modifiers
    warps = max(1, ELEMENTS_AT_ONCE // (op.shape[0] * op.shape[1]))

    def run(strand: Strand, registers: Registers) -> None:
        left, right = a(strand, registers), b(strand, registers).swapaxes(1, 2)
        if "xor" in op.modifiers:  # a bit differs where it is set in just one
            left, right = np.concatenate([1 - left, left], axis=2), np.concatenate([right, 1 - right], axis=1)
        products = np.empty((op.shape[0] * op.shape[1] // WARP, len(left), WARP), left.dtype)
        for start in range(0, len(left), warps):
            some = np.s_[start : start + warps]
            products[:, some] = fragments.accumulator_elements(left[some] @ right[some])
        products = products.reshape(-1, *strand.shape)
        old = old_elements([read(registers) for read in c], c_type)
        new = [accumulated(*pair, d_type, saturates=saturates) for pair in zip(products, old, strict=True)]
        for target, value in zip(targets, new_registers(new, d_type), strict=True):
            registers[target] = value

    return run


def _fragment(op: ops.WarpMma, operands: Operands, side: str, type_name: str) -> Fragment:
    """An operand's numbers, by warp, row of A or column of B, and K."""
    rows, names = (op.shape[0], op.a) if side == "a" else (op.shape[1], op.b)
    if op.is_wmma and type_name == "f16":
        names = names[: rows // 4]  # the rest repeat these
    word = U64 if type_name == "f64" else U32
    readers = [operands.reader(name, word) for name in names]
    packing: Packing = "bytes" if any(modifier.endswith("f8f6f4") for modifier in op.modifiers) else "dense"
    indices = (
        sparse_indices(operands, op.extras[:2], type_name, len(names)) if op.sparse and side == "a" else None
    )
    scales = _scales(op, operands, side) if "block_scale" in op.modifiers else None

    def compute(strand: Strand, registers: Registers) -> Lanes:
        words = by_warp(strand, [read(registers) for read in readers])
        data = fragments.operand_rows(words, rows)
        if indices:
            data = expanded(data, indices(strand, registers), type_name)
        values = numbers(data, type_name, packing)
        return scaled(values, scales(strand, registers)) if scales else values

    return compute


def sparse_indices(
    operands: Operands, sparsity: ops.Operands, type_name: str, registers_of_a: int
) -> Fragment:
    metadata, selector = operands.reader(sparsity[0], U32), sparsity[1]
    assert isinstance(selector, int)
    is_wide = type_name in ("f16", "bf16", "tf32")
    return lambda strand, registers: fragments.sparse_indices(
        strand.full(metadata(registers)).reshape(-1, WARP), selector, registers_of_a, is_wide=is_wide
    )


def _scales(op: ops.WarpMma, operands: Operands, side: str) -> Fragment:
    data, selectors = op.extras[-4:-2] if side == "a" else op.extras[-2:]
    readers = [operands.reader(each, U32) for each in (data, *items_of(selectors))]
    stated = next((int(each[-2]) for each in op.modifiers if each.startswith("scale_vec")), None)
    count = stated or (1 if "kind::mxf8f6f4" in op.modifiers else 2)

    def scales(strand: Strand, registers: Registers) -> Lanes:
        words, byte, thread = by_warp(strand, [read(registers) for read in readers])
        lanes = fragments.scale_lanes(thread[:, :1] & 3, is_a=side == "a")
        chosen = np.take_along_axis(words, lanes % WARP, axis=1) >> 8 * (byte[:, :1] & 3)
        return FORMATS[op.types[4]].decode(chosen[..., None].view(U8)[..., :count])

    return scales
