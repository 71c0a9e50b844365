"""What the load and store instructions have in common: their sizes, strengths and state spaces."""

from collections.abc import Iterator
from functools import partial

from unrace.checker.arguments import WINDOW_SHIFT, WINDOWS
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.values import Unknown, Value
from unrace.checker.varying import Tiled
from unrace.ir import ops
from unrace.ir.ops import Op, Order, Scope, StateSpace
from unrace.ir.pointers import LOCAL, SHARED
from unrace.ordering.events import Done, Kind, Reach, Space, Strength

_SPACES = {number: name for name, number in WINDOWS.items() if name != "const"}


Addressed = ops.MemoryOp | ops.FragmentTransfer | ops.TensorMapEdit


def strength(op: ops.MemoryOp) -> Strength:
    if isinstance(op, ops.Atomic) and op.is_float and op.update == "add":
        return Strength.FLOAT_SUM
    return {Order.WEAK: Strength.WEAK, Order.VOLATILE: Strength.VOLATILE}.get(op.order, Strength.STRONG)


def reach_of(scope: Scope) -> Reach:
    return {Scope.CTA: Reach.CTA, Scope.CLUSTER: Reach.CLUSTER}.get(scope, Reach.GPU)


def kind_of(op: ops.MemoryOp, space: Space, strength: Strength) -> Kind:
    done = Done.LDS_GROUP if op.queued and space == Space.SHARED else Done.AT_ONCE
    kind = Kind(space, not isinstance(op, ops.Load), done, strength=strength, lockstep=op.lockstep)
    return kind._replace(reach=reach_of(op.scope), non_coherent=isinstance(op, ops.Load) and op.non_coherent)


def may_use(lowering: Lowering, op: Addressed, space: str) -> bool:
    if op.space or space == "global":
        return op.space in (space, StateSpace.GENERIC)
    return lowering.kernel.pointers.may_be(op.address, SHARED if space == "shared" else LOCAL)


def by_space(machine: Machine, op: Addressed, lanes: Lanes, address: Value) -> Iterator[tuple[str, Lanes]]:
    """The state space that each thread's address lies in."""
    if op.space:
        yield "global" if op.space is StateSpace.CONST else op.space, lanes
    elif isinstance(address, Unknown):
        roots = machine.kernel.pointers.roots(op.address.base)
        if machine.kernel.pointers.may_be(op.address, SHARED):
            machine.ask_for(address)
            if SHARED not in roots and machine.kernel.pointers.escapes:
                machine.gap(op, machine.explain(address, "a pointer that may be to shared memory"))
        yield "shared" if SHARED in roots else "local" if LOCAL in roots else "global", lanes
    elif isinstance(address, Tiled) and address.low >> WINDOW_SHIFT == address.high >> WINDOW_SHIFT:
        yield _SPACES.get(address.low >> WINDOW_SHIFT, "global"), lanes
    else:
        windows = machine.pool.memo(
            "window", lambda: partial(machine.pool.apply, lambda a: a >> WINDOW_SHIFT)
        )
        for some, (window,) in machine.spread(lanes, op, "an address", windows[address]):
            yield _SPACES.get(window, "global"), some


def is_polled(lowering: Lowering, position: int) -> bool:
    """Whether an instruction lies in a loop that does nothing else but wait, and is not counted."""
    flow, body = lowering.flow, lowering.program.body
    busy = lowering.counted_exits | {
        flow.block_of[at]
        for at, effect in lowering.effects.items()
        if effect > Effect.NONE and at != position and not _only_waits(body[at], body[position])
    }
    home = flow.block_of[position]
    return home not in busy and flow.on_cycle(home, lambda block: block not in busy)


def _only_waits(op: Op, poll: Op) -> bool:
    if isinstance(op, ops.MemoryFence | ops.AsyncProxyFence | ops.TensorMapFence | ops.WaveMeet):
        return True
    if isinstance(op, ops.Commit | ops.Drain):
        return isinstance(poll, ops.MemoryOp) and bool(poll.lockstep)  # s_waitcnt
    is_strong = isinstance(op, ops.MemoryOp) and op.order is not Order.WEAK
    if is_strong and isinstance(poll, ops.MemoryOp):
        return not isinstance(op, ops.Store)
    return isinstance(op, ops.MbarrierWait) and isinstance(poll, ops.MbarrierWait)
