"""clusterlaunchcontrol: a running cluster takes over one that has not started (PTX ISA 9.7.13.17 and 18).

The answer is a 16-byte write in the async proxy, which counts on an mbarrier. A thread that has seen a
request fail must make no other.

It can miss: faults that need the clusters to be dealt out in another way than the two that are tried.
"""

from collections import Counter
from functools import partial
from typing import Any

from unrace.checker.kernel import coordinates
from unrace.checker.outcomes import Party
from unrace.checker.rules.barriers.mbarriers import channels
from unrace.checker.rules.barriers.phases import Contribution, Delivery, Phases
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Cta, Machine
from unrace.checker.simt.scheduler import Scheduler
from unrace.checker.simt.segments import Group, Segment
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.values import Unknown, Value, where
from unrace.ir import ops
from unrace.ordering.events import Access, Done, Kind, Publishes, Space

_RESPONSE_BYTES = 16
_RESPONSE = Kind(Space.SHARED, True, Done.SIGNAL, async_proxy=True)


class WorkQueue:
    """Answers requests to cancel a cluster: the resident ones take the rest in turn."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def reset(self) -> None:
        self.requests: Counter[int] = Counter()  # by a cluster's first CTA
        self.refused: dict[int, Party] = {}  # by CTA: who has seen a request fail

    def next_answer(self, cta: Cta) -> Value:
        """One more than the number of the cancelled cluster, or 0 if none is left."""
        machine, total, first = self.machine, self.machine.kernel.clusters, cta.peers[0].index
        self.requests[first] += 1
        if not machine.resident_clusters:
            return 0
        ahead = self.requests[first] * machine.resident_clusters
        cluster = machine.run.cluster_of[first] if machine.focus.as_events else machine.group.cluster
        return machine.pool.apply(lambda own: where(own + ahead < total, own + ahead + 1, 0), cluster)

    def note_answer(self, op: ops.Op, lanes: Lanes, is_cancelled: Value) -> tuple[()]:
        if not isinstance(is_cancelled, Unknown) and not lanes.maybe:
            failed = lanes.mask & ~self.machine.true_in[is_cancelled, lanes]
            known = self.refused[lanes.cta].mask if lanes.cta in self.refused else 0
            self.refused[lanes.cta] = Party(op, lanes.cta, failed | known, "this sees a request fail")
        return ()

    def check_request(self, op: ops.Op, lanes: Lanes) -> None:
        if (seen := self.refused.get(lanes.cta)) and seen.mask & lanes.mask:
            self.machine.misuse("request-after-refusal", "", op, lanes, seen)


def lower_request(lowering: Lowering, op: ops.TryCancel) -> None:
    machine, address = lowering.machine, op.address
    shared, phases, queue = machine.unit(SharedMemory), machine.unit(Phases), machine.unit(WorkQueue)

    def build(lanes: Lanes, barrier: Value, place: Value) -> Delivery:
        contributions = []
        everyone = [peer.index for peer in machine.ctas[lanes.cta].peers]
        for some, channel, (start,) in channels(lowering, op, lanes, barrier, place):
            for thread in some.units(1):
                for owner in everyone if op.multicasts else [lanes.cta]:
                    pattern, at = shared.stretch(thread, _RESPONSE_BYTES), start + address.offset
                    writes = tuple(shared.pieces(op, thread, pattern, at, _RESPONSE, align=16, owner=owner))
                    fields = op, thread, channel._replace(owner=owner), Publishes.CARRIED
                    contributions.append(Contribution(*fields, lands=_RESPONSE_BYTES, carried=writes))
        return Delivery(tuple(write for made in contributions for write in made.carried), contributions)

    plans, key, reads = lowering.plan(build, lowering.read(op.barrier), lowering.read(address))

    def finish(group: Group, segment: Segment) -> Segment | None:
        delivery = plans[key(group.registers)]
        happens = delivery and all(made.channel in phases.barriers for made in delivery.contributions)
        after = phases.deliver(group, segment, delivery)
        answer = queue.next_answer(group.cta) if happens else 0
        for write in delivery.accesses if happens else ():
            assert isinstance(write, Access)
            queue.check_request(op, group.lanes.only(write.mask))
            shared.cells[write.owner].write(write.base, 8, answer)
            shared.cells[write.owner].write(write.base + 8, 8, 0)
            machine.unit(Scheduler).changes += 1
        return after

    lowering.stop(finish, reads)


def lower_query(lowering: Lowering, op: ops.QueryCancel) -> None:
    kernel, pool, answer = lowering.kernel, lowering.pool, lowering.read(op.answer[0])
    if not op.axes:
        table = pool.memo("is cancelled", lambda: partial(pool.apply, lambda number: number != 0))
        lowering.define(op.destinations[0], table, answer)
        note = partial(lowering.machine.unit(WorkQueue).note_answer, op)
        lowering.emit(note, lowering.compute(table, answer), effect=Effect.NONE, stateful=True)
        return

    def first_cta(number: Any, axis: int) -> Any:
        return coordinates(where(number, number - 1, 0), kernel.cluster_grid)[axis] * kernel.cluster[axis]

    for target, axis in zip(op.destinations, op.axes, strict=False):
        lowering.define(
            target,
            pool.memo("first cta", lambda: partial(pool.apply, first_cta)),
            answer,
            lowering.read(axis),
        )
