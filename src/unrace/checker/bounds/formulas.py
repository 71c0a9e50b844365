"""Notes on an unknown value how it came about. That costs little, and a span can be found from it later."""

from collections.abc import Callable, Iterable

import numpy as np

from unrace.checker.bounds.spans import Span, whole
from unrace.checker.values import Formula, Sameness, Unknown, Value, unknown_from, with_formula
from unrace.ir import ops
from unrace.ir.integers import INTEGER_BITS

GUARDED = ops.Operation("guarded", ())  # the first operand, where all the others are true
ANY_THREADS = ops.Operation("any thread's", ())  # one of the operands, as some thread holds it
STATED = ops.Operation("stated", ())  # the formula's own span
ALL_THREADS = np.arange(1024)  # a value is read modulo its number of threads


def recording(operation: ops.Operation, compute: Callable[..., Value]) -> Callable[..., Value]:
    """The same, but an unknown result gets its formula."""

    def apply(*operands: Value) -> Value:
        result = compute(*operands)
        return with_formula(result, operation, operands) if type(result) is Unknown else result

    return apply


def loaded(op: ops.Load, value: Value) -> Value:
    """A load extends its element to the whole register: a byte is one of 256 values."""
    if (
        not isinstance(value, Unknown)
        or op.type not in INTEGER_BITS
        or (value.bits and op.element_bytes == 8)
    ):
        return value
    if value.formula:
        widened = ops.Operation("cvt", (op.type, op.type))
        return with_formula(unknown_from([value]), widened, (_without_ticket(value),))
    is_input = op.space is not ops.StateSpace.SHARED and not any(s.missing or s.needs for s in value.sources)
    span = whole(op.type, free=is_input and value.sameness == Sameness.NONE)
    return stated(value, span) if span.free or op.element_bytes < 8 else value


def _without_ticket(value: Unknown) -> Unknown:
    """Every thread that loads a counter reads the same."""
    span = value.formula and value.formula.span
    return stated(value, span._replace(counter=None)) if span and span.counter else value


def stated(like: Unknown, span: Span) -> Unknown:
    value = Unknown(like.sources, like.sameness)
    value.formula = Formula(STATED, (), 1, span)
    return value


def from_any_thread(values: Iterable[Value], sameness: Sameness) -> Unknown:
    """For what has passed between threads. Some of the values must be unknown."""
    operands = tuple(dict.fromkeys(values))
    found = Unknown(unknown_from(operands).sources, sameness)
    is_bounded = all(not isinstance(value, Unknown) or value.formula for value in operands)
    return with_formula(found, ANY_THREADS, operands) if is_bounded else found
