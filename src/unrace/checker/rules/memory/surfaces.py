"""Surface loads, stores and reductions (PTX ISA 9.7.11).

The memory model leaves surfaces out, so no barrier is known to order two such accesses. A launch is decided
if no two threads meet at a texel that one of them writes; if they do, it is incomplete.

It can miss: texels that meet by clamping, and surfaces that overlap one another or a buffer.
"""

import numpy as np

from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Cta, Machine
from unrace.checker.simt.scheduler import Scheduler
from unrace.checker.slicing.lowering import Lowering
from unrace.checker.values import Array, Unknown, Value
from unrace.ir import ops

MAX_TEXELS = 1 << 22
_MIX = np.uint64(0x9E3779B97F4A7C15)
_ANYONE = -1  # stands for the thread of a reduction, since reductions may meet


class Surfaces:
    """Its records outlast a run, since they cover the grid."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        accesses = [op for _, op in machine.kernel.program.find(ops.SurfaceAccess)]
        self.is_written = any(op.action != "load" for op in accesses)
        self.mixes_units = len({op.size_bytes is None for op in accesses}) > 1
        self._unit = min(op.size_bytes or 1 for op in accesses)
        self._handles: dict[object, int] = {}
        self._records: list[tuple[Array, Array, ops.SurfaceAccess]] = []  # texels, and who touches each
        self._texels = self._compared = 0
        machine.unit(Scheduler).exit_hooks.append(self._compare)

    def reset(self) -> None:
        pass

    def record(self, op: ops.SurfaceAccess, lanes: Lanes, handle: Value, *coordinates: Value) -> tuple[()]:
        machine, kernel = self.machine, self.machine.kernel
        rows = np.flatnonzero(machine.group.alive)
        pieces = (op.size_bytes or 1) // self._unit if op.size_bytes else 1
        self._texels += len(rows) * lanes.count * pieces
        if isinstance(handle, Unknown) and all(source.missing for source in handle.sources):
            handle = self._handles.setdefault(handle, len(self._handles) + (1 << 63))
        if unknown := next((each for each in (handle, *coordinates) if isinstance(each, Unknown)), None):
            machine.ask_for(unknown)
            machine.gap(op, machine.explain(unknown, "a place on a surface"))
        elif self.mixes_units or self._texels > MAX_TEXELS:
            reason = "by bytes and by texels" if self.mixes_units else f"at over {MAX_TEXELS:,} places"
            machine.gap(op, f"surfaces are addressed {reason}")
        else:
            surface, x, *others = (_dense(each, rows, lanes) for each in (handle, *coordinates))
            for other in others:
                surface = (surface ^ surface >> 29) * _MIX + (other & 0xFFFFFFFF)
            first = (surface ^ surface >> 29) * _MIX + (x & 0xFFFFFFFF) // (
                self._unit if op.size_bytes else 1
            )
            ctas = machine.group.clusters[rows, None] * kernel.cluster_size + machine.ctas[lanes.cta].rank
            who = np.where(op.action == "reduce", _ANYONE, ctas * kernel.threads + lanes.threads).ravel()
            self._records += [(first.ravel() + piece, who, op) for piece in range(pieces)]
        return ()

    def _compare(self, cta: Cta) -> None:
        if any(peer.live for peer in cta.peers) or self._compared == len(self._records):
            return
        self._compared = len(self._records)
        texels, who = (np.concatenate([record[column] for record in self._records]) for column in (0, 1))
        which = np.repeat(np.arange(len(self._records)), [len(record[0]) for record in self._records])
        order = np.lexsort((who, texels))
        texels, who, which = texels[order], who[order], which[order]
        writes = np.array([op.action != "load" for *_, op in self._records])[which]
        shared = texels[1:][(texels[1:] == texels[:-1]) & (who[1:] != who[:-1])]
        for at in np.flatnonzero(writes & np.isin(texels, shared))[:1]:
            reason = "several threads touch a texel that this writes, and nothing is known to order them"
            self.machine.gap(self._records[which[at]][2], reason)


def _dense(value: Value, rows: Array, lanes: Lanes) -> Array:
    assert not isinstance(value, Unknown)
    array = np.array([[value]], np.uint64) if isinstance(value, int) else value.at(lanes.threads)
    return np.broadcast_to(array[rows] if len(array) > 1 else array, (len(rows), lanes.count))


def lower_surface_access(lowering: Lowering, op: ops.SurfaceAccess) -> None:
    machine = lowering.machine
    if machine.focus.skips_shared or not (surfaces := machine.unit(Surfaces)).is_written:
        return
    machine.assume("surfaces do not overlap one another or a buffer, and coordinates lie inside them")
    for axis in "xyz":
        lowering.read("%ctaid." + axis)  # so that every cluster gets a row, though all may do the same
    slots = map(lowering.read, (op.surface, *op.coordinates))
    lowering.emit(lambda *values: surfaces.record(op, *values), *slots, stateful=True)
