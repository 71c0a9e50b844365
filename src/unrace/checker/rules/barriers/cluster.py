"""barrier.cluster: every live thread of a cluster arrives once, and waits later."""

from collections import defaultdict
from functools import partial

from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Cta, Machine
from unrace.checker.simt.scheduler import Obstacle, Scheduler
from unrace.checker.simt.segments import Group, Segment
from unrace.checker.slicing.lowering import Lowering
from unrace.ir.ops import Op
from unrace.ordering.events import Channel, Flip, Observe, Publishes, Signal


class ClusterBarriers:
    """`arrived` holds each CTA's threads in the open round, and `may_pass` those whose round has ended."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.scheduler = machine, machine.unit(Scheduler)
        self.scheduler.exit_hooks.append(self._finish_if_full)

    def reset(self) -> None:
        self.arrived: dict[Cta, int] = defaultdict(int)
        self.may_pass: dict[Cta, int] = defaultdict(int)
        self.waiting: dict[Cta, list[Group]] = defaultdict(list)
        self.latest: dict[Cta, Flip] = {}

    def arrive(self, instruction: Op, cta: Cta, lanes: Lanes) -> None:
        machine, channel = self.machine, _channel(cta)
        if twice := lanes.mask & (self.arrived[cta] | self.may_pass[cta]):
            problem = "a thread arrives on the cluster barrier twice without waiting between"
            machine.fail("barrier-misuse", problem, instruction, lanes.only(twice))
        publishes = Publishes.FENCED if "relaxed" in instruction.parts else Publishes.EVERYTHING
        machine.emit([machine.event(Signal, instruction, lanes, channel, publishes)])
        self.arrived[cta] |= lanes.mask
        self.latest[cta.peers[0]] = machine.event(Flip, instruction, lanes, channel)
        self._finish_if_full(cta)

    def wait(self, instruction: Op, group: Group, lanes: Lanes, segment: Segment) -> Segment | None:
        cta = group.cta
        stuck = lanes.mask & ~self.may_pass[cta]
        if passing := lanes.mask ^ stuck:
            self.may_pass[cta] ^= passing
            self.machine.emit([self.machine.event(Observe, instruction, lanes.only(passing), _channel(cta))])
        if not stuck:
            return segment.next
        waiter = self.scheduler.split(group, stuck)
        self.scheduler.block(waiter, segment.again, instruction, partial(self._obstacle, cta))
        self.waiting[cta.peers[0]].append(waiter)
        return None if waiter is group else segment.next

    def _absent(self, cta: Cta) -> tuple[tuple[int, int], ...]:
        return tuple(
            (peer.index, absent) for peer in cta.peers if (absent := peer.live & ~self.arrived[peer])
        )

    def _finish_if_full(self, cta: Cta) -> None:
        if cta.peers[0] not in self.latest or self._absent(cta):
            return
        self.machine.emit([self.latest.pop(cta.peers[0])])
        for peer in cta.peers:
            self.may_pass[peer] |= self.arrived.pop(peer, 0)
        self.scheduler.wake(self.waiting[cta.peers[0]])

    def _obstacle(self, cta: Cta) -> Obstacle:
        absent = self._absent(cta)
        count = sum(threads.bit_count() for _, threads in absent)
        return Obstacle("the cluster barrier", f"{count} threads never arrived", absent, rank=3)


def lower_cluster_barrier(lowering: Lowering, instruction: Op) -> None:
    barriers = lowering.machine.unit(ClusterBarriers)
    plans, key, reads = lowering.plan(lambda lanes: lanes)
    arrives = {"arrive": True, "wait": False}[instruction.parts[2]]

    def finish(group: Group, segment: Segment) -> Segment | None:
        lanes = plans[key(group.registers)]
        if lanes and not arrives:
            return barriers.wait(instruction, group, lanes, segment)
        if lanes:
            barriers.arrive(instruction, group.cta, lanes)
        return segment.next

    lowering.stop(finish, reads)


def _channel(cta: Cta) -> Channel:
    return Channel("cluster", cta.peers[0].index, 0)
