"""Follows data through copies, matrix loads and stores, and the tensor cores.

A product's element depends on its row of A, its column of B and its old value. Where a layout is not spelled
out here, every result may depend on every operand.
"""

import numpy as np

from unrace.checker.judging.dataflow.domain import Array, Bytes, as_bytes, as_words
from unrace.checker.judging.dataflow.memories import CELL_BYTES
from unrace.checker.judging.dataflow.replay import Place, Replay, Step
from unrace.hardware import fragments, tensor_memory
from unrace.hardware.matrix_descriptors import CHUNK_BYTES, first_rows
from unrace.hardware.tensor_memory import LANES
from unrace.ir import ops
from unrace.ir.operands import Address, Vector
from unrace.ir.ops import StateSpace
from unrace.model.threads import WARP, WARPGROUP, Indices
from unrace.ordering.events import Access, Space

_ROWS_PER_WARP = 16


class Transfers(Replay):
    def touch_memory(self, step: Step) -> list[Array]:
        match op := step.ran.origin:
            case ops.MatrixTransfer() if op.shape == "m8n8" and not op.formats[1:]:
                return self._matrices(step, op)
            case ops.TensorTransfer() if step.known[0] is not None and not op.reduction:
                return self._cells(step, op, step.known[0][0].view(np.int64) + op.address.offset)
            case ops.WarpgroupMma():
                return self._warpgroup_product(step, op)
            case ops.AsyncCopy():
                self.store(step, StateSpace.SHARED, op.destination, self._copied(step, op), False)
            case ops.RemoteStore(reduction=None):
                data = as_bytes(
                    [self.lanes.full(each) for each in step.inputs[1:]], op.size_bytes // len(op.values)
                )
                self.store(step, StateSpace.SHARED, op.address, data, True)
            case ops.Atomic() | ops.RemoteStore():
                return self._update(step, op)
            case ops.BulkCopy():
                self._bulk_copy(step, op)
            case ops.TensorMma():
                self._tensor_product(step, op)
            case ops.Fill():
                for access in step.accesses:
                    self.overwritten(access)
            case ops.FragmentTransfer():
                return self._fragments(step, op)
            case ops.MatrixTransfer() | ops.TensorTransfer() | ops.TensorCopy():
                return self._loosely(step, op)
            case _:
                return super().touch_memory(step)
        return []

    def left_chip(self, step: Step, data: Bytes, *, is_exact: bool) -> None:
        """Sees what a whole warp, or a copy by tensor map, stores to global memory."""

    def tile_stored(self, step: Step, data: Bytes) -> None:
        """Sees the registers that a whole warp stores to shared memory."""

    def _read(self, step: Step, access: Access) -> Bytes:
        return self.taken(step, self.memories.read(access))

    def _whole(self, data: Bytes) -> Array:
        """By row, in one column. Every byte of a result is sure to depend on it only if that holds for
        all."""
        return self.domain.fold(data.reshape(len(data), 1, -1))

    def _fill(self, access: Access, whole: Array) -> None:
        memory, places = self.memories.under(access)
        memory[:, places.ravel()] = self.spread(whole, places.size)[:, 0]

    def _matrices(self, step: Step, op: ops.MatrixTransfer) -> list[Array]:
        step = step._replace(threads=step.threads[step.threads % WARP < op.rows])
        if not len(step.threads):
            return []
        if not op.writes:
            return self.lanes.loaded_matrices(op, self.load(step, op.space, op.address, 16, False))
        self.store(step, op.space, op.address, self.lanes.stored_matrices(op, step.inputs[1:]), False)
        return []

    def _copied(self, step: Step, op: ops.AsyncCopy) -> Bytes:
        data, limit = self.inputs_at(step, op.source, op.size_bytes, 1), step.known[2]
        if limit is None:
            return self.spread(self.domain.combine(self.domain.fold(data), step.inputs[2]), op.size_bytes)
        taken = (1 - (limit & 1)) * op.size_bytes if self.dependences.is_predicate(op.limit) else limit
        return data * (np.arange(op.size_bytes, dtype=np.uint64) < taken[:, :, None])

    def _update(self, step: Step, op: ops.Atomic | ops.RemoteStore) -> list[Array]:
        space = op.space if isinstance(op, ops.Atomic) else StateSpace.SHARED
        old = self.load(step, space, op.address, op.size_bytes, op.reaches_peers)
        old_value = self.domain.combine(self.domain.fold(old), self.unfollowed(step.ran, self.lanes.thread))
        replaces = isinstance(op, ops.Atomic) and op.update == "exch"
        new = self.domain.combine(*step.inputs[1:], *[old_value] * (not replaces))
        self.store(step, space, op.address, self.spread(new, op.size_bytes), op.reaches_peers)
        return [self.domain.combine(old_value, salt=index) for index in range(len(op.results))]

    def _cells(self, step: Step, op: ops.TensorTransfer, addresses: Indices) -> list[Array]:
        lanes, columns, offsets = fragments.tensor_memory_cells(
            op.shape, len(op.registers), op.second_half or 0, op.packed
        )
        threads, lane = step.threads, step.threads % WARP
        rows = threads // WARP % 4 * WARP + (addresses[threads] >> 16) % WARP + lanes[lane]
        cells = (((addresses[threads] & 0xFFFF) + columns[lane]) * LANES + rows)[:, None] + offsets
        bytes_ = np.array(
            [0, 1, LANES * CELL_BYTES, LANES * CELL_BYTES + 1] if op.packed else range(CELL_BYTES)
        )
        memory = self.memories.of("tensor", step.ran.cta)
        places = np.clip(cells[:, :, None] * CELL_BYTES + bytes_, -1, memory.shape[1] - 1).reshape(
            len(threads), -1
        )
        if op.writes:
            data = as_bytes([self.lanes.full(each) for each in step.inputs[1:]], CELL_BYTES)[:, threads]
            self.stored(step, Place("tensor", step.ran.cta, threads, cells[:, 0] * CELL_BYTES), data)
            memory[:, places] = data
            return []
        data = np.zeros((self.domain.rows, self.lanes.width, places.shape[1]), np.uint8)
        data[:, threads] = self.taken(step, memory[:, places])
        return as_words(data, CELL_BYTES)

    def _bulk_copy(self, step: Step, op: ops.BulkCopy) -> None:
        writes = [access for access in step.accesses if access.kind.writes]
        reads = [self._read(step, access) for access in step.accesses if not access.kind.writes]
        for access in writes:
            memory, places = self.memories.under(access)
            data = reads[0] if reads else self._fetched(step, op, int(access.pattern.threads[0]), places.size)
            if op.reduction:
                self._fill(
                    access, self.domain.combine(self._whole(data), self._whole(self._read(step, access)))
                )
            else:
                memory[:, places.ravel()] = data.reshape(len(data), -1)
        for data in () if writes else reads:
            if op.byte_mask is None:
                self.left_chip(step, data.reshape(len(data), -1, CHUNK_BYTES), is_exact=not op.mode)
            else:
                self.left_chip(step, data.reshape(len(data), 1, -1), is_exact=False)

    def _fetched(self, step: Step, op: ops.BulkCopy, thread: int, size: int) -> Bytes:
        source = step.known[1]
        if source is not None and not op.mode:
            data = self.named(source[0, thread : thread + 1] + (op.source.offset & (1 << 64) - 1), size)
        else:
            place = [each[:, thread : thread + 1] for each in (step.inputs[1], *step.inputs[3:])]
            data = self.spread(self.domain.combine(*place, salt=op.source.offset & 0xFFFF), size)
        if not self.kernel.may_be_written(op.source):
            return data
        return self.changeable(step.ran, data, self.nothing[:, :1])

    def _by_row(self, data: Bytes, count: int, layout: tuple[int, int, bool]) -> Array:
        """From the chunks of one matrix after another, to an entry for each matrix and row."""
        _, element_bytes, mn_major = layout
        rows = first_rows(range(count), *layout)[:, None] + np.arange(CHUNK_BYTES) // element_bytes * mn_major
        ordered = data.reshape(len(data), -1, rows.size)[:, :, np.argsort(rows.ravel(), kind="stable")]
        return self.domain.fold(ordered.reshape(*ordered.shape[:2], int(rows.max()) + 1, -1))[:, :, :count]

    def _for_each_warp(self, step: Step, access: Access, count: int, layout: tuple[int, int, bool]) -> Array:
        found = np.zeros((self.domain.rows, self.lanes.width // WARP, count), np.uint64)
        warps = list(dict.fromkeys((access.pattern.threads // WARP).tolist()))
        found[:, warps] = self._by_row(self._read(step, access), count, layout)
        return found

    def _warpgroup_product(self, step: Step, op: ops.WarpgroupMma) -> list[Array]:
        count, accumulates = len(op.accumulator), step.known[0]
        old, a = step.inputs[2 : 2 + count], step.inputs[2 + count :]
        if len(step.accesses) != 1 + (not isinstance(op.a, Vector)) or op.sparsity:
            return self._loosely(step, op)
        if isinstance(op.a, Vector):
            rows = self.lanes.rows_of(a, _ROWS_PER_WARP)
        else:
            rows = self._for_each_warp(
                step, step.accesses[0], _ROWS_PER_WARP, (32, op.element_bytes, op.transposed[0])
            )
        columns = self._for_each_warp(
            step, step.accesses[-1], op.shape[1], (32, op.element_bytes, op.transposed[1])
        )
        if accumulates is None:
            old = [self.domain.choose(step.inputs[0], each, self.nothing) for each in old]
        elif not (accumulates[0, step.threads] & 1).any():
            old = []
        return self.lanes.accumulate(rows, columns, old, count)

    def _tensor_product(self, step: Step, op: ops.TensorMma) -> None:
        domain, (accumulates, descriptor) = self.domain, step.known
        results = [access for access in step.accesses if access.kind.writes]
        if descriptor is None or not results:
            return
        shape = tensor_memory.mma_shape(int(descriptor[0, step.threads[0]]), op.kind, 1 + op.paired)
        reads = [access for access in step.accesses if not access.kind.writes]
        by_owner = [[access for access in reads if access.owner == result.owner] for result in results]
        is_plain = shape.rows == LANES and len(results) == 1 + op.paired and not op.weight_stationary
        is_full = all(
            len(each.pattern.starts) * each.pattern.size == LANES * shape.columns for each in results
        )
        if not is_plain or not is_full or op.metadata or any(len(each) < 2 for each in by_owner):
            self._loosely(step, op)
            return
        layout = shape.b_bytes, shape.element_bytes, shape.b_mn_major
        halves = [self._by_row(self._read(step, each[1]), shape.b_rows, layout)[:, 0] for each in by_owner]
        columns = np.hstack(halves[::-1] if results[0].owner > results[-1].owner else halves)
        extras = [
            domain.loosen(self._whole(self._read(step, extra))) for each in by_owner for extra in each[2:]
        ]
        for result, (a, *_) in zip(results, by_owner, strict=True):
            memory, places = self.memories.under(result)
            terms = [self._lanes_of(step, a, shape)[:, None, :], columns[:, :, None]]
            terms += [extra[:, :, None] for extra in extras]
            if accumulates is None or accumulates[0, step.threads[0]] & 1:
                old = (
                    np.ascontiguousarray(self.taken(step, memory[:, places]))
                    .view(np.uint32)
                    .astype(np.uint64)
                )
                old = old.reshape(len(old), -1, LANES)
                terms.append(old if accumulates is not None else domain.loosen(old))
            cells = domain.combine(*terms).astype(np.uint32)
            memory[:, places] = np.ascontiguousarray(cells).view(np.uint8).reshape(len(cells), *places.shape)

    def _lanes_of(self, step: Step, a: Access, shape: tensor_memory.MmaShape) -> Array:
        data = self._read(step, a)
        if a.kind.space == Space.SHARED:
            return self._by_row(data, LANES, (shape.a_bytes, shape.element_bytes, shape.a_mn_major))[:, 0]
        by_lane = data.reshape(len(data), -1, LANES, CELL_BYTES).swapaxes(1, 2)
        return self.domain.fold(by_lane.reshape(len(data), LANES, -1))

    def _fragments(self, step: Step, op: ops.FragmentTransfer) -> list[Array]:
        """The manual does not say which lane has which element."""
        is_global = not step.accesses and op.space is not StateSpace.SHARED
        if op.writes:
            data = as_bytes([self.lanes.full(each) for each in step.inputs[1:]], 4)[:, step.threads]
            if is_global:
                self.left_chip(step, data, is_exact=True)
            else:
                self.tile_stored(step, data)
        elif is_global:
            return self._shares(op, self.domain.fold(self.inputs_at(step, op.address, 8, 0)))
        return self._loosely(step, op)

    def _loosely(self, step: Step, op: ops.Op) -> list[Array]:
        """Each warp's results may depend on all that it reads."""
        domain, lanes = self.domain, self.lanes
        data = step.inputs[isinstance(getattr(op, "address", None), Address) :]
        whole = lanes.over(WARP, domain.combine(self.nothing, *data))
        for access in (each for each in step.accesses if each.kind.updates or not each.kind.writes):
            pieces, warps = self._read(step, access), access.pattern.threads // WARP
            found = np.zeros((domain.rows, lanes.width // WARP), np.uint64)
            for warp in set(warps.tolist()):
                found[:, warp] = self.wholly(pieces[:, warps == warp].reshape(len(pieces), 1, -1))[:, 0]
            whole = domain.combine(whole, np.repeat(found, WARP, axis=1))
        for access in (access for access in step.accesses if access.kind.writes):
            theirs = domain.fold(whole[:, None, np.unique(access.pattern.threads)])
            self._fill(
                access, theirs if isinstance(op, ops.TensorMma | ops.TensorCopy) else domain.loosen(theirs)
            )
        return self._shares(op, whole)

    def _shares(self, op: ops.Op, whole: Array) -> list[Array]:
        """Each lane's own part of what its warp, or its warpgroup, gets."""
        place = self.lanes.thread % (WARPGROUP if isinstance(op, ops.WarpgroupMma) else WARP)
        return [
            self.domain.combine(whole, salt=place + WARPGROUP * index) for index in range(len(op.results))
        ]

    def wholly(self, data: Bytes) -> Array:
        """For bytes of which each result takes only some."""
        return self.domain.fold(data)
