"""Memory fences and proxy fences (PTX ISA 9.7.13.4). A fence that unknown data may skip orders nothing."""

from unrace.checker.rules.asynchronous.tensor_maps import lower_acquire
from unrace.checker.rules.memory.addressing import reach_of
from unrace.checker.slicing.lowering import Lowering
from unrace.ir import ops
from unrace.ir.ops import Op, StateSpace
from unrace.ordering.events import MemoryFence, ProxyFence, Space

_PROXIED = {StateSpace.SHARED: (Space.SHARED,), StateSpace.GLOBAL: (Space.GLOBAL,)}


def lower_memory_fence(lowering: Lowering, op: ops.MemoryFence) -> None:
    machine, directions = lowering.machine, (op.order.acquires, op.order.releases)
    fields = reach_of(op.scope), *directions, op.sequential, op.only_inits, op.only_shared
    lowering.emit(
        lambda lanes: (
            [] if lanes.maybe else [machine.event(MemoryFence, op, lanes, *fields, op.leaves_stores)]
        )
    )


def lower_proxy_fence(lowering: Lowering, op: ops.AsyncProxyFence) -> None:
    _fence(lowering, op, _PROXIED.get(op.space, (Space.SHARED, Space.GLOBAL)))


def lower_map_fence(lowering: Lowering, op: ops.TensorMapFence) -> None:
    if op.acquires:
        lower_acquire(lowering, op)
    else:
        _fence(lowering, op, (Space.MAPS,))


def _fence(lowering: Lowering, op: Op, spaces: tuple[Space, ...]) -> None:
    lowering.emit(lambda lanes: [lowering.machine.event(ProxyFence, op, lanes, spaces, lanes.maybe)])
