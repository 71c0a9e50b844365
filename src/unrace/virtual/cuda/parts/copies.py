"""Copies and fills. The addresses say which side is the device's, whatever direction the call names.

The host waits as "API synchronization behavior" in the runtime's manual says, and also for a plain copy from
pageable memory, which may in truth still be on its way when the call returns.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from unrace.streams.clocks import Stream
from unrace.streams.uses import Operation, View
from unrace.virtual.cuda.calls import Int, answers, require, stacked
from unrace.virtual.cuda.parts.allocations import HostBlock
from unrace.virtual.cuda.parts.modules import Modules
from unrace.virtual.cuda.state import Part, State
from unrace.virtual.cuda.tasks import Kind, Task
from unrace.virtual.memory import STAND_IN_ADDRESS, Allocation, Place

_PIECE_BYTES = 64 << 20
_ON_HOST, _ARRAY = 1, 3  # CUmemorytype


class Rows(NamedTuple):
    """`depth` slices of `height` rows. The pitches are in bytes."""

    address: int
    width: int
    height: int = 1
    pitch: int = 0
    depth: int = 1
    slice_pitch: int = 0

    @property
    def size_bytes(self) -> int:
        return self.width * self.height * self.depth

    @property
    def extent(self) -> int:
        return (self.depth - 1) * self.slice_pitch + (self.height - 1) * self.pitch + self.width

    def pieces(self) -> Iterator[tuple[int, int]]:
        for z, y, x in product(range(self.depth), range(self.height), range(0, self.width, _PIECE_BYTES)):
            yield self.address + z * self.slice_pitch + y * self.pitch + x, min(_PIECE_BYTES, self.width - x)

    def view(self, allocation: Allocation) -> View:
        shape, strides = (self.depth, self.height, self.width), (self.slice_pitch, self.pitch, 1)
        return View(self.address - allocation.address, shape, strides)


def _part_of(base: int, pitch: int, rows: int, corner: Sequence[int], sizes: Sequence[int]) -> Rows:
    (x, y, z), (width, height, depth) = corner, sizes
    require((x + width <= pitch or height * depth <= 1) and (y + height <= rows or depth <= 1))
    return Rows(base + (z * rows + y) * pitch + x, width, height, pitch, depth, pitch * rows)


class Copies(Part):
    def __init__(self, state: State, modules: Modules) -> None:
        super().__init__(state)
        self._modules = modules

    @answers("cudaMemcpy cuMemcpy cuMemcpyHtoD cuMemcpyDtoH cuMemcpyDtoD")
    def copy(self, target: int, source: int, size: int) -> None:
        self._copy(Rows(target, size), Rows(source, size), None)

    @answers("cuMemcpyAsync cuMemcpyHtoDAsync cuMemcpyDtoHAsync cuMemcpyDtoDAsync")
    def copy_later(self, target: int, source: int, size: int, stream: int) -> None:
        self._copy(Rows(target, size), Rows(source, size), stream)

    @answers("cudaMemcpyAsync")
    def copy_later_with_kind(self, target: int, source: int, size: int, _kind: int, stream: int) -> None:
        self.copy_later(target, source, size, stream)

    @answers("cudaMemcpy2D cudaMemcpy2DAsync")
    def copy_rows(
        self,
        target: int,
        pitch: int,
        source: int,
        its_pitch: int,
        width: int,
        rows: int,
        _kind: int,
        stream: int,
    ) -> None:
        require(width <= min(pitch, its_pitch))
        self._copy(
            Rows(target, width, rows, pitch), Rows(source, width, rows, its_pitch), self._given(stream)
        )

    @answers("cuMemcpy2D cuMemcpy2DUnaligned cuMemcpy2DAsync")
    def copy_described_rows(self, description: int, stream: int) -> None:
        *fields, width, rows = self._program.load("2Qi4x4Q2Qi4x4Q2Q", description)
        sides = []
        for x, y, kind, host, device, _array, pitch in (fields[7:], fields[:7]):
            if kind == _ARRAY:
                raise NotImplementedError("CUDA arrays are not modelled")
            sides.append(Rows((host if kind == _ON_HOST else device) + y * pitch + x, width, rows, pitch))
        self._copy(sides[0], sides[1], self._given(stream))

    @answers("cudaMemcpy3D cudaMemcpy3DAsync cuMemcpy3D cuMemcpy3DAsync")
    def copy_slices(self, description: int, stream: int) -> None:
        self._copy(*self.described(description), self._given(stream))

    @answers("cudaMemcpyPeer cudaMemcpyPeerAsync cuMemcpyPeer cuMemcpyPeerAsync")
    def copy_to_peer(self, target: int, _to: int, source: int, _from: int, size: int, stream: int) -> None:
        self._copy(Rows(target, size), Rows(source, size), self._given(stream))

    @answers("cudaMemcpyBatchAsync cuMemcpyBatchAsync")
    def copy_batch(self, targets: int, sources: int, sizes: int, count: int, *rest: int) -> None:
        columns = (self._program.load(f"{count}Q", each) for each in (targets, sources, sizes))
        for target, source, size in zip(*columns, strict=True):
            self.copy_later(target, source, size, rest[3 if self._state.is_revised() else 4])

    @answers("cudaMemcpyToSymbol cudaMemcpyToSymbolAsync")
    def copy_to(self, symbol: int, source: int, size: int, offset: int, _kind: int, stream: int) -> None:
        self._copy(self.symbol(symbol, size, offset), Rows(source, size), self._given(stream))

    @answers("cudaMemcpyFromSymbol cudaMemcpyFromSymbolAsync")
    def copy_from(self, target: int, symbol: int, size: int, offset: int, _kind: int, stream: int) -> None:
        self._copy(Rows(target, size), self.symbol(symbol, size, offset), self._given(stream))

    @answers("cudaMemset cudaMemsetAsync cuMemsetD8 cuMemsetD8Async", width=1)
    @answers("cuMemsetD16 cuMemsetD16Async", width=2)
    @answers("cuMemsetD32 cuMemsetD32Async", width=4)
    def fill(self, target: int, value: Int, count: int, stream: int, *, width: int) -> None:
        self._fill(Rows(target, count * width), value, width, stream)

    @answers("cudaMemset2D cudaMemset2DAsync cuMemsetD2D8 cuMemsetD2D8Async", width=1)
    @answers("cuMemsetD2D16 cuMemsetD2D16Async", width=2)
    @answers("cuMemsetD2D32 cuMemsetD2D32Async", width=4)
    def fill_rows(
        self, target: int, pitch: int, value: Int, count: int, rows: int, stream: int, *, width: int
    ) -> None:
        self._fill(_part_of(target, pitch, rows, (0, 0, 0), (count * width, rows, 1)), value, width, stream)

    @answers("cudaMemset3D cudaMemset3DAsync")
    def fill_slices(self, value: Int, stream: int, *words: int) -> None:
        base, pitch, _width, rows, *sizes = stacked(words, 2)[:7]
        self._fill(_part_of(base, pitch, rows, (0, 0, 0), sizes), value, 1, stream)

    def symbol(self, shadow: int, size: int, offset: int) -> Rows:
        variable = self._modules.variable(shadow)
        require(offset + size <= variable.size_bytes)
        return Rows(variable.address + offset, size)

    def described(self, description: int) -> tuple[Rows, Rows]:
        """The target and the source of a `cudaMemcpy3DParms` or a `CUDA_MEMCPY3D`."""
        if self._state.call.startswith("cuda"):
            fields = self._program.load("19Q", description)
            sides = [(each[0], each[4], each[5], each[7], each[1:4]) for each in (fields[8:], fields)]
        else:
            fields = self._program.load("4Qi4x6Q4Qi4x6Q3Q", description)
            sides = [
                (each[4] == _ARRAY, each[5 if each[4] == _ON_HOST else 6], each[9], each[10], each[:3])
                for each in (fields[11:], fields)
            ]
        if any(is_array for is_array, *_ in sides):
            raise NotImplementedError("CUDA arrays are not modelled")
        target, source = (_part_of(*side[1:], fields[-3:]) for side in sides)
        return target, source

    def copying(self, target: Rows, source: Rows) -> Task:
        into, origin, operation = self._holding(target), self._holding(source), self._state.operation()

        def work(on: Stream) -> None:
            self._touch(on, operation, (origin, source, False), (into, target, True))
            uncomputed = origin.uncomputed if origin else None
            if uncomputed and not into:
                self._gpu.read(uncomputed)
            for (to, size), (start, _) in (
                () if uncomputed and into else zip(target.pieces(), source.pieces(), strict=True)
            ):
                self._write(into, to, self._read(origin, start, size))
            _note_write(into, target, uncomputed)

        return Task(Kind.COPY, work)

    def filling(self, target: Rows, value: int, width: int) -> Task:
        into, operation = self._holding(target), self._state.operation()
        require(into and target.address % width == 0)
        element = (value % 256**width).to_bytes(width, "little")

        def work(on: Stream) -> None:
            self._touch(on, operation, (into, target, True))
            is_already = not value and getattr(into, "is_blank", False)  # so its pages stay untouched
            for start, size in () if is_already else target.pieces():
                self._write(into, start, element * (size // width))
            _note_write(into, target, None)

        return Task(Kind.FILL, work, (target, value % 256**width, width))

    def _touch(self, on: Stream, operation: Operation, *sides: tuple[Allocation | None, Rows, bool]) -> None:
        """A CPU tensor in pageable memory is done with when the call returns."""
        uses = [(each, rows.view(each), writes) for each, rows, writes in sides if each]
        self._state.touch(on, operation, [use for use in uses if use[0].place != Place.PAGEABLE])
        for each, *_ in sides:
            if isinstance(each, HostBlock):
                each.follow()

    def _given(self, stream: int) -> int | None:
        """The word is a stream only in the asynchronous form of a call."""
        return stream if "Async" in self._state.call else None

    def _copy(self, target: Rows, source: Rows, handle: int | None) -> None:
        if not target.size_bytes:
            return
        stream, places = self._state.stream(handle or 0), [self._place(target), self._place(source)]
        self._state.submit(stream, self.copying(target, source))
        if handle is None:
            waits = places != [Place.DEVICE] * 2
        else:
            waits = places[0] == Place.PAGEABLE or {*places} <= {Place.PAGEABLE, Place.PINNED}
            waits &= stream not in self._gpu.queues.captures
        if waits:
            self._gpu.queues.timeline.synchronize(stream)
            require(not self._state.failure, self._state.failure)

    def _fill(self, target: Rows, value: int, width: int, handle: int) -> None:
        if target.size_bytes:
            stream = self._state.stream((given := self._given(handle)) or 0)
            self._state.submit(stream, self.filling(target, value, width))
            if given is None and self._place(target) == Place.PINNED:
                self._gpu.queues.timeline.synchronize(stream)

    def _place(self, rows: Rows) -> Place:
        return allocation.place if (allocation := self._holding(rows)) else Place.PAGEABLE

    def _holding(self, rows: Rows) -> Allocation | None:
        """None for the program's ordinary memory."""
        if allocation := self._state.allocation_at(rows.address):
            require(rows.address + rows.extent <= allocation.address + allocation.size_bytes)
        else:
            require(0 < rows.address < STAND_IN_ADDRESS)
        return allocation

    def _read(self, origin: Allocation | None, address: int, size: int) -> bytes:
        if origin is None or isinstance(origin, HostBlock):
            return self._program.read(address, size)
        return origin.contents()[address - origin.address :][:size].tobytes()

    def _write(self, into: Allocation | None, address: int, data: bytes) -> None:
        if into is None or isinstance(into, HostBlock):
            self._program.write(address, data)
        else:
            into.contents()[address - into.address :][: len(data)] = np.frombuffer(data, np.uint8)


def _note_write(into: Allocation | None, rows: Rows, uncomputed: str | None) -> None:
    if into:
        into.was_written(uncomputed, is_whole=rows.size_bytes == into.size_bytes)
