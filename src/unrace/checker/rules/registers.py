"""Instructions that compute a register from other registers.

Rule: integer, logic, comparison and conversion instructions give the bits that PTX ISA 9.7.1 to 9.7.9 define.
A result is unknown if an operand is, or if it ends a long chain of float arithmetic. Nothing is missed: an
unknown value that matters is reported where it is used.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from unrace.checker.arguments import WINDOW_SHIFT, WINDOWS
from unrace.checker.outcomes import Undecided
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.segments import LANES
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.special_registers import is_special
from unrace.checker.values import (
    MASK64,
    Action,
    Memo,
    Sameness,
    Source,
    Unknown,
    Value,
    Varying,
    unknown_from,
)
from unrace.ir import integers as arithmetic
from unrace.ir.floats import float_comparison, float_operation
from unrace.ir.integers import INTEGER_BITS, LOGIC, Function, mask_of
from unrace.ir.operands import CARRY, Address, Operand, Vector, items_of
from unrace.ir.ops import Op
from unrace.ir.pointers import space_of
from unrace.ir.program import Program
from unrace.isa.ptx.declarations import type_bytes
from unrace.model.targets import RANK_SHIFT

# Float arithmetic is followed only where it is this short; longer chains are the matrix data itself.
_MAX_FLOAT_STEPS = 24
_MAKES_DATA = ("mma", "wmma", "wgmma", "tcgen05", "ldmatrix", "movmatrix", "tex", "tld4", "suld", "multimem")
_ADDRESS_BITS = mask_of(WINDOW_SHIFT)
_RANK_FIELD = 0xFF << RANK_SHIFT


def lower_value(lowering: Lowering, instruction: Op) -> None:
    name, pool = instruction.parts[0], lowering.pool
    if name == "mov":
        _lower_move(lowering, instruction)
    elif name == "selp":
        chosen, other, condition = map(lowering.read, instruction.operands[1:])
        table = pool.memo("select", lambda: lowering.select)
        lowering.define(instruction.operands[0], table, LANES, condition, chosen, other)
    elif instruction.opcode == "not.pred":
        table = pool.memo("not.pred", lambda: lowering.negate)
        lowering.define(instruction.operands[0], table, _flag(lowering, instruction.operands[1]))
    elif instruction.parts[-1] == "pred" and name in LOGIC:
        flags = (_flag(lowering, operand) for operand in instruction.operands[1:])
        lowering.define(instruction.operands[0], _logic(lowering, name), LANES, *flags)
    elif name in ("addc", "subc", "madc") or "cc" in instruction.parts:
        _lower_with_carry(lowering, instruction)
    elif name in _MAKES_DATA:
        lower_opaque(lowering, instruction)
    elif name == "setp":
        _lower_comparison(lowering, instruction)
    elif function := _address_operation(instruction) or arithmetic.integer_operation(instruction.opcode):
        _lower_function(lowering, instruction, function)
    elif not _is_short(lowering.program, instruction):
        lower_opaque(lowering, instruction)
    else:
        _lower_function(lowering, instruction, float_operation(instruction.opcode))


def lower_opaque(lowering: Lowering, instruction: Op, description: str = "") -> None:
    """The result is new unknown data each time; the operands stay out of the slice."""
    source = Source(description or f"the result of {instruction.opcode}", instruction)
    table = Action(lambda _: source.unknown(Sameness.NONE))
    for register in instruction.results:
        lowering.define(register, table, LANES)


def lower_undecided(lowering: Lowering, reason: str) -> None:
    instruction = lowering.instruction

    def give_up(*_: object) -> Any:
        raise Undecided(instruction, reason)

    lowering.emit(give_up, effect=Effect.SYNC)


def is_cheap(program: Program, operand: Operand, limit: int = 256) -> bool:
    """Whether a value comes from parameters and thread numbers by a little integer arithmetic."""

    def allowed(writer: Op) -> bool:
        name = writer.parts[0]
        if name == "ld":
            return space_of(writer) == "param"
        return name in ("mov", "selp", "cvta", "mapa", "shfl") or bool(
            writer.parts[-1] in INTEGER_BITS
            and (name == "setp" or arithmetic.integer_operation(writer.opcode))
        )

    return _cone_passes(
        program, [item for item in items_of(operand) if isinstance(item, str)], limit, allowed
    )


def _is_short(program: Program, instruction: Op) -> bool:
    return not any(
        isinstance(operand, Address | Vector) for operand in instruction.operands
    ) and _cone_passes(
        program, instruction.sources, _MAX_FLOAT_STEPS, lambda writer: writer.parts[0] not in _MAKES_DATA
    )


def _cone_passes(program: Program, registers: list[str], limit: int, allowed: Callable[[Op], bool]) -> bool:
    seen: set[str] = set()
    while registers:
        register = registers.pop()
        if register in seen:
            continue
        seen.add(register)
        for position in program.writers.get(register, ()):
            writer = program.body[position]
            if len(seen) > limit or not allowed(writer):
                return False
            registers += [] if writer.parts[0] == "ld" else writer.sources
    return True


def _lower_function(lowering: Lowering, instruction: Op, function: Function | None) -> None:
    pool, operands = lowering.pool, instruction.operands[1:]
    packs = instruction.parts[0] in ("prmt", "bfi")
    slots = [_padding(lowering, operand) if packs else _value(lowering, operand) for operand in operands]
    if function is None:
        source = Source(f"the result of {instruction.opcode}", instruction).unknown(Sameness.CTA)
        table = Memo(lambda *values: unknown_from([source, *values]))
    else:
        if lowering.first_time((instruction.opcode, len(slots))):
            function(*[1] * len(slots))  # raises if the operands do not fit
        table = pool.memo(instruction.opcode, lambda: partial(pool.apply, function))
    lowering.define(items_of(instruction.operands[0])[0], table, *slots)


def _lower_with_carry(lowering: Lowering, instruction: Op) -> None:
    pool, takes_carry = lowering.pool, instruction.parts[0].endswith("c")
    table = pool.memo(
        instruction.opcode, lambda: partial(pool.apply, arithmetic.with_carry(instruction.opcode))
    )
    slots = [lowering.read(operand) for operand in (*instruction.operands[1:], CARRY if takes_carry else 0)]
    results = [lowering.compute(table, *slots, lowering.read(part)) for part in (0, 1)]
    for register, result in zip(instruction.results, results, strict=False):
        lowering.define(register, pool.memo("mov", lambda: lambda value: value), result)


def _value(lowering: Lowering, operand: Operand) -> int:
    if not isinstance(operand, Address):
        return lowering.read(operand)
    add = lowering.pool.memo("add.s64", lambda: partial(lowering.pool.apply, lambda a, b: (a + b) & MASK64))
    return lowering.compute(add, lowering.read(operand.base), lowering.read(operand.offset))


def _flag(lowering: Lowering, operand: Operand) -> int:
    return lowering.read(operand & 1 if isinstance(operand, int) else operand)


def _padding(lowering: Lowering, operand: Operand) -> int:
    """Compilers fill the unused part of a packed value from a register that they never write."""
    program = lowering.program
    unset = isinstance(operand, str) and operand not in program.writers and operand not in program.variables
    return lowering.read(0 if unset and not is_special(str(operand)) else operand)


def _lower_move(lowering: Lowering, instruction: Op) -> None:
    pool, (target, source) = lowering.pool, instruction.operands
    bits = 1 if instruction.parts[-1] == "pred" else 8 * type_bytes(instruction.parts[-1])
    if isinstance(target, Vector) == isinstance(source, Vector):
        for register, item in zip(items_of(target), items_of(source), strict=True):
            slot = _value(lowering, item & mask_of(bits) if isinstance(item, int) else item)
            lowering.define(register, pool.memo("mov", lambda: lambda value: value), slot)
        return
    parts = items_of(target if isinstance(target, Vector) else source)
    width, mask = bits // len(parts), mask_of(bits // len(parts))

    def pack(*pieces: Any) -> Any:
        return sum((piece & mask) << index * width for index, piece in enumerate(pieces))

    if isinstance(source, Vector):
        table = pool.memo(("pack", width), lambda: partial(pool.apply, pack))
        lowering.define(target, table, *(_padding(lowering, part) for part in parts))
        return
    table = pool.memo(
        ("unpack", width), lambda: partial(pool.apply, lambda value, shift: value >> shift & mask)
    )
    for index, part in enumerate(parts):
        lowering.define(part, table, lowering.read(source), lowering.read(index * width))


def _lower_comparison(lowering: Lowering, instruction: Op) -> None:
    pool, parts = lowering.pool, instruction.parts
    if parts[-1] in INTEGER_BITS:
        compare: Function | None = arithmetic.comparison(parts[1], parts[-1])
    else:
        compare = float_comparison(parts[1], parts[-1]) if _is_short(lowering.program, instruction) else None
    if compare is None:
        lower_opaque(lowering, instruction, "a comparison of floats")
        return
    table = pool.memo(("setp", parts[1], parts[-1]), lambda: partial(pool.apply, compare))
    slots = [lowering.read(operand) for operand in instruction.operands[1:3]]
    targets = items_of(instruction.operands[0])
    if len(targets) == 1 and parts[2] not in LOGIC:
        lowering.define(targets[0], table, *slots)
        return
    holds = lowering.compute(table, *slots)
    fails = lowering.compute(pool.memo("not.pred", lambda: lowering.negate), holds)
    combine = _logic(lowering, parts[2] if parts[2] in LOGIC else "and")
    third = lowering.compute(
        _logic(lowering, "and"), LANES, _flag(lowering, (*instruction.operands, 1)[3]), lowering.read(1)
    )
    for target, flag in zip(targets, (holds, fails), strict=False):
        lowering.define(target, combine, LANES, flag, third)


def _logic(lowering: Lowering, name: str) -> Memo:
    """Keeps what is known of a predicate when it is combined with an unknown one."""
    operation, machine, pool = LOGIC[name], lowering.machine, lowering.pool

    def combine(lanes: Lanes, first: Value, second: Value) -> Value:
        if isinstance(first, Varying) and isinstance(second, Varying) and first.by_thread != second.by_thread:
            # Sorting the clusters now is far cheaper than a flag for each thread of each.
            first, second = (
                flag if flag.by_thread else machine.agree[flag, lanes] for flag in (first, second)
            )
        if name == "xor" or not (isinstance(first, Unknown) or isinstance(second, Unknown)):
            return pool.apply(operation, first, second)
        for known, other in ((first, second), (second, first)):
            if isinstance(known, int):
                return other if known == (name == "and") else known
        low, high = (
            pool.apply(operation, *(getattr(flag, bound, flag) for flag in (first, second)))
            for bound in ("at_least", "at_most")
        )
        assert not isinstance(low, Unknown) and not isinstance(high, Unknown)
        unknown = unknown_from([flag for flag in (first, second) if isinstance(flag, Unknown)])
        sameness = unknown_from([first, second]).sameness
        return Unknown(unknown.sources, sameness, low, high)

    return machine.shared_memo(name + ".pred", combine)


def _address_operation(instruction: Op) -> Function | None:
    name = instruction.parts[0]
    if name == "mapa":
        return lambda address, rank: address & (MASK64 ^ _RANK_FIELD) | (rank & 0xFF) << RANK_SHIFT
    if name == "getctarank":
        return lambda address: address >> RANK_SHIFT & 0xFF
    if name not in ("cvta", "isspacep"):
        return None
    window = WINDOWS[space_of(instruction)]
    if name == "isspacep":
        return lambda address: arithmetic.as_bits(address >> WINDOW_SHIFT == window)
    if not window:
        return lambda address: address
    if "to" in instruction.parts:
        return lambda address: address & _ADDRESS_BITS
    return lambda address: address & 0xFFFFFFFF | window << WINDOW_SHIFT
