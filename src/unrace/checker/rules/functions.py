"""What an operation computes from known values. Each function takes and gives bits: ints or uint64 arrays."""

from functools import cache

from unrace.ir import floats, integers
from unrace.ir.integers import INTEGER_BITS, Function
from unrace.ir.ops import Operation


@cache
def integer_function(operation: Operation) -> Function | None:
    """None if this is not plain integer arithmetic."""
    name, types, modifiers, _ = operation
    parts = (*types, *modifiers) if name == "prmt" else (*modifiers, *types)
    return integers.integer_operation(".".join((name, *parts)))


def float_function(operation: Operation) -> Function | None:
    """None for what is approximate, or rounds other than to nearest."""
    return floats.float_operation(".".join((operation.name, *operation.modifiers, *operation.types)))


def carry_function(operation: Operation) -> Function:
    """Takes the operands, the carry, and whether to give the new carry in place of the result."""
    return integers.with_carry(".".join((operation.name, *operation.modifiers, *operation.types)))


def comparison_function(operation: Operation) -> Function | None:
    """The comparison of a `setp`, without its third operand."""
    relation, type_name = operation.modifiers[0], operation.types[-1]
    if type_name in INTEGER_BITS:
        return integers.comparison(relation, type_name)
    return floats.float_comparison(relation, type_name)
