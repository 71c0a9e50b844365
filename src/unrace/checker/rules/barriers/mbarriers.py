"""Setting up an mbarrier, and arriving on it (PTX ISA 9.7.13.15.9 to 14).

Every use must lie between the init and the inval. An arrival releases what its thread has seen; a relaxed
one, and a bare expect_tx or complete_tx, hand on only what a fence covered.

It can miss: a second init with no inval between is allowed, as CUTLASS does it.
"""

from collections.abc import Iterator

from unrace.checker.rules.barriers.phases import Contribution, Delivery, Phases
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.segments import Group, Segment
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.values import Value
from unrace.hardware.mbarrier import MAX_COUNT, Mbarrier
from unrace.ir import ops
from unrace.model.threads import warps_of
from unrace.ordering.events import Channel, Event, Kind, Publishes, Role, Space

_SETUP = Kind(Space.SHARED, True, role=Role.BARRIER_SETUP)


def channels(
    lowering: Lowering, op: ops.MbarrierOp, lanes: Lanes, address: Value, *values: Value
) -> Iterator[tuple[Lanes, Channel, list[int]]]:
    """The threads, grouped by the barrier that they name and their other operands."""
    phases = lowering.machine.unit(Phases)
    for some, (place, *rest) in lowering.machine.spread(lanes, op, "an mbarrier's operand", address, *values):
        channel = phases.channel(op, some, place + op.barrier.offset, peers=op.reaches_peers)
        yield some, channel, [value & 0xFFFFFFFF for value in rest]


def lower_setup(lowering: Lowering, op: ops.MbarrierInit | ops.MbarrierInvalidate) -> None:
    machine, phases = lowering.machine, lowering.machine.unit(Phases)
    plans = machine.memo(lambda lanes, *values: list(channels(lowering, op, lanes, *values)))

    def run(lanes: Lanes, address: Value, number: Value) -> Iterator[Event]:
        for some, channel, (count,) in plans[lanes, address, number]:
            if not 1 <= count <= MAX_COUNT:
                problem = f"an mbarrier counts 1 to {MAX_COUNT} arrivals, not {count}"
                machine.fail("mbarrier-misuse", problem, op, some)
            if channel.owner != some.cta:
                machine.fail(
                    "mbarrier-misuse", "only its own CTA can set an mbarrier up or invalidate it", op, some
                )
            phases.barriers.pop(channel, None)
            if isinstance(op, ops.MbarrierInit):
                phases.barriers[channel] = Mbarrier(count, count)
                lowering.scheduler.wake(phases.waiting[channel])
            yield phases.touch(op, some, channel, _SETUP)

    count = lowering.read(op.count if isinstance(op, ops.MbarrierInit) else 1)
    lowering.emit(run, lowering.read(op.barrier), count, effect=Effect.SYNC, stateful=True, overwrites=True)


def lower_arrival(lowering: Lowering, op: ops.MbarrierArrive) -> None:
    machine, phases = lowering.machine, lowering.machine.unit(Phases)
    publishes = Publishes.EVERYTHING if op.order.releases else Publishes.FENCED

    def contribution(lanes: Lanes, channel: Channel, counts: list[int]) -> Contribution:
        if max(counts) > MAX_COUNT:
            machine.fail("mbarrier-misuse", f"{max(counts)} is more than an mbarrier can count", op, lanes)
        arrivals, expects, lands = counts
        return Contribution(op, lanes, channel, publishes, arrivals, expects, lands, op.drops)

    def build(lanes: Lanes, *values: Value) -> Delivery:
        first, *others = (contribution(*found) for found in channels(lowering, op, lanes, *values))
        for other in others:
            if warps_of(other.lanes.mask) == warps_of(first.lanes.mask):
                other.twin = phases.use(op, first.lanes, first.channel)
        return Delivery((), [first, *others])

    operands = op.barrier, op.arrivals, op.expects, op.lands
    plans, key, reads = lowering.plan(build, *map(lowering.read, operands))
    state = lowering.result_slot(op.state)

    def finish(group: Group, segment: Segment) -> Segment | None:
        delivery = plans[key(group.registers)]
        for made in delivery.contributions if delivery and state else ():
            if barrier := phases.barriers.get(made.channel):
                if op.must_not_complete and made.arrivals * made.lanes.count >= barrier.pending:
                    machine.fail(
                        "mbarrier-misuse", "a noComplete arrival completes the phase", op, made.lanes
                    )
                assert state
                # The state that a wait takes back stands for the phase; its parity is all that matters.
                lowering.assign(group.registers, state, made.lanes, barrier.phase & 1)
        return phases.deliver(group, segment, delivery)

    lowering.stop(finish, reads)
