"""Memory fences and proxy fences (PTX ISA 9.7.13.4). A fence that unknown data may skip orders nothing."""

from unrace.checker.rules.asynchronous.tensor_maps import lower_acquire
from unrace.checker.rules.memory.addressing import reach_of
from unrace.checker.slicing.lowering import Lowering
from unrace.ir import ops
from unrace.ir.ops import Op, StateSpace
from unrace.ir.pointers import LOADED
from unrace.ordering.events import MemoryFence, ProxyFence, Space

_PROXIED = {StateSpace.SHARED: (Space.SHARED,), StateSpace.GLOBAL: (Space.GLOBAL,)}


def lower_memory_fence(lowering: Lowering, op: ops.MemoryFence) -> None:
    machine = lowering.machine
    acquires = op.order.acquires and (not op.only_waits or _reads_past_caches(lowering))
    limits = op.only_inits, op.only_shared, op.leaves_stores, ops.WAVE * op.only_waits
    fields = reach_of(op.scope), acquires, op.order.releases, op.sequential, *limits
    lowering.emit(lambda lanes: [] if lanes.maybe else [machine.event(MemoryFence, op, lanes, *fields)])


def _reads_past_caches(lowering: Lowering) -> bool:
    """Whether no cached load can read what a strong write left, so that nothing needs to be invalidated."""
    kernel = lowering.kernel
    strong = (
        op for op in kernel.global_writers if isinstance(op, ops.MemoryOp) and op.order is not ops.Order.WEAK
    )
    written = {buffer for op in strong for buffer in kernel.buffers(kernel.global_addresses[op])}
    cached = {
        buffer
        for op, address in kernel.global_addresses.items()
        if op not in kernel.global_writers and not (isinstance(op, ops.Load) and op.skips_l1)
        for buffer in kernel.buffers(address)
    }
    return not cached or not (written & cached or LOADED in written | cached)


def lower_proxy_fence(lowering: Lowering, op: ops.AsyncProxyFence) -> None:
    _fence(lowering, op, _PROXIED.get(op.space, (Space.SHARED, Space.GLOBAL)))


def lower_map_fence(lowering: Lowering, op: ops.TensorMapFence) -> None:
    if op.acquires:
        lower_acquire(lowering, op)
    else:
        _fence(lowering, op, (Space.MAPS,))


def _fence(lowering: Lowering, op: Op, spaces: tuple[Space, ...]) -> None:
    lowering.emit(lambda lanes: [lowering.machine.event(ProxyFence, op, lanes, spaces, lanes.maybe)])
