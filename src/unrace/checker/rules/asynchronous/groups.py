"""Commits and waits: the groups in which asynchronous work finishes (PTX ISA 9.7.9.25.1, 9.7.15.7, 9.7.16.8).

Groups belong to a thread and finish in order. A wait retires all but the newest few, and informs only the
threads that run it.

It can miss: nothing. A wait that keeps more than MAX_PENDING_GROUPS is taken to retire none.
"""

from unrace.checker.rules.convergence.aligned import QUEUE_WIDTHS
from unrace.checker.simt.lanes import Lanes
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.ir import ops
from unrace.ir.ops import Queue
from unrace.ordering.events import Commit, Done, Drain, Event

MAX_PENDING_GROUPS = 64
_EVERYTHING = -1  # as a Drain's `keep`: also the work in no group
_ACCESSES = {
    Queue.COPIES: (Done.COPY_GROUP,),
    Queue.LDS: (Done.LDS_GROUP,),
    Queue.BULK: (Done.BULK_READ, Done.BULK_WRITE),
    Queue.BULK_READS: (Done.BULK_READ,),
    Queue.WGMMA: (Done.MMA_GROUP,),
    Queue.TENSOR_LOADS: (Done.TENSOR_LOAD,),
    Queue.TENSOR_STORES: (Done.TENSOR_STORE,),
}


def lower_commit(lowering: Lowering, op: ops.Commit | ops.Drain) -> None:
    """A group that may or may not be committed changes what every later wait covers, so it is no guess."""
    machine, together = lowering.machine, QUEUE_WIDTHS.get(op.queue, 0)
    if together and machine.focus.skips_shared:
        return
    lowering.emit(
        lambda lanes: [machine.event(Commit, op, lanes, _ACCESSES[op.queue])],
        effect=Effect.SYNC,
        collective=together,
    )


def lower_drain(lowering: Lowering, op: ops.Drain) -> None:
    machine, together = lowering.machine, QUEUE_WIDTHS.get(op.queue, 0)
    if together and machine.focus.skips_shared:
        return
    keep = _EVERYTHING if op.uncommitted else op.keep
    if op.uncommitted and op.queue is Queue.COPIES:
        lower_commit(lowering, op)  # wait_all is a commit and then a wait
        keep = 0

    def build(lanes: Lanes) -> list[Event]:
        if keep > MAX_PENDING_GROUPS:
            return []
        return [machine.event(Drain, op, lanes, _ACCESSES[op.queue], keep, None, lanes.maybe)]

    lowering.emit(build, collective=together)
