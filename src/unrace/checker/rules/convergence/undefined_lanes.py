"""A shuffle from a lane that takes no part gives an undefined value (PTX ISA 9.7.9.6).

Reductions over part of a warp make such values and drop them, so the finding is one that is stored or that
decides a store. Each register that could hold one gets a shadow, which is true in the lanes where it does.
That is costly, so it starts only once a run has met a shuffle that is short of a whole warp.

It can miss: a value that passes a choice on unknown data.
"""

import operator
from functools import partial, reduce

import numpy as np

from unrace.checker.outcomes import Party
from unrace.checker.rules.convergence.member_masks import Meetings
from unrace.checker.rules.exchanges import from_lanes
from unrace.checker.rules.registers import is_cheap
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.segments import LANES
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.values import Action, Known, Unknown, Value
from unrace.hardware.warp import source_lanes
from unrace.ir import ops
from unrace.ir.operands import Operand, names_in
from unrace.model.threads import WARP


def follow_undefined_lanes(lowering: Lowering) -> None:
    shuffles = [op for _, op in lowering.program.find(ops.Exchange) if op in lowering.machine.tracked]
    if shuffles and not lowering.machine.focus.skips_shared:
        _Shadows(lowering, shuffles).lower()


class _Shadows:
    def __init__(self, lowering: Lowering, shuffles: list[ops.Exchange]) -> None:
        self.lowering, self.machine, self.pool = lowering, lowering.machine, lowering.pool
        self.own_lane = self.pool.of(np.arange(lowering.kernel.threads)[None, :] % WARP)
        self.shadowed = {str(op.destinations[0]) for op in shuffles}
        self.sources: dict[int, ops.Op] = {}  # by CTA: the shuffle that last made an undefined value
        size = 0
        while size != len(self.shadowed):
            size = len(self.shadowed)
            for _, op in lowering.program.find(ops.Compute, ops.Move, ops.Load):
                if not self.shadowed.isdisjoint(op.sources):
                    self.shadowed.update(op.results)

    def lower(self) -> None:
        lowering = self.lowering
        for register in sorted(self.shadowed):
            lowering.initial[lowering.slot(_shadow(register))] = 0
        for position, op in enumerate(lowering.program.body):
            if lowering.flow.block_of[position] in lowering.flow.trapping:
                continue
            lowering.at(position)
            if isinstance(op, ops.Store | ops.Atomic | ops.RemoteStore):
                self._lower_store(op)
            for register in (register for register in op.results if register in self.shadowed):
                self._lower_result(op, register)

    def _slots(self, *operands: Operand) -> list[int]:
        names = (name for operand in operands for name in names_in(operand) if name in self.shadowed)
        return [self.lowering.slot(_shadow(name)) for name in names] or [self.lowering.read(0)]

    def _cheap(self, operand: Operand) -> int:
        """The operand's value, unless that would draw data into the slice."""
        lowering = self.lowering
        return lowering.read(operand) if is_cheap(lowering.program, operand) else lowering.temporary()

    def _lower_result(self, op: ops.Op, register: str) -> None:
        define = partial(self.lowering.define, _shadow(register))
        match op:
            case ops.Exchange(kind="shuffle", arguments=(value, lane, clamp)) if (
                register == op.destinations[0]
            ):
                operands = map(self._cheap, (lane, clamp, -1 if op.members is None else op.members))
                define(Action(partial(self._shuffled, op)), LANES, *self._slots(value), *operands)
            case ops.Compute(ops.Operation("selp"), _, (chosen, other, condition)):
                table = self.pool.memo("shadow of a choice", lambda: self._chosen)
                define(table, self._cheap(condition), *self._slots(chosen), *self._slots(other))
            case _:
                inputs = op.inputs if isinstance(op, ops.Compute | ops.Move | ops.Load) else ()
                define(self.pool.memo("shadow", lambda: self._any), *self._slots(*inputs))

    def _lower_store(self, op: ops.Store | ops.Atomic | ops.RemoteStore) -> None:
        deciders = (op.guard or 0, *self._conditions())
        names = (*op.sources, *deciders)
        if self.shadowed.isdisjoint(names) or getattr(op, "space", None) is ops.StateSpace.LOCAL:
            return
        machine = self.machine

        def check(problem: str, is_doubted: bool, lanes: Lanes, *shadows: Value) -> tuple[()]:
            if (is_doubted or not lanes.maybe) and (mask := machine.true_in[self._any(*shadows), lanes]):
                source = Party(self.sources[lanes.cta], lanes.cta, 0, "this reads lanes that take no part")
                machine.misuse("undefined-lane", problem, op, machine.lanes.get(lanes.cta, mask), source)
            return ()

        stored = partial(check, "this stores a value that a shuffle left undefined", False)
        self.lowering.emit(stored, *self._slots(*op.inputs), effect=Effect.NONE)
        decided = partial(check, "a value that a shuffle left undefined decides whether this is stored", True)
        self.lowering.emit(decided, *self._slots(*deciders), effect=Effect.NONE)

    def _conditions(self) -> list[str]:
        """The predicates of the branches that lead straight to this instruction."""
        flow = self.lowering.flow
        branches = map(flow.last, flow.controllers[flow.block_of[self.lowering.position]])
        return [branch.guard for branch in branches if branch.guard]

    def _any(self, *shadows: Value) -> Known:
        return reduce(partial(self.pool.apply, operator.or_), map(_known, shadows))  # type: ignore[arg-type]

    def _chosen(self, condition: Value, chosen: Value, other: Value) -> Value:
        if isinstance(condition, Unknown):
            return self.pool.apply(operator.and_, _known(chosen), _known(other))
        return self.pool.choose(condition, _known(chosen), _known(other))

    def _shuffled(self, op: ops.Exchange, lanes: Lanes, shadow: Value, *operands: Value) -> Value:
        machine, pool, (lane, clamp, members) = self.machine, self.pool, operands
        if any(isinstance(operand, Unknown) for operand in operands):
            return 0
        present = machine.ctas[lanes.cta].live | machine.unit(Meetings).met_apart[lanes.cta]
        source = pool.apply(partial(source_lanes, op.mode), self.own_lane, lane, clamp)
        thread = pool.of(np.arange(machine.kernel.threads)[None, :])

        def is_absent(source: np.ndarray, thread: np.ndarray, members: int, live: int) -> np.ndarray:
            exists = thread // WARP * WARP + source % WARP < machine.kernel.threads
            return (members >> source % WARP & from_lanes(live, source, thread) & exists) ^ 1

        absent = pool.apply(is_absent, source, thread, members, lanes.only(present).predicate)
        if machine.true_in[absent, lanes]:
            self.sources[lanes.cta] = op
        return self._any(absent, pool.apply(from_lanes, _known(shadow), source, self.own_lane))


def _shadow(register: str) -> str:
    return f"<undefined {register}>"


def _known(shadow: Value) -> Known:
    return 0 if isinstance(shadow, Unknown) else shadow
