"""Tickets: what threads get from a counter that only grows, when unknown data decides which of them take one.

Rule: an atomic add is one indivisible step (PTX ISA 9.7.13.5), so no two tickets are equal until the counter
is set again. A ticket is bounded by the tickets that can have been taken so far in this run, so it can miss a
stray index where one counter deals out places in two arrays.
"""

from unrace.checker.bounds.evaluation import span_of
from unrace.checker.bounds.formulas import stated
from unrace.checker.bounds.guards import repeats_on_data
from unrace.checker.bounds.spans import between
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.values import Sameness, Source, Unknown, Value
from unrace.ir import ops

_MOST = (1 << 31) - 1


def take_tickets(
    machine: Machine, op: ops.MemoryOp, lanes: Lanes, old: Value, *operands: Value
) -> tuple[Unknown, Unknown] | None:
    """What these threads get, and what the counter then holds. None if the operation does not count up."""
    if (
        not isinstance(op, ops.Atomic)
        or op.update not in ("add", "inc")
        or op.element_bytes != 4
        or op.is_float
    ):
        return None
    step = operands[0] if op.update == "add" else 1
    before = span_of(old, "u32", machine.pool, lanes.threads[:1])
    if not isinstance(step, int) or not 0 < step <= _MOST or before.high > _MOST:
        return None
    if before.counter and before.step != step:
        return None
    high = _MOST if repeats_on_data(machine.kernel, op) else min(before.high + step * lanes.count, _MOST)
    if op.update == "inc" and not (isinstance(operands[0], int) and high <= operands[0] & 0xFFFFFFFF):
        return None
    counter = before.counter or (object() if before.is_constant else None)
    source, step = Source("a counter's value", op), step if counter else 1
    ticket = between(before.low, high - step, step)._replace(step=step, counter=counter)
    after = between(before.low, high, step)._replace(counter=counter)
    return stated(source.unknown(Sameness.NONE), ticket), stated(source.unknown(Sameness.CTA), after)
