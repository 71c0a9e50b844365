"""Memory fences and proxy fences."""

from unrace.checker.rules.asynchronous.tensor_maps import lower_acquire
from unrace.checker.slicing.lowering import Lowering
from unrace.ir import ops
from unrace.ir.ops import Op, Scope, StateSpace
from unrace.ordering.events import MemoryFence, ProxyFence, Space

_PROXIED = {StateSpace.SHARED: (Space.SHARED,), StateSpace.GLOBAL: (Space.GLOBAL,)}


def lower_memory_fence(lowering: Lowering, op: ops.MemoryFence) -> None:
    machine, fields = lowering.machine, (int(op.scope > Scope.CTA), op.only_inits)
    lowering.emit(lambda lanes: [] if lanes.maybe else [machine.event(MemoryFence, op, lanes, *fields)])


def lower_proxy_fence(lowering: Lowering, op: ops.AsyncProxyFence) -> None:
    _fence(lowering, op, _PROXIED.get(op.space, (Space.SHARED, Space.GLOBAL)))


def lower_map_fence(lowering: Lowering, op: ops.TensorMapFence) -> None:
    if op.acquires:
        lower_acquire(lowering, op)
    else:
        _fence(lowering, op, (Space.MAPS,))


def _fence(lowering: Lowering, op: Op, spaces: tuple[Space, ...]) -> None:
    lowering.emit(lambda lanes: [lowering.machine.event(ProxyFence, op, lanes, spaces, lanes.maybe)])
