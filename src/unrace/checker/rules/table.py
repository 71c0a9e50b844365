"""The rule for each kind of operation. To add one, write its rule and name it here."""

from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any

from unrace.checker.rules import exchanges, outside, registers, waves
from unrace.checker.rules.asynchronous import (
    allocations,
    bulk_copies,
    copies,
    groups,
    tcgen05,
    tensor_maps,
    tensor_transfers,
    wgmma,
)
from unrace.checker.rules.barriers import (
    cluster,
    grid_dependency,
    mbarriers,
    named,
    register_moves,
    waits,
    work_stealing,
)
from unrace.checker.rules.convergence import aligned, member_masks
from unrace.checker.rules.memory import fences, loads, matrices, stores, surfaces
from unrace.checker.slicing.lowering import Lowering
from unrace.ir import ops

Rule = Callable[[Lowering, Any], None]


class Meeting(IntEnum):
    """What an instruction that a warp runs together does for its threads, beyond its own effect."""

    NONE = 0
    CONVERGES = 1  # earlier reads have their values, but nothing is promised about writes
    SHARES_ACQUIRED = 2  # also what one lane has acquired from other warps
    ORDERS = 3


def _lower_unknown(lowering: Lowering, op: ops.Unknown) -> None:
    registers.lower_undecided(lowering, op.reason)


# What each operation does to memory and synchronisation. None means nothing; every kind must be listed.
EFFECTS: dict[type[ops.Op], Rule | None] = {
    ops.Load: loads.lower_load,
    ops.Store: stores.lower_store,
    ops.Atomic: stores.lower_store,
    ops.Fill: stores.lower_fill,
    ops.MatrixTransfer: matrices.lower_matrix_transfer,
    ops.FragmentTransfer: matrices.lower_fragment_transfer,
    ops.MemoryFence: fences.lower_memory_fence,
    ops.AsyncProxyFence: fences.lower_proxy_fence,
    ops.TensorMapFence: fences.lower_map_fence,
    ops.NamedBarrier: named.lower_barrier,
    ops.WarpBarrier: member_masks.lower_masked,
    ops.Exchange: member_masks.lower_masked,
    ops.ClusterArrive: cluster.lower_cluster_barrier,
    ops.ClusterWait: cluster.lower_cluster_barrier,
    ops.MbarrierInit: mbarriers.lower_setup,
    ops.MbarrierInvalidate: mbarriers.lower_setup,
    ops.MbarrierArrive: mbarriers.lower_arrival,
    ops.MbarrierWait: waits.lower_wait,
    ops.SetRegisters: register_moves.lower_register_move,
    ops.GridWait: grid_dependency.lower_grid_wait,
    ops.TryCancel: work_stealing.lower_request,
    ops.Commit: groups.lower_commit,
    ops.Drain: groups.lower_drain,
    ops.AsyncCopy: copies.lower_copy,
    ops.CopyArrive: copies.lower_arrival,
    ops.RemoteStore: copies.lower_remote_store,
    ops.BulkCopy: bulk_copies.lower_bulk_copy,
    ops.TensorMapEdit: tensor_maps.lower_edit,
    ops.TensorMapPublish: tensor_maps.lower_publish,
    ops.WarpgroupFence: wgmma.lower_fence,
    ops.WarpgroupMma: wgmma.lower_product,
    ops.TensorAllocate: allocations.lower_allocation,
    ops.TensorFree: allocations.lower_allocation,
    ops.TensorRelinquish: allocations.lower_relinquish,
    ops.TensorTransfer: tensor_transfers.lower_transfer,
    ops.TensorShift: tcgen05.lower_shift,
    ops.TensorMma: tcgen05.lower_product,
    ops.TensorCopy: tcgen05.lower_copy,
    ops.TensorCommit: tcgen05.lower_commit,
    ops.WaveMeet: waves.lower_meet,
    ops.Call: outside.lower_call,
    ops.Opaque: outside.lower_opaque,
    ops.SurfaceAccess: surfaces.lower_surface_access,
    ops.Unknown: _lower_unknown,
    # These touch only registers.
    **dict.fromkeys((ops.Compute, ops.Move, ops.WarpMma, ops.Transpose, ops.QueryCancel)),
    **dict.fromkeys((ops.Hint, ops.LaunchDependents)),
    **dict.fromkeys((ops.Ballot, ops.LaneRead, ops.WaveMma, ops.WaveTranspose, ops.Shadow, ops.Unshadow)),
    # The slice follows these where they control an effect.
    **dict.fromkeys((ops.Branch, ops.Exit, ops.Trap)),
}
# How a result is computed, where that is more than arithmetic on registers.
RESULTS: dict[type[ops.Op], Rule] = {
    ops.Load: loads.lower_loaded_value,
    ops.Atomic: stores.lower_atomic_value,
    ops.MatrixTransfer: matrices.lower_matrix_value,
    ops.Ballot: waves.lower_ballot,
    ops.Shadow: waves.lower_shadow,
    ops.Unshadow: waves.lower_unshadow,
    ops.LaneRead: waves.lower_lane_read,
    ops.QueryCancel: work_stealing.lower_query,
    ops.Exchange: exchanges.lower_exchange,
}


def effects(lowering: Lowering) -> Iterator[tuple[int, Rule]]:
    """Each position that may have an effect, with its rule. The check of its lanes comes first."""
    yield from ((position, aligned.lower_aligned) for position, _ in lowering.program.find(*aligned.ALIGNED))
    accesses: list[tuple[int, Any]] = lowering.program.find(ops.MemoryOp, ops.BulkCopy)
    yield from ((position, outside.lower_multimem) for position, op in accesses if op.multimem)
    for kind, positions in lowering.program.by_type.items():
        if rule := EFFECTS[kind]:
            yield from ((position, rule) for position in positions)


def lower_result(lowering: Lowering, op: ops.Op) -> None:
    if isinstance(op, ops.Load) and op.multimem:
        registers.lower_opaque(lowering, op)
    else:
        RESULTS.get(type(op), registers.lower_value)(lowering, op)


def meetings(lowering: Lowering) -> dict[int, Meeting]:
    """By position."""
    find = lowering.program.find
    found = {at: Meeting.ORDERS for at, _ in find(ops.WarpMma, ops.Transpose, ops.FragmentTransfer)}
    for at, op in find(ops.Exchange):
        if op.kind != "active_mask":
            found[at] = Meeting.SHARES_ACQUIRED if _broadcasts_a_flag(lowering, op) else Meeting.CONVERGES
    return found


def _broadcasts_a_flag(lowering: Lowering, op: ops.Exchange) -> bool:
    """Cooperative groups let one lane acquire for its warp, and shuffle what it read to the rest."""
    writers = (each for name in op.sources[:1] for each in lowering.program.written_by(name))
    return op.kind == "shuffle" and any(
        isinstance(each, ops.Load | ops.Atomic) and each.order.acquires for each in writers
    )
