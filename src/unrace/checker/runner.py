"""Runs the slice once, for one class of clusters or for several clusters side by side."""

from collections.abc import Iterable, Iterator, Sequence

from unrace.checker.classes import Class
from unrace.checker.judging.hangs import describe_hang
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Broken, Run, Undecided
from unrace.checker.simt.machine import Cta, Machine
from unrace.checker.simt.segments import LANES, Group
from unrace.checker.slicing.slice import Slice
from unrace.checker.values import Known, Memo
from unrace.ir.ops import Op

_STEPS_TO_START_A_CTA = 200


class Runner:
    """`stop` is why the latest run ended early, if it did."""

    def __init__(self, kernel: Kernel, tracked: frozenset[Op], budget: int, *, sees_global: bool) -> None:
        self.kernel = kernel
        self.machine = Machine(kernel, sees_global=sees_global, tracked=tracked)
        self.slice = Slice(self.machine, every_loop=sees_global)
        self.scheduler = self.slice.lowering.scheduler
        self.scheduler.budget = budget
        self.stop: Undecided | None = None
        self._filled_in = Memo(lambda slot, cluster, rank: self.slice.lowering.per_cta[slot](cluster, rank))

    def run(self, group: Class, plan: Sequence[bool] = (), clusters: Iterable[int] | None = None) -> Run:
        """Runs the class's first cluster, or else each of `clusters`."""
        run = self.machine.start(group, plan)
        self.stop = None
        example = int(group.clusters[group.row])
        starts = [(group.cluster, example)] if clusters is None else ((number, number) for number in clusters)
        try:
            self.scheduler.run(self._launch(starts))
            run.trace.finished = not self.scheduler.blocked
            if self.scheduler.blocked:
                describe_hang(self.machine, self.scheduler.blocked)
        except Undecided as stop:
            self.stop = stop
            self.machine.gap(stop.instruction, stop.reason)
        except Broken:
            pass
        run.trace.cut()
        return run

    def _launch(self, starts: Iterable[tuple[Known, int]]) -> Iterator[list[Group]]:
        machine, lowering = self.machine, self.slice.lowering
        for cluster, number in starts:
            peers: list[Cta] = []
            groups = []
            for rank in range(self.kernel.cluster_size):
                cta = Cta(len(machine.ctas), rank, machine.lanes.everyone, peers)
                peers.append(cta)
                machine.ctas.append(cta)
                machine.run.cta_numbers[cta.index] = self.kernel.cta_number(number, rank)
                machine.run.cluster_of[cta.index] = number
                registers = lowering.initial.copy()
                registers[LANES] = machine.lanes.get(cta.index, cta.live)
                for slot in lowering.per_cta:
                    registers[slot] = self._filled_in[slot, cluster, rank]
                groups.append(Group(cta, registers, self.slice.first))
                self.scheduler.budget -= _STEPS_TO_START_A_CTA
            yield groups
