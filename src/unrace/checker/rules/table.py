"""The instruction table. To add an instruction, write its rule and name it here."""

from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any

from unrace.checker.rules import exchanges as warps
from unrace.checker.rules import registers
from unrace.checker.rules.asynchronous import copies, tcgen05, tensor_maps, wgmma
from unrace.checker.rules.barriers import grid_control, mbarriers
from unrace.checker.rules.barriers import named as barriers
from unrace.checker.rules.memory import fences, loads, matrices, stores
from unrace.checker.slicing.lowering import Lowering
from unrace.ir import ops
from unrace.ir.ops import Op

Rule = Callable[[Lowering, Any], None]


class Meeting(IntEnum):
    """What an instruction that a warp runs together does for its threads, beyond its own effect."""

    NONE = 0
    CONVERGES = 1  # earlier reads have their values, but nothing is promised about writes
    ORDERS = 2


MEETINGS = dict.fromkeys(("shfl", "vote", "elect", "match", "redux"), Meeting.CONVERGES)
MEETINGS |= dict.fromkeys(("mma", "wmma", "movmatrix"), Meeting.ORDERS)

# What an instruction does to memory and synchronisation.
EFFECTS: dict[str, Rule] = {
    "ld": loads.lower_load,
    "ldu": loads.lower_load,
    "bar": barriers.lower_barrier,
    "barrier": barriers.lower_barrier,
    "mbarrier": mbarriers.lower_mbarrier,
    "cp": copies.lower_copy,
    "tensormap": tensor_maps.lower_edit,
    "wgmma": wgmma.lower_wgmma,
    "tcgen05": tcgen05.lower_tcgen05,
    "setmaxnreg": grid_control.lower_register_move,
    "griddepcontrol": grid_control.lower_dependency,
    "clusterlaunchcontrol": grid_control.lower_work_request,
}
BY_TYPE: dict[type, Rule] = {
    ops.Store: stores.lower_store,
    ops.Atomic: stores.lower_store,
    ops.Fill: stores.lower_fill,
    ops.RemoteStore: mbarriers.lower_remote_store,
    ops.MatrixTransfer: matrices.lower_matrix_transfer,
    ops.FragmentTransfer: matrices.lower_fragment_transfer,
    ops.MemoryFence: fences.lower_memory_fence,
    ops.AsyncProxyFence: fences.lower_proxy_fence,
    ops.TensorMapFence: fences.lower_map_fence,
}
# How its result is computed, where that is more than arithmetic on registers.
RESULTS: dict[str, Rule] = {
    "ld": loads.lower_loaded_value,
    "ldu": loads.lower_loaded_value,
    "atom": stores.lower_atomic_value,
    "clusterlaunchcontrol": grid_control.lower_work_query,
    **dict.fromkeys(("shfl", "vote", "elect", "match", "redux", "activemask"), warps.lower_exchange),
}
_HARMLESS_CALLS = ("vprintf", "malloc", "free")


def effects(lowering: Lowering) -> Iterator[tuple[int, Rule]]:
    """Each position that may have an effect, with its rule."""
    body = lowering.program.body
    for kind, positions in lowering.program.by_type.items():
        if kind in (ops.Compute, ops.Move, ops.Exchange, ops.WarpMma, ops.Transpose, ops.Hint, ops.Opaque):
            continue
        for position in positions:
            op = body[position]
            if kind is ops.Unknown or (isinstance(op, ops.Call) and op.callee not in _HARMLESS_CALLS):
                yield position, lower_unknown
            elif kind in BY_TYPE:
                yield position, BY_TYPE[kind]
            elif op.parts[0] in EFFECTS:
                yield position, EFFECTS[op.parts[0]]


def lower_result(lowering: Lowering, instruction: Op) -> None:
    if isinstance(instruction, ops.Unknown | ops.Opaque | ops.Call):
        registers.lower_opaque(lowering, instruction)
        return
    RESULTS.get(instruction.parts[0], registers.lower_value)(lowering, instruction)


def lower_unknown(lowering: Lowering, instruction: Op) -> None:
    if isinstance(instruction, ops.Call):
        target = instruction.callee
        reason = f"this call cannot be followed: its target {target} is external, indirect or recursive"
    else:
        assert isinstance(instruction, ops.Unknown)
        reason = instruction.reason
    registers.lower_undecided(lowering, reason)
