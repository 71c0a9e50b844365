"""Runs a launch again, and notes in its trace each time that some threads run one of the watched operations.

The slice supplies the control flow, the addresses and the order. `replay` then follows the data along that
trace.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from unrace.checker.classes import Class
from unrace.checker.judging.dataflow.operands import operands_of
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Run, Widen
from unrace.checker.plans import Plan
from unrace.checker.runner import Runner
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Focus
from unrace.checker.simt.segments import LANES
from unrace.checker.slicing.lowering import Effect, Item, Lowering
from unrace.checker.values import Known, Unknown, Value
from unrace.checker.varying import ZERO, Tiled
from unrace.checker.whole_grid.exploration import MAX_STEPS, explore
from unrace.ir import ops
from unrace.ir.operands import Scalar
from unrace.ir.ops import Op
from unrace.model.threads import WARP, Indices
from unrace.ordering.events import Event

# For an operation, the operands whose values the slice should supply.
Asking = Callable[[Op], Iterable[Scalar]]


@dataclass(eq=False, slots=True)
class Ran(Event):
    """`values` holds the operands that were asked for, as in the run's first cluster.

    If `maybe`, unknown data decides whether these threads get here. If `guard_is_open`, it decides their
    guard.
    """

    values: dict[Scalar, Value]
    maybe: bool
    guard_is_open: bool


class Recorder:
    """With `keeps_clusters`, values are those of every cluster, and `rows` says which of them each run stands
    for."""

    def __init__(
        self, kernel: Kernel, watched: set[Op], asking: Asking, *, keeps_clusters: bool = False
    ) -> None:
        self.watched, self.asking, self.keeps_clusters = watched, asking, keeps_clusters
        self.kernel = copy.copy(kernel)
        self.kernel.watcher = self._lower
        self.rows: dict[Run, Indices] = {}
        self._runners: dict[Focus, Runner] = {}

    def grid(self) -> list[Run]:
        """A run for each class of clusters, and for each path that unknown data can take."""
        return explore(self.kernel, Focus(), shortcuts=True).runs

    def clusters(self, clusters: tuple[int, ...], plan: Plan | None = None, thieves: int = 0) -> Run:
        """Several run side by side, with their global flags. `plan` and `thieves` are those of a `Run`."""
        kernel = self.kernel
        focus = Focus(kernel.followed, as_events=True, runs_flags=True) if clusters[1:] else Focus()
        runner = self._runners.get(focus) or Runner(kernel, frozenset(), MAX_STEPS, focus)
        while True:
            self._runners[focus], runner.machine.resident_clusters = runner, thieves
            try:
                group = Class(kernel.pool, np.array(clusters[:1]), np.ones(1, bool))
                return runner.run(group, plan or Plan(), np.array([clusters]))
            except Widen as wider:
                runner = Runner(kernel, runner.machine.tracked | wider.stores, MAX_STEPS, focus)

    def _lower(self, lowering: Lowering) -> None:
        machine = lowering.machine
        for position in sorted(map(lowering.program.position_of.__getitem__, self.watched)):
            if lowering.flow.block_of[position] not in lowering.flow.trapping:
                op = lowering.at(position)
                names = [name for name in dict.fromkeys(self.asking(op)) if isinstance(name, str)]
                _lower_note(lowering, op, names, self.keeps_clusters)
        if self.keeps_clusters:
            machine.at_end.append(
                lambda: self.rows.update({machine.run: np.flatnonzero(machine.group.alive)})
            )


def _lower_note(lowering: Lowering, op: Op, names: list[str], keeps_clusters: bool) -> None:
    machine, selector = lowering.machine, _selector(op)

    def example(name: str, value: Value, lanes: Lanes) -> Value:
        """Clusters stay in one class only if they choose alike, and their threads' values differ alike."""
        if isinstance(value, Unknown) or keeps_clusters:
            return value
        if name == selector:
            machine.agree[value, lanes]
        elif type(value) is Tiled and value.kinds is not ZERO:
            machine.group.alive &= value.kinds.array == value.kinds.array[machine.group.row]
        known: Known = machine.group.example(value)
        return known

    def note(lanes: Lanes, guard: Value, *values: Value) -> tuple[Ran, ...]:
        steers, is_open = isinstance(op, ops.Branch | ops.Exit), isinstance(guard, Unknown)
        if steers:
            mask = lanes.mask
        elif isinstance(guard, Unknown):
            mask = machine.possibly(lanes, guard, not op.negated)
        else:
            mask = machine.true_in[guard, lanes] ^ lanes.mask * op.negated
        found: dict[Scalar, Value] = {
            name: example(name, value, lanes) for name, value in zip(names, values, strict=True)
        }
        return (Ran(op, lanes.cta, mask, found, lanes.maybe, is_open and not steers),) if mask else ()

    reads = LANES, lowering.guard(), *map(lowering.read, names)
    is_warp_wide = isinstance(op, ops.WarpMma | ops.Transpose) or (
        isinstance(op, ops.Exchange) and op.members in (-1, 0xFFFFFFFF)
    )
    table = machine.memo(note)
    item = Item(
        reads, lowering.temporary(()), table, itemgetter(*reads), emits=True, collective=WARP * is_warp_wide
    )
    lowering.add(item, Effect.LOCAL)


def _selector(op: Op) -> Scalar | None:
    return operands_of(op)[2] if isinstance(op, ops.Compute) and op.operation.name == "selp" else None
