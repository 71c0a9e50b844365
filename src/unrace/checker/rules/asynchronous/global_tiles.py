"""The global bytes that a bulk copy or a whole warp's matrix transfer moves.

Rule: a tensor copy touches the part of its box that lies inside the tensor (PTX ISA 5.5.3), so a tile at the
edge is no stray access.

Misses nothing: im2col loads, and strided and interleaved copies, are not followed, and count as touching any
byte of their tensor.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from math import gcd, prod

import numpy as np

from unrace.checker.rules.asynchronous.tensor_maps import Map
from unrace.checker.rules.memory.global_accesses import GlobalAccesses
from unrace.checker.rules.memory.shared_memory import SharedMemory
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.values import Known, Unknown, Value
from unrace.checker.varying import distinct, signed
from unrace.footprints.patterns import Pattern
from unrace.hardware.im2col import Walk, places
from unrace.hardware.tensor_maps import masked_runs
from unrace.ir import ops
from unrace.ir.operands import Address
from unrace.model.threads import Indices
from unrace.ordering.events import Access, Kind

_BULK_ALIGNMENT = 16


class GlobalTiles:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.kernel = machine, machine.kernel
        self.accesses, self.of_thread = machine.unit(GlobalAccesses), machine.unit(SharedMemory).of_thread
        self._needs_corners = machine.memo(self._must_follow, stateful=True)
        self._in_whole_chunks = machine.memo(self._rounded_up, stateful=True)
        machine.at_end.append(self._place_all)

    def reset(self) -> None:
        self._log: dict[tuple[ops.BulkCopy, Kind, Lanes, Map, tuple[Known, ...]], int] = {}

    def stretch(
        self, op: ops.BulkCopy, kind: Kind, thread: Lanes, address: Value, offset: int, size: Value
    ) -> list[Access]:
        return self.accesses.stretch(op, kind, thread, address, offset, size, _BULK_ALIGNMENT)

    def masked(
        self, op: ops.BulkCopy, kind: Kind, thread: Lanes, address: Value, size: Value, byte_mask: Value
    ) -> list[Access]:
        """A store with .cp_mask writes the same few bytes of every 16."""
        length, mask = self.machine.spread(thread, op, "a masked copy's bytes", size, byte_mask)[0][1]
        first = op.destination.offset
        return [
            access
            for start, count in masked_runs(mask)
            for chunk in range(first, first + (length & 0xFFFFFFFF), _BULK_ALIGNMENT)
            for access in self.accesses.stretch(
                op, kind, thread, address, chunk + start, count, 1 if start else 16
            )
        ]

    def tile(
        self, op: ops.BulkCopy, kind: Kind, thread: Lanes, tensor_map: Map, corner: Sequence[Value]
    ) -> list[Access]:
        if not self._needs_corners[op, kind, tensor_map]:
            return []
        corner = [self.of_thread(value, thread.first) for value in corner]
        known = tuple(value for value in corner if not isinstance(value, Unknown))
        if unknown := next((value for value in corner if isinstance(value, Unknown)), None):
            self.machine.note_unknown(unknown)
            self.accesses.unplaced(op, kind, unknown, stays_inside=self._fits(tensor_map))
            return []
        self.accesses.memory.note(op, kind)
        if kind.writes:
            tensor_map = self._in_whole_chunks[tensor_map,]
        if not self.machine.focus.as_events:
            key = op, kind, thread, tensor_map, known
            self._log[key] = self._log.get(key, 0) + 1
            return []
        return list(self._events(op, kind, thread, tensor_map, known))

    def _events(
        self, op: ops.BulkCopy, kind: Kind, thread: Lanes, tensor_map: Map, corner: tuple[Known, ...]
    ) -> Iterator[Access]:
        """Of the class's first row. The others stay in it if their tiles are cut and shifted alike."""
        group = self.machine.group
        for pattern, rows, bases in self._clipped(thread, tensor_map, corner, np.flatnonzero(group.alive)):
            has_it = np.isin(np.arange(len(group.alive)), rows)
            group.alive &= has_it == has_it[group.row]
            if has_it[group.row]:
                addresses = np.zeros(len(has_it), np.int64)
                addresses[rows] = bases
                group.shift_by(addresses.view(np.uint64))
                yield self.accesses.event(op, kind, thread, pattern, int(addresses[group.row]), 1)

    def _rounded_up(self, tensor_map: Map) -> Map:
        """On an H200 a store writes all of a row's last 16 bytes, past the tensor's edge."""
        step = 8 * _BULK_ALIGNMENT // gcd(tensor_map.box.element_bits, 8 * _BULK_ALIGNMENT)
        length = self.machine.pool.apply(lambda count: (count + step - 1) // step * step, tensor_map.shape[0])
        wider = tensor_map._replace(shape=(length, *tensor_map.shape[1:]))
        return wider if self._fits(wider) else tensor_map

    def _must_follow(self, op: ops.BulkCopy, kind: Kind, tensor_map: Map) -> bool:
        """A load is safe wherever its tile is, if the tensor lies in its buffer and nothing writes it."""
        place = op.destination if kind.writes else op.source
        unplaced = partial(self.accesses.unplaced, op, kind, stays_inside=self._fits(tensor_map))
        fields = (tensor_map.tensor, *tensor_map.shape, *tensor_map.strides)
        if unknown := next((value for value in fields if isinstance(value, Unknown)), None):
            self.machine.note_unknown(unknown)
            unplaced(unknown)
        elif not tensor_map.shape or ("im2col" in (op.mode or "") and not (kind.writes and tensor_map.walk)):
            unplaced("the addresses of im2col loads, and of strided and interleaved copies, are not followed")
        elif 0 in tensor_map.shape and tensor_map.home is None:
            unplaced("a tensor map's shape is not given")
        elif kind.writes or not self._fits(tensor_map) or self._is_written(tensor_map, place):
            return True
        else:
            self.machine.run.tensors_read[op] = self._extent(tensor_map)
        return False

    def _is_written(self, tensor_map: Map, place: Address) -> bool:
        """Where maps are edited, only the run can tell which tensor a copy reads."""
        allocations = {self.kernel.arguments.allocation_at(end) for end in self._extent(tensor_map)}
        is_apart = len(allocations) == 1 and None not in allocations
        return bool(allocations & self.kernel.written) if is_apart else self.kernel.may_be_written(place)

    def _fits(self, tensor_map: Map) -> bool:
        fields = (tensor_map.tensor, *tensor_map.shape, *tensor_map.strides)
        if any(isinstance(value, Unknown) for value in fields) or not tensor_map.shape:
            return tensor_map.home is None or isinstance(tensor_map.tensor, Unknown)
        return self.kernel.arguments.is_in_bounds(*self._extent(tensor_map))

    def _extent(self, tensor_map: Map) -> tuple[int, int]:
        rows = np.flatnonzero(self.machine.group.alive)
        start, length, *shape = (_in_rows(value, rows) for value in (tensor_map.tensor, *tensor_map.shape))
        end = start + -(-length * tensor_map.box.element_bits // 8)
        for size, stride in zip(shape, tensor_map.strides, strict=True):
            end = end + np.maximum(size - 1, 0) * _in_rows(stride, rows)
        return int(start.min()), int(end.max())

    def _place_all(self) -> None:
        alive = np.flatnonzero(self.machine.group.alive)
        for (op, kind, thread, tensor_map, corner), times in self._log.items():
            for pattern, rows, bases in self._clipped(thread, tensor_map, corner, alive):
                self.accesses.place(
                    op,
                    kind,
                    thread,
                    pattern,
                    self.accesses.spreads(rows, bases),
                    [0] * min(times, 2),
                    1,
                    thread.maybe,
                )

    def _clipped(
        self, thread: Lanes, tensor_map: Map, corner: tuple[Known, ...], rows: Indices
    ) -> list[tuple[Pattern, Indices, Indices]]:
        """For each size to which the box is cut: its pattern, the clusters that have it, and their bases."""
        box, rank = tensor_map.box, len(tensor_map.shape)
        if tensor_map.walk:
            return self._pixels(thread, tensor_map, tensor_map.walk, corner, rows)
        if len(corner) > rank:  # a gather or scatter has a coordinate for each row
            one_row = tensor_map._replace(box=box._replace(extents=(box.extents[0], 1)))
            return [
                each for at in corner[1:] for each in self._clipped(thread, one_row, (corner[0], at), rows)
            ]
        strides = [_in_rows(value, rows) for value in tensor_map.strides]
        firsts, counts = [], []
        for at, extent, size in zip(corner, box.extents, tensor_map.shape, strict=True):
            start = signed(_in_rows(at, rows).view(np.uint64), 32)
            firsts.append(np.maximum(start, 0))
            counts.append(np.maximum(np.minimum(start + extent, _in_rows(size, rows)) - firsts[-1], 0))
        bases = _in_rows(tensor_map.tensor, rows) + firsts[0] * box.element_bits // 8
        bases += sum(first * stride for first, stride in zip(firsts[1:], strides, strict=True))
        examples, which = distinct(*counts, *strides)
        found = []
        for index, example in enumerate(examples.tolist()):
            length, *sizes = (int(count[example]) for count in counts)
            if length * prod(sizes):
                starts = np.zeros(1, np.int64)
                for size, stride in zip(sizes, strides, strict=True):
                    starts = (np.arange(size)[:, None] * stride[example] + starts).ravel()
                size_bytes, chosen = (
                    -(-length * box.element_bits // 8),
                    np.broadcast_to(which == index, len(rows)),
                )
                pattern, least = self.kernel.patterns.place(
                    np.full(len(starts), thread.first), starts, size_bytes
                )
                found.append((pattern, rows[chosen], bases[chosen] + least))
        return found

    def _pixels(
        self, thread: Lanes, tensor_map: Map, walk: Walk, corner: tuple[Known, ...], rows: Indices
    ) -> list[tuple[Pattern, Indices, Indices]]:
        """The same for an im2col store, whose pattern depends on where in an image it starts."""
        box, rank = tensor_map.box, len(corner)
        fields = [signed(_in_rows(at, rows).view(np.uint64), 32) for at in corner]
        fields += [
            _in_rows(each, rows) for each in (*tensor_map.shape, *tensor_map.strides, tensor_map.tensor)
        ]
        found: dict[Pattern, list[tuple[int, int]]] = defaultdict(list)
        for row, values in zip(rows.tolist(), np.stack(fields, axis=1), strict=True):
            first, shape, strides = values[:rank], values[rank : 2 * rank], values[2 * rank : -1]
            starts, inside = places(
                walk.pixels(shape[1:], first[None, 1:], box.extents[1]), shape[1:], strides
            )
            low, high = max(first[0], 0), min(first[0] + box.extents[0], shape[0])
            if low < high and inside.any():
                size_bytes, starts = int(-(-(high - low) * box.element_bits // 8)), starts[inside]
                pattern, least = self.kernel.patterns.place(
                    np.full(len(starts), thread.first), starts, size_bytes
                )
                found[pattern].append((row, values[-1] + low * box.element_bits // 8 + least))
        return [(pattern, np.array(pairs)[:, 0], np.array(pairs)[:, 1]) for pattern, pairs in found.items()]


def _in_rows(value: Value, rows: Indices) -> Indices:
    assert not isinstance(value, Unknown)
    if isinstance(value, int):
        return np.full(len(rows), value, np.uint64).view(np.int64)
    return value.array[rows, 0].view(np.int64)
