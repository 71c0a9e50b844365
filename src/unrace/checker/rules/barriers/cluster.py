"""barrier.cluster: every live thread of a cluster arrives once, and waits later (PTX ISA 9.7.13.3).

An arrival releases what its thread has seen, and the wait acquires it. A relaxed arrival hands on only what a
fence before it covered. Accesses between a thread's arrival and its wait are not ordered by the round.

It can miss: without `.aligned` the barrier also makes a warp's lanes wait for one another.
"""

from dataclasses import dataclass, field
from functools import partial

from unrace.checker.rules.barriers.named import DIVERGENT
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Cta, Machine
from unrace.checker.simt.scheduler import Obstacle, Scheduler
from unrace.checker.simt.segments import Group, Segment
from unrace.checker.slicing.lowering import Lowering
from unrace.hardware.cluster_barrier import ClusterBarrier
from unrace.ir import ops
from unrace.model.threads import WARP, rounded_out
from unrace.ordering.events import Channel, Flip, Observe, Publishes, Reach, Signal


@dataclass(eq=False)
class Cluster:
    channel: Channel
    state: ClusterBarrier
    waiting: list[Group] = field(default_factory=list)
    flip: Flip | None = None  # the end of the open round, in the name of its latest arrival


class ClusterBarriers:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.scheduler = machine, machine.unit(Scheduler)
        self.scheduler.exit_hooks.append(self._finish_if_full)

    def reset(self) -> None:
        self._clusters: dict[Cta, Cluster] = {}

    def arrive(self, op: ops.ClusterArrive, cta: Cta, lanes: Lanes) -> None:
        machine, cluster = self.machine, self._of(cta)
        if twice := cluster.state.arriving_twice(cta.rank, lanes.mask):
            problem = "a thread arrives on the cluster barrier twice without waiting between"
            machine.fail("barrier-misuse", problem, op, lanes.only(twice))
        publishes = Publishes.EVERYTHING if op.order.releases else Publishes.FENCED
        machine.emit([machine.event(Signal, op, lanes, cluster.channel, publishes, reach=Reach.CLUSTER)])
        cluster.state.arrive(cta.rank, lanes.mask)
        cluster.flip = machine.event(Flip, op, lanes, cluster.channel)
        self._finish_if_full(cta)

    def wait(self, op: ops.ClusterWait, group: Group, lanes: Lanes, segment: Segment) -> Segment | None:
        cluster = self._of(group.cta)
        if passing := cluster.state.wait(group.cta.rank, lanes.mask):
            self.machine.emit([self.machine.event(Observe, op, lanes.only(passing), cluster.channel)])
        if passing == lanes.mask:
            return segment.next
        waiter = self.scheduler.split(group, lanes.mask ^ passing)
        self.scheduler.block(waiter, segment.again, op, partial(self._obstacle, group.cta))
        cluster.waiting.append(waiter)
        return None if waiter is group else segment.next

    def _of(self, cta: Cta) -> Cluster:
        first = cta.peers[0]
        if first not in self._clusters:
            self._clusters[first] = Cluster(
                Channel("cluster", first.index, 0), ClusterBarrier(len(cta.peers))
            )
        return self._clusters[first]

    def _finish_if_full(self, cta: Cta) -> None:
        cluster = self._of(cta)
        if cluster.flip and cluster.state.end_round_if_full([peer.live for peer in cta.peers]):
            self.machine.emit([cluster.flip])
            self.scheduler.wake(cluster.waiting)

    def _obstacle(self, cta: Cta) -> Obstacle:
        by_rank = self._of(cta).state.absent([peer.live for peer in cta.peers])
        absent = tuple((peer.index, by_rank[peer.rank]) for peer in cta.peers if by_rank[peer.rank])
        count = sum(threads.bit_count() for threads in by_rank)
        return Obstacle("the cluster barrier", f"{count} threads never arrived", absent, rank=3)


def lower_cluster_barrier(lowering: Lowering, op: ops.ClusterArrive | ops.ClusterWait) -> None:
    barriers = lowering.machine.unit(ClusterBarriers)
    plans, key, reads = lowering.plan(lambda lanes: lanes)

    def finish(group: Group, segment: Segment) -> Segment | None:
        lanes = plans[key(group.registers)]
        if not lanes:
            return segment.next
        if op.aligned and not lanes.fills[WARP]:
            _check_alignment(lowering, op, group, lanes)
        if isinstance(op, ops.ClusterWait):
            return barriers.wait(op, group, lanes, segment)
        barriers.arrive(op, group.cta, lanes)
        return segment.next

    lowering.stop(finish, reads, collective=WARP if op.aligned else 0)


def _check_alignment(lowering: Lowering, op: ops.Op, group: Group, lanes: Lanes) -> None:
    absent = rounded_out(lanes.mask, WARP) & ~lanes.mask
    if absent & (group.cta.live | lowering.scheduler.parted_from(group)):
        lowering.machine.misuse(DIVERGENT, "some lanes of a warp branch round this barrier", op, lanes)
