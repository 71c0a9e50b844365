"""Whether a test is a wait: a loop repeats it until it says yes, and does nothing else meanwhile.

The answer "no" is carried forward as a constant along every path. A path that gets anywhere else than back to
the test, or to a trap, shows that the loop can give up.
"""

from collections.abc import Callable

from unrace.checker.rules.functions import any_function, comparison_function
from unrace.ir import ops
from unrace.ir.flow import Flow
from unrace.ir.operands import Operand

_MAX_STEPS = 5000
# Registers, and the stack slots in which unoptimised code keeps them.
Constants = dict[Operand, int]


def repeats_until_yes(
    flow: Flow, position: int, *, asks_again: Callable[[ops.Op], bool], is_work: Callable[[int], bool]
) -> bool:
    """`asks_again` knows the test and its copies. `is_work` says which positions a waiting thread avoids."""
    body = flow.program.body
    start: Constants = dict.fromkeys(body[position].results, 0)
    paths, seen, steps = [(flow.block_of[position], position + 1, start)], set[object](), 0
    while paths:
        block, first, known = paths.pop()
        for at in range(first, flow.positions(block).stop):
            if asks_again(body[at]) and _runs(body[at], known):
                break
            if is_work(at) or (steps := steps + 1) > _MAX_STEPS:
                return False
            _step(body[at], known)
        else:
            if block == flow.exit:
                return False
            for after in _successors(flow, block, known):
                if (state := (after, frozenset(known.items()))) not in seen:
                    seen.add(state)
                    paths.append((after, flow.starts[after], dict(known)))
    return True


def _successors(flow: Flow, block: int, known: Constants) -> list[int]:
    last, targets = flow.last(block), flow.targets[block]
    if last.guard and len(targets) > 1 and (runs := _runs(last, known)) is not None:
        targets = targets[1:] if runs else targets[:1]
    return [target for target in targets if target not in flow.trapping]


def _runs(op: ops.Op, known: Constants) -> bool | None:
    flag = _value(op.guard or 1, known)
    return None if flag is None else bool(flag & 1) != op.negated


def _step(op: ops.Op, known: Constants) -> None:
    if (runs := _runs(op, known)) is False:
        return
    targets: tuple[Operand, ...] = (op.address,) if isinstance(op, ops.Store) else op.results
    value = _result(op, known) if runs and len(targets) == 1 else None
    for target in targets:
        known.pop(target, None)
        if value is not None:
            known[target] = value


def _result(op: ops.Op, known: Constants) -> int | None:
    """Only what follows from the answer is kept, so that a counter of tries is never known."""
    match op:
        case ops.Move(values=(value,)) | ops.Store(values=(value,)):
            return _value(value, known)
        case ops.Load():
            return known.get(op.address)
        case ops.Exchange(kind="vote", mode="any" | "all" | "ballot", arguments=(value,)):
            flag = _value(value, known)
            return None if flag and op.mode == "ballot" else flag
        case ops.Exchange(kind="shuffle"):
            return _value(op.arguments[0], known)
        case ops.Compute(operation):
            return _computed(operation, [_value(argument, known) for argument in op.arguments])
    return None


def _computed(operation: ops.Operation, values: list[int | None]) -> int | None:
    name = operation.name
    if name == "selp" and values[2] is not None:
        return values[0] if values[2] & 1 else values[1]
    if name == "and" and 0 in values:
        return 0
    if name == "or" and operation.types == ("pred",) and any(values):
        return 1
    if name == "setp" and len(values) == 3:
        combined = ops.Operation(operation.choice("and", "or", "xor") or "and", ("pred",))
        return _computed(combined, [_computed(operation, values[:2]), values[2]])
    if None in values or name in ("add", "sub"):
        return None
    function = comparison_function(operation) if name == "setp" else any_function(operation)
    return int(function(*values)) if function else None


def _value(operand: Operand, known: Constants) -> int | None:
    if isinstance(operand, str) and operand[0] == "!":
        return None if operand[1:] not in known else known[operand[1:]] & 1 ^ 1
    return operand if isinstance(operand, int) else known.get(operand)
