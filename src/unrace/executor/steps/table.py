"""To execute a new kind of operation, write a function that makes its steps, and name it here."""

from collections.abc import Callable
from typing import Any

from unrace.executor.bundles import MmaChain
from unrace.executor.simt.operands import Operands
from unrace.executor.simt.strand import Step
from unrace.executor.steps import (
    atomics,
    barriers,
    calls,
    control,
    copies,
    exchanges,
    mbarriers,
    memory,
    registers,
    tensor_copies,
)
from unrace.executor.steps.tensor_cores import matrix_transfers, tcgen05, tensor_memory, warp_mma, wgmma
from unrace.executor.stops import Undefined
from unrace.ir import ops
from unrace.model.threads import WARP, WARPGROUP

_MAKERS: dict[type[ops.Op], Callable[[Any, Operands], Step | list[Step]]] = {
    ops.Compute: registers.compute,
    ops.Move: registers.move,
    ops.Opaque: registers.opaque,
    ops.Exchange: exchanges.exchange,
    ops.Exit: lambda *_: control.leave,
    ops.Trap: calls.trap,
    ops.Call: calls.call,
    ops.Load: memory.load,
    ops.Store: memory.store,
    ops.Fill: memory.fill,
    ops.Atomic: atomics.atomic,
    ops.NamedBarrier: barriers.named_barrier,
    ops.WarpBarrier: barriers.warp_barrier,
    ops.ClusterArrive: barriers.cluster_arrive,
    ops.ClusterWait: barriers.cluster_wait,
    ops.MbarrierInit: mbarriers.initialise,
    ops.MbarrierInvalidate: mbarriers.invalidate,
    ops.MbarrierArrive: mbarriers.arrive,
    ops.MbarrierWait: mbarriers.wait,
    ops.CopyArrive: mbarriers.arrive_after_copies,
    ops.TryCancel: copies.try_cancel,
    ops.QueryCancel: copies.query_cancel,
    ops.AsyncCopy: copies.async_copy,
    ops.RemoteStore: copies.remote_store,
    ops.BulkCopy: lambda op, operands: (tensor_copies.tensor_copy if op.mode else copies.bulk_copy)(
        op, operands
    ),
    ops.TensorMapEdit: tensor_copies.edit_map,
    ops.TensorMapPublish: tensor_copies.publish_map,
    ops.MatrixTransfer: matrix_transfers.matrix_transfer,
    ops.FragmentTransfer: matrix_transfers.fragment_transfer,
    ops.Transpose: matrix_transfers.transpose,
    ops.WarpMma: warp_mma.warp_mma,
    ops.WarpgroupMma: lambda op, operands: wgmma.chain([op], operands),
    MmaChain: lambda op, operands: wgmma.chain(op.links, operands),
    ops.TensorAllocate: tensor_memory.allocate,
    ops.TensorFree: tensor_memory.free,
    ops.TensorTransfer: tensor_memory.transfer,
    ops.TensorCopy: tensor_memory.copy,
    ops.TensorCommit: tensor_memory.commit,
    ops.TensorMma: tcgen05.tensor_mma,
}
# Memory here is sequentially consistent, asynchronous work is done at issue, and launches run one by one.
_WITHOUT_EFFECT = (
    ops.Hint,
    ops.MemoryFence,
    ops.AsyncProxyFence,
    ops.TensorMapFence,
    ops.WarpgroupFence,
    ops.Commit,
    ops.Drain,
    ops.SetRegisters,
    ops.GridWait,
    ops.LaunchDependents,
    ops.TensorRelinquish,
)
# How many threads must have come before any of them goes on.
_COLLECTIVE = dict.fromkeys((ops.WarpgroupMma, MmaChain), WARPGROUP) | dict.fromkeys(
    (
        ops.MatrixTransfer,
        ops.FragmentTransfer,
        ops.Transpose,
        ops.WarpMma,
        ops.TensorAllocate,
        ops.TensorFree,
        ops.TensorTransfer,
        ops.TensorMapPublish,
    ),
    WARP,
)
# Under a guard these are jumped over, since a mask lasts only for one step that runs to its end.
CAN_BLOCK = (ops.Exchange, ops.NamedBarrier, ops.WarpBarrier, ops.ClusterWait, ops.MbarrierWait, ops.Exit)


def steps_for(op: ops.Op, operands: Operands) -> list[Step]:
    kind = type(op)
    if kind not in _MAKERS:
        if isinstance(op, _WITHOUT_EFFECT):
            return []
        raise Undefined(op.reason if isinstance(op, ops.Unknown) else "this instruction cannot be executed")
    made = _MAKERS[kind](op, operands)
    steps = made if isinstance(made, list) else [made]
    return [exchanges.assemble(_COLLECTIVE[kind]), *steps] if kind in _COLLECTIVE else steps
