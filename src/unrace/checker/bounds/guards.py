"""What the guards and branches around an access say of its address, as in `if (i < n) tile[i] = x`.

They are brought into the slice only after an address has turned out to need them.
"""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

from unrace.checker.bounds.formulas import GUARDED
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Widen
from unrace.checker.simt.machine import Machine
from unrace.checker.slicing.lowering import Lowering
from unrace.checker.values import Unknown, Value, unknown_from, with_formula
from unrace.ir import ops
from unrace.ir.flow import Flow
from unrace.ir.integers import INTEGER_BITS
from unrace.ir.operands import Address
from unrace.ir.program import Program

_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_OPPOSITE = {"lt": "ge", "ge": "lt", "le": "gt", "gt": "le", "eq": "ne", "ne": "eq"}
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}


class Comparison(NamedTuple):
    subject: Unknown
    relation: str
    type: str
    other: Value


def read_address(lowering: Lowering, address: Address) -> int:
    """`lowering.read`, for the address of the operation that is being lowered."""
    slot, guards = lowering.read(address), lowering.machine.unit(Guards)
    if not guards.are_wanted or address.base not in guards.depend_on_data:
        return slot
    conditions = [lowering.read(condition) for condition in guards.around(lowering.position)]
    return lowering.compute(lowering.pool.memo(GUARDED, lambda: _guarded), slot, *conditions)


def comparisons(predicate: Value, holds: bool) -> Iterator[Comparison]:
    """What follows for unknown integers if the predicate has this outcome."""
    if not isinstance(predicate, Unknown):
        return
    if predicate.opposite:
        yield from comparisons(predicate.opposite, not holds)
    elif predicate.formula:
        operation, operands = predicate.formula[:2]
        if operation.name == ("and" if holds else "or"):
            yield from (each for operand in operands for each in comparisons(operand, holds))
        elif operation.name == "setp" and operation.types[-1] in INTEGER_BITS:
            relation, kind = operation.choice(*_UNSIGNED, *_OPPOSITE), operation.types[-1]
            relation = _UNSIGNED.get(relation, relation)
            relation = relation if holds else _OPPOSITE[relation]
            for (subject, other), seen in ((operands, relation), (operands[::-1], _MIRRORED.get(relation))):
                if isinstance(subject, Unknown):
                    yield Comparison(subject, seen or relation, kind, other)


def _guarded(address: Value, *conditions: Value) -> Value:
    if not isinstance(address, Unknown):
        return address
    return with_formula(unknown_from([address]), GUARDED, (address, *conditions))


class Guards:
    def __init__(self, machine: Machine) -> None:
        self.program, self.flow = machine.kernel.program, machine.kernel.flow
        self.are_wanted = any(isinstance(op, ops.Compute) for op in machine.tracked)

    def reset(self) -> None:
        pass

    def ask_for(self, op: ops.Op) -> None:
        """Starts the run again with the guards, if this operation has any that could help."""
        conditions = () if self.are_wanted else self.around(self.program.position_of[op])
        writers = (writer for name in conditions for writer in self.program.written_by(name.lstrip("!")))
        if wanted := frozenset[ops.Op](writer for writer in writers if isinstance(writer, ops.Compute)):
            raise Widen(wanted)

    def around(self, position: int) -> list[str]:
        """The predicates of data that are true wherever this position runs."""
        return [name for name in true_at(self.flow, position) if name.lstrip("!") in self.depend_on_data]

    def is_behind_float_test(self, position: int) -> bool:
        writers = (
            op for name in true_at(self.flow, position) for op in self.program.written_by(name.lstrip("!"))
        )
        return any(isinstance(op, ops.Compute) and op.operation.types[-1] in ("f32", "f64") for op in writers)

    @cached_property
    def depend_on_data(self) -> set[str]:
        return _depend_on_data(self.program)


def true_at(flow: Flow, position: int) -> list[str]:
    """The predicates that hold wherever this position runs: its guard, and the branches that lead only
    here."""
    op, home, dominators = flow.program.body[position], flow.block_of[position], _dominators(flow)
    found = [(op.guard, op.negated)]
    for block in (block for block in range(1, flow.exit) if dominators[home] >> block & 1):
        before, *others = flow.predecessors[block] or [block]
        branch, targets = flow.last(before), flow.targets[before]
        if others or len(set(targets)) != 2 or len(targets) != 2 or not branch.guard:
            continue
        rewrites = (flow.block_of[at] for at in flow.program.writers.get(branch.guard, ()))
        if not any(dominators[each] >> block & 1 for each in rewrites):
            found.append((branch.guard, branch.negated == (block == targets[1])))
    return ["!" * negated + name for name, negated in found if name]


def repeats_on_data(kernel: Kernel, op: ops.Op) -> bool:
    """Whether data may decide how often it runs. A loop on unknown data is run once, for any number of
    trips."""
    flow, on_data = kernel.flow, _depend_on_data(kernel.program)
    home = flow.block_of[kernel.program.position_of[op]]
    return any(
        flow.last(block).guard in on_data and {home, block} <= flow.region(block)
        for block in range(flow.exit)
        if len(flow.successors[block]) > 1
    )


@lru_cache(maxsize=1)
def _depend_on_data(program: Program) -> set[str]:
    readers: dict[str, list[ops.Op]] = {}
    for op in program.body:
        for name in op.sources:
            readers.setdefault(name, []).append(op)
    loads = (op for _, op in program.find(ops.MemoryOp) if op.space is not ops.StateSpace.PARAM)
    found: set[str] = set()
    stack = [name for op in loads for name in op.results]
    while stack:
        if (name := stack.pop()) not in found:
            found.add(name)
            stack += [result for op in readers.get(name, ()) for result in op.results]
    return found


@lru_cache(maxsize=1)
def _dominators(flow: Flow) -> list[int]:
    """For each block, a bit for every block that all paths to it pass."""
    dominators, changed = [1, *[-1] * flow.exit], True
    while changed:
        changed = False
        for block in range(1, flow.exit):
            common = -1
            for before in flow.predecessors[block]:
                common &= dominators[before]
            changed |= dominators[block] != common | 1 << block
            dominators[block] = common | 1 << block
    return dominators
