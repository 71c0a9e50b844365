"""The part that an operation plays in synchronisation."""

from dataclasses import dataclass

from unrace.ir import ops
from unrace.ir.ops import Op, Order, Queue, StateSpace


@dataclass(frozen=True)
class GroupKind:
    """Asynchronous operations that a thread commits in groups, and waits for by count, with their PTX."""

    queues: tuple[Queue, ...]
    commit: str
    wait: str

    def is_commit(self, op: Op) -> bool:
        return isinstance(op, ops.Commit) and op.queue in self.queues

    def is_wait(self, op: Op) -> bool:
        return isinstance(op, ops.Drain) and op.queue in self.queues and not op.uncommitted


WGMMA = GroupKind((Queue.WGMMA,), "wgmma.commit_group.sync.aligned", "wgmma.wait_group.sync.aligned")
COPY = GroupKind((Queue.COPIES,), "cp.async.commit_group", "cp.async.wait_group")
BULK = GroupKind((Queue.BULK, Queue.BULK_READS), "cp.async.bulk.commit_group", "cp.async.bulk.wait_group")
_TENSOR_QUEUES = (Queue.TENSOR_LOADS, Queue.TENSOR_STORES)


def group_kind(op: Op) -> GroupKind | None:
    if isinstance(op, ops.BulkCopy):
        return BULK if op.barrier is None else None
    return WGMMA if isinstance(op, ops.WarpgroupMma) else COPY if isinstance(op, ops.AsyncCopy) else None


def is_cta_barrier(op: Op) -> bool:
    """One of the CTA's sixteen, whether it blocks or only arrives."""
    return isinstance(op, ops.NamedBarrier)


def is_poll(op: Op) -> bool:
    return isinstance(op, ops.MbarrierWait)


def is_release(op: Op) -> bool:
    """Whether it tells other threads that this one has come this far."""
    if isinstance(op, ops.MbarrierArrive):
        return op.arrivals != 0
    return isinstance(op, ops.NamedBarrier | ops.WarpBarrier | ops.ClusterArrive | ops.CopyArrive)


def is_acquire(op: Op) -> bool:
    """Whether it waits for other threads."""
    if isinstance(op, ops.NamedBarrier):
        return op.waits
    return isinstance(op, ops.MbarrierWait | ops.ClusterWait | ops.WarpBarrier)


def is_exit(op: Op) -> bool:
    return isinstance(op, ops.Exit)


def is_group_wait(op: Op) -> bool:
    return isinstance(op, ops.Drain) and op.queue not in _TENSOR_QUEUES


def is_tensor_memory_wait(op: Op) -> bool:
    return isinstance(op, ops.Drain) and op.queue in _TENSOR_QUEUES


def pending_groups(wait: Op) -> int:
    """How many groups a wait lets stay in flight."""
    return wait.keep if isinstance(wait, ops.Drain) else 0


def state_space(op: Op) -> StateSpace | None:
    """The space that an access names, or that a copy writes."""
    if isinstance(op, ops.MemoryOp | ops.MatrixTransfer | ops.FragmentTransfer | ops.TensorMapEdit):
        return op.space
    if isinstance(op, ops.BulkCopy):
        return op.to_space
    return StateSpace.SHARED if isinstance(op, ops.AsyncCopy | ops.Fill | ops.MbarrierOp) else None


def is_plain_access(op: Op) -> bool:
    """A load or store that orders nothing and that no other thread can be waiting for."""
    return isinstance(op, ops.Load | ops.Store) and op.order is Order.WEAK


def is_arithmetic(op: Op) -> bool:
    """Whether it only computes registers from registers and parameters."""
    return isinstance(op, ops.Compute | ops.Move) or (
        isinstance(op, ops.Load) and op.space is StateSpace.PARAM
    )
