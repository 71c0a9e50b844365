"""Instructions marked .aligned (PTX ISA 9.7.14, 9.7.15.1 and 9.7.16.5).

Every lane of a warp must run the same one, and for wgmma every warp of a warpgroup. No lane may have exited.
A branch or a guard on unknown data around one must be shown to go the same way in all those lanes.
"""

from collections.abc import Callable
from operator import itemgetter

from unrace.checker.rules.convergence.unknown_splits import UnknownSplits
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.segments import LANES
from unrace.checker.slicing.lowering import Effect, Item, Lowering
from unrace.checker.values import Value
from unrace.ir import ops
from unrace.ir.ops import Queue
from unrace.model.threads import WARP, WARPGROUP, rounded_out

_WIDTHS: dict[type[ops.Op], int] = {
    **dict.fromkeys((ops.WarpgroupMma, ops.WarpgroupFence), WARPGROUP),
    **dict.fromkeys((ops.WarpMma, ops.Transpose, ops.MatrixTransfer, ops.FragmentTransfer), WARP),
    **dict.fromkeys((ops.TensorAllocate, ops.TensorFree, ops.TensorRelinquish, ops.TensorTransfer), WARP),
    ops.TensorMapPublish: WARP,
}
QUEUE_WIDTHS = {Queue.WGMMA: WARPGROUP, Queue.TENSOR_LOADS: WARP, Queue.TENSOR_STORES: WARP}
ALIGNED = (*_WIDTHS, ops.Commit, ops.Drain)


class _Checks(dict[tuple[Lanes, Value], None]):
    """Remembers the threads that passed, unless that rested on unknown data or on the cluster."""

    def __init__(self, check: Callable[[Lanes, Value], bool]) -> None:
        self.check = check

    def __missing__(self, key: tuple[Lanes, Value]) -> None:
        lanes, guard = key
        if not self.check(lanes, guard) and not lanes.maybe and type(guard) is int:
            self[key] = None


def lower_aligned(lowering: Lowering, op: ops.Op) -> None:
    """All the lanes that enter a block run the whole of it, so one check serves for the block."""
    width = QUEUE_WIDTHS.get(op.queue, 0) if isinstance(op, ops.Commit | ops.Drain) else _WIDTHS[type(op)]
    place = lowering.position if op.guard else (lowering.flow.block_of[lowering.position],)
    if not width or not lowering.first_time(("aligned", width, place)):
        return
    machine, splits, active = (
        lowering.machine,
        lowering.machine.unit(UnknownSplits),
        lowering.active(Effect.NONE),
    )
    unit = "warp" if width == WARP else "warpgroup"

    def check(lanes: Lanes, guard: Value) -> bool:
        """Whether it made a report."""
        running = active[lanes, guard] if op.guard else lanes
        if running is None:
            return False
        if absent := rounded_out(running.mask, width) & ~running.mask:
            present = running.only(rounded_out(absent, width) & running.mask).units(width)[0]
            problem = (
                f"only {present.count} of a {unit}'s {width} threads run an instruction that needs them all"
            )
            machine.misuse("divergent-warp", problem, op, present)
            return True
        if running.maybe:
            splits.require_agreement(op, running, guard, [each.mask for each in running.units(width)], unit)
        return False

    reads = (LANES, lowering.guard())
    step = Item(reads, lowering.temporary(None), _Checks(check), itemgetter(*reads))
    step.collective, step.converges = width, True
    lowering.add(step)


def require_same_operands(
    lowering: Lowering, op: ops.Op, groups: list[Lanes], what: str, width: int = WARP
) -> None:
    """`groups` are the threads, divided by the value of an operand that `width` of them must agree on."""
    for some in groups if len(groups) > 1 else ():
        others = sum(other.mask for other in groups) ^ some.mask
        if split := rounded_out(others, width) & some.mask:
            who = "lanes of a warp" if width == WARP else "threads of a warpgroup"
            problem = f"the {who} give this instruction different {what}"
            lowering.machine.misuse("divergent-warp", problem, op, some.only(split))
            return
