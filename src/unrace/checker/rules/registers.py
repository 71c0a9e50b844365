"""Instructions that compute a register from other registers.

Rule: integer, logic, comparison and conversion instructions give the bits that PTX ISA 9.7.1 to 9.7.9 define.
A result is unknown if an operand is, or if it ends a long chain of float arithmetic. Nothing is missed: an
unknown value that matters is reported where it is used.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from unrace.checker.arguments import WINDOW_SHIFT, WINDOWS
from unrace.checker.bounds.formulas import recording
from unrace.checker.outcomes import Undecided
from unrace.checker.rules.functions import (
    carry_function,
    comparison_function,
    float_function,
    integer_function,
)
from unrace.checker.rules.tiled_arithmetic import applied, joining_words, splitting_words
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.segments import LANES
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.special_registers import is_special
from unrace.checker.values import (
    MASK64,
    Action,
    Memo,
    Pool,
    Sameness,
    Source,
    Unknown,
    Value,
    unknown_from,
    with_formula,
)
from unrace.ir import integers as arithmetic
from unrace.ir import ops
from unrace.ir.arithmetic.comparisons import LOGIC
from unrace.ir.integers import INTEGER_BITS, Function, mask_of
from unrace.ir.operands import Address, Operand, Vector, items_of
from unrace.ir.ops import Op
from unrace.ir.program import Program
from unrace.model.targets import RANK_SHIFT

# Float arithmetic is followed only where it is this short; longer chains are the matrix data itself.
_MAX_FLOAT_STEPS = 24
_MAKES_DATA = (
    ops.WarpMma,
    ops.WaveMma,
    ops.WaveTranspose,
    ops.WarpgroupMma,
    ops.TensorTransfer,
    ops.MatrixTransfer,
    ops.FragmentTransfer,
    ops.Transpose,
    ops.Opaque,
)
_TAKE_CARRY = ("addc", "subc", "madc")
# How many of the operands supply bits. The others say where those go.
_MOVES_BITS = {"and": 2, "or": 2, "shl": 1, "shr": 1, "cvt": 1, "bfe": 1, "bfi": 2, "prmt": 2}
_FIELD = ops.Operation("bfe", ("u64",), arity=3)
_ADDRESS_BITS = mask_of(WINDOW_SHIFT)
_RANK_FIELD = 0xFF << RANK_SHIFT


def lower_value(lowering: Lowering, op: Op) -> None:
    if isinstance(op, ops.Move):
        _lower_move(lowering, op)
    elif isinstance(op, ops.Compute):
        _lower_computation(lowering, op)
    else:
        lower_opaque(lowering, op)


def _lower_computation(lowering: Lowering, op: ops.Compute) -> None:
    operation, pool, target = op.operation, lowering.pool, op.destinations[0]
    name, is_logic = operation.name, operation.types == ("pred",)
    if name == "selp":
        chosen, other, condition = map(lowering.read, op.arguments)
        lowering.define(target, pool.memo("select", lambda: lowering.select), LANES, condition, chosen, other)
    elif is_logic and name == "not":
        lowering.define(
            target, pool.memo("not.pred", lambda: lowering.negate), _flag(lowering, op.arguments[0])
        )
    elif is_logic and name in LOGIC:
        flags = (_flag(lowering, operand) for operand in op.arguments)
        lowering.define(target, _logic(lowering, name), LANES, *flags)
    elif name in _TAKE_CARRY or "cc" in operation.modifiers:
        _lower_with_carry(lowering, op)
    elif name == "setp":
        _lower_comparison(lowering, op)
    elif function := _address_function(operation) or integer_function(operation):
        _lower_function(lowering, op, function)
    elif _is_short(lowering.program, op):
        _lower_function(lowering, op, float_function(operation))
    else:
        lower_opaque(lowering, op)


def lower_opaque(lowering: Lowering, op: Op, description: str = "") -> None:
    """The result is new unknown data each time; the operands stay out of the slice."""
    source = Source(description or f"the result of {op.opcode}", op)
    table = Action(lambda _: source.unknown(Sameness.NONE))
    for register in op.results:
        lowering.define(register, table, LANES)


def lower_undecided(lowering: Lowering, reason: str) -> None:
    op = lowering.program.body[lowering.position]

    def give_up(*_: object) -> Any:
        raise Undecided(op, reason)

    lowering.emit(give_up, effect=Effect.SYNC)


def is_cheap(program: Program, operand: Operand, limit: int = 256) -> bool:
    """Whether a value comes from parameters and thread numbers by a little integer arithmetic."""
    registers = [item for item in items_of(operand) if isinstance(item, str)]
    return _cone_passes(program, registers, limit, _is_index_arithmetic)


def needs_no_data(program: Program, operand: Operand, limit: int = 256) -> bool:
    """The same, where the arithmetic may be on floats too."""
    registers = [item for item in items_of(operand) if isinstance(item, str)]
    return _cone_passes(
        program,
        registers,
        limit,
        lambda op: isinstance(op, ops.Compute) or _is_index_arithmetic(op),
        whole=True,
    )


def _is_index_arithmetic(op: Op) -> bool:
    match op:
        case (
            ops.Load(space=ops.StateSpace.PARAM)
            | ops.Move()
            | ops.Exchange(kind="shuffle")
            | ops.LaneRead()
            | ops.Ballot()
        ):
            return True
        case ops.Compute(ops.Operation("selp" | "cvta" | "mapa")):
            return True
        case ops.Compute(operation) if operation.types and operation.types[-1] in INTEGER_BITS:
            return operation.name == "setp" or integer_function(operation) is not None
    return False


def _is_short(program: Program, op: ops.Compute) -> bool:
    is_scalar = len(op.destinations) == 1 and not any(isinstance(a, Address | Vector) for a in op.arguments)
    sources = [] if _starts_floats(op) else op.sources
    return is_scalar and _cone_passes(
        program, sources, _MAX_FLOAT_STEPS, lambda writer: not isinstance(writer, _MAKES_DATA)
    )


def _starts_floats(op: Op) -> bool:
    """AMD code divides integers by way of floats, however long it took to compute them."""
    return isinstance(op, ops.Compute) and op.operation[:2] in (
        ("cvt", ("f32", "u32")),
        ("cvt", ("f32", "s32")),
    )


def _cone_passes(
    program: Program, registers: list[str], limit: int, allowed: Callable[[Op], bool], *, whole: bool = False
) -> bool:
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
            is_leaf = isinstance(writer, ops.Load) or (_starts_floats(writer) and not whole)
            registers += [] if is_leaf else writer.sources
    return True


def _lower_function(lowering: Lowering, op: ops.Compute, function: Function | None) -> None:
    pool, packs = lowering.pool, op.operation.name in ("prmt", "bfi")
    slots = [_padding(lowering, operand) if packs else _value(lowering, operand) for operand in op.arguments]
    if function is None:
        source = Source(f"the result of {op.opcode}", op).unknown(Sameness.CTA)
        table = Memo(lambda *values: unknown_from([source, *values]))
    else:
        if lowering.first_time((op.operation, len(slots))):
            function(*[1] * len(slots))  # raises if the operands do not fit
        table = pool.memo(
            op.operation, lambda: _keeping_bits(pool, op.operation, applied(pool, op.operation, function))
        )
    lowering.define(op.destinations[0], table, *slots)


def _keeping_bits(
    pool: Pool, operation: ops.Operation, compute: Callable[..., Value]
) -> Callable[..., Value]:
    recorded, data = recording(operation, compute), _MOVES_BITS.get(operation.name, 0)
    if (
        not (pool.follows_bits and data)
        or operation.modifiers
        or not set(operation.types) <= INTEGER_BITS.keys()
    ):
        return recorded

    def keep(*operands: Value) -> Value:
        result = recorded(*operands)
        is_steered = any(isinstance(each, Unknown) for each in operands[data:])
        return result if is_steered else pool.with_bits(result, compute, *operands)

    return keep


def _lower_with_carry(lowering: Lowering, op: ops.Compute) -> None:
    pool = lowering.pool
    table = pool.memo(op.operation, lambda: partial(pool.apply, carry_function(op.operation)))
    slots = [lowering.read(operand) for operand in op.arguments]
    results = [lowering.compute(table, *slots, lowering.read(part)) for part in (0, 1)]
    for register, result in zip(op.results, results, strict=False):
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


def _lower_move(lowering: Lowering, op: ops.Move) -> None:
    pool = lowering.pool
    if len(op.destinations) == len(op.values):
        for register, item in zip(op.destinations, op.values, strict=True):
            slot = _value(lowering, item & mask_of(op.bits) if isinstance(item, int) else item)
            lowering.define(register, pool.memo("mov", lambda: lambda value: value), slot)
        return
    width = op.bits // max(len(op.destinations), len(op.values))
    mask = mask_of(width)

    def pack(*pieces: Any) -> Any:
        return sum((piece & mask) << index * width for index, piece in enumerate(pieces))

    join, field = (partial(pool.select_bits, each) for each in (pack, lambda bits, at, _: bits >> at & mask))
    is_in_words = (op.bits, width) == (64, 32)
    if len(op.values) > 1:
        (target,) = op.destinations
        table = pool.memo(
            ("pack", width, is_in_words), lambda: joining_words(pool, join) if is_in_words else join
        )
        lowering.define(target, table, *(_padding(lowering, part) for part in op.values))
        return
    table = pool.memo(
        ("unpack", width, is_in_words),
        lambda: recording(_FIELD, splitting_words(pool, field) if is_in_words else field),
    )
    for index, part in enumerate(op.destinations):
        lowering.define(part, table, *map(lowering.read, (op.values[0], index * width, width)))


def _lower_comparison(lowering: Lowering, op: ops.Compute) -> None:
    pool, (_, types, modifiers, *_) = lowering.pool, op.operation
    compare = comparison_function(op.operation)
    if compare is None or not (types[-1] in INTEGER_BITS or _is_short(lowering.program, op)):
        lower_opaque(lowering, op, "a comparison of floats")
        return
    table = pool.memo(op.operation, lambda: recording(op.operation, applied(pool, op.operation, compare)))
    slots = [lowering.read(operand) for operand in op.arguments[:2]]
    logic = next((name for name in modifiers if name in LOGIC), None)
    if len(op.destinations) == 1 and not logic:
        lowering.define(op.destinations[0], table, *slots)
        return
    holds = lowering.compute(table, *slots)
    fails = lowering.compute(pool.memo("not.pred", lambda: lowering.negate), holds)
    third = lowering.compute(
        _logic(lowering, "and"), LANES, _flag(lowering, (*op.arguments, 1)[2]), lowering.read(1)
    )
    for target, flag in zip(op.destinations, (holds, fails), strict=False):
        lowering.define(target, _logic(lowering, logic or "and"), LANES, flag, third)


def _logic(lowering: Lowering, name: str) -> Memo:
    """Keeps what is known of a predicate when it is combined with an unknown one."""
    operation, machine, pool = LOGIC[name], lowering.machine, lowering.pool
    logic = ops.Operation(name, ("pred",))

    def combine(lanes: Lanes, first: Value, second: Value) -> Value:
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
        return with_formula(Unknown(unknown.sources, sameness, low, high), logic, (first, second))

    return machine.shared_memo(name + ".pred", combine)


def _address_function(operation: ops.Operation) -> Function | None:
    name = operation.name
    if name == "mapa":
        return lambda address, rank: address & (MASK64 ^ _RANK_FIELD) | (rank & 0xFF) << RANK_SHIFT
    if name == "getctarank":
        return lambda address: address >> RANK_SHIFT & 0xFF
    if name not in ("cvta", "isspacep"):
        return None
    window = WINDOWS[operation.space]
    if name == "isspacep":
        return lambda address: arithmetic.as_bits(address >> WINDOW_SHIFT == window)
    if not window:
        return lambda address: address
    if "to" in operation.modifiers:
        return lambda address: address & _ADDRESS_BITS
    return lambda address: address & 0xFFFFFFFF | window << WINDOW_SHIFT
