"""Runs the slice once, for one class of clusters or for several clusters side by side."""

from collections import deque
from collections.abc import Iterator

from unrace.checker.classes import Class
from unrace.checker.judging.hangs import describe_hang
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Broken, Run, Undecided
from unrace.checker.plans import Plan
from unrace.checker.simt.machine import Cta, Focus, Machine
from unrace.checker.simt.segments import LANES, Group
from unrace.checker.slicing.slice import Slice
from unrace.checker.values import Known, Memo
from unrace.ir.ops import Op
from unrace.model.threads import Indices

_STEPS_TO_START_A_CTA = 200
_CTAS_IN_A_HANG = 4


class Runner:
    """`stop` is why the latest run ended early, if it did."""

    def __init__(self, kernel: Kernel, tracked: frozenset[Op], budget: int, focus: Focus) -> None:
        self.kernel = kernel
        self.machine = Machine(kernel, focus, tracked)
        self.slice = Slice(self.machine)
        self.scheduler = self.slice.lowering.scheduler
        self.scheduler.budget = budget
        self.stop: Undecided | None = None
        self._filled_in = Memo(lambda slot, cluster, rank: self.slice.lowering.per_cta[slot](cluster, rank))

    def run(self, group: Class, plan: Plan, sets: Indices | None = None, at_once: int | None = None) -> Run:
        """Runs the class's first cluster; or else the first of `sets`, of which `at_once` can be resident.

        `sets` has a row of clusters for each row of the class.
        """
        run = self.machine.start(group, plan)
        self.stop = None
        columns = group.clusters[None] if sets is None else sets.T
        starts = [(self.kernel.pool.of(each[:, None]), int(each[group.row])) for each in columns]
        try:
            self.scheduler.run(self._launch(deque(starts), at_once or len(starts)))
            run.trace.finished = not self.scheduler.blocked
            if blocked := self.scheduler.blocked:
                shown = sorted({each.cta.index for each in blocked})[
                    : max(_CTAS_IN_A_HANG, self.kernel.cluster_size)
                ]
                describe_hang(
                    self.machine, {each: blocked[each] for each in blocked if each.cta.index in shown}
                )
        except Undecided as stop:
            self.stop = stop
            self.machine.gap(stop.instruction, stop.reason)
        except Broken:
            pass
        run.trace.cut()
        for finish in self.machine.at_end:
            finish()
        return run

    def _launch(self, waiting: deque[tuple[Known, int]], at_once: int) -> Iterator[list[Group]]:
        """Each time, the threads of as many more clusters as have room."""
        resident: list[list[Cta]] = []
        while waiting:
            resident = [peers for peers in resident if any(cta.live for cta in peers)]
            started = [
                self._start(*waiting.popleft()) for _ in range(min(at_once - len(resident), len(waiting)))
            ]
            resident += [groups[0].cta.peers for groups in started]
            size = self.kernel.cluster_size
            absent = (
                f"only {at_once * size} of the {self.kernel.clusters * size} CTAs can be resident at once"
            )
            self.machine.not_resident = (
                f"{absent}, and the rest cannot start while these wait" if waiting else ""
            )
            yield [group for groups in started for group in groups]

    def _start(self, cluster: Known, number: int) -> list[Group]:
        machine, lowering = self.machine, self.slice.lowering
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
        return groups
