"""Copies and fills. The addresses say which side is the device's, whatever direction the call names.

The host waits as "API synchronization behavior" in the runtime's manual says, and also for a plain copy from
pageable memory, which may in truth still be on its way when the call returns.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from unrace.streams.clocks import Stream
from unrace.streams.graphs import Work
from unrace.streams.uses import View
from unrace.virtual.cuda.calls import Int, answers, require
from unrace.virtual.cuda.parts.allocations import HostBlock
from unrace.virtual.cuda.parts.modules import Modules
from unrace.virtual.cuda.state import Part, State
from unrace.virtual.memory import STAND_IN_ADDRESS, Allocation

_PIECE_BYTES = 64 << 20
_ON_HOST, _ARRAY = 1, 3  # CUmemorytype


class Rows(NamedTuple):
    address: int
    width: int
    height: int = 1
    pitch: int = 0

    @property
    def extent(self) -> int:
        return (self.height - 1) * self.pitch + self.width

    def pieces(self) -> Iterator[tuple[int, int]]:
        for row in range(self.height):
            for start in range(0, self.width, _PIECE_BYTES):
                yield self.address + row * self.pitch + start, min(_PIECE_BYTES, self.width - start)

    def view(self, allocation: Allocation) -> View:
        return View(self.address - allocation.address, (self.height, self.width), (self.pitch, 1))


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

    @answers("cudaMemcpyToSymbol cudaMemcpyToSymbolAsync")
    def copy_to(self, symbol: int, source: int, size: int, offset: int, _kind: int, stream: int) -> None:
        self._copy(
            Rows(self._modules.variable(symbol).address + offset, size),
            Rows(source, size),
            self._given(stream),
        )

    @answers("cudaMemcpyFromSymbol cudaMemcpyFromSymbolAsync")
    def copy_from(self, target: int, symbol: int, size: int, offset: int, _kind: int, stream: int) -> None:
        self._copy(
            Rows(target, size),
            Rows(self._modules.variable(symbol).address + offset, size),
            self._given(stream),
        )

    @answers("cudaMemset cudaMemsetAsync cuMemsetD8 cuMemsetD8Async", width=1)
    @answers("cuMemsetD16 cuMemsetD16Async", width=2)
    @answers("cuMemsetD32 cuMemsetD32Async", width=4)
    def fill(self, target: int, value: Int, count: int, stream: int, *, width: int) -> None:
        self._fill(Rows(target, count * width), value, width, stream)

    @answers("cudaMemset2D cudaMemset2DAsync")
    def fill_rows(self, target: int, pitch: int, value: Int, width: int, rows: int, stream: int) -> None:
        self._fill(Rows(target, width, rows, pitch), value, 1, stream)

    def copying(self, target: Rows, source: Rows) -> Work:
        into, origin, name = self._holding(target), self._holding(source), self._state.call

        def work(on: Stream) -> None:
            sides = ((origin, source, False), (into, target, True))
            self._state.touch(
                on, name, [(each, rows.view(each), writes) for each, rows, writes in sides if each]
            )
            uncomputed = origin.uncomputed if origin else None
            if uncomputed and not into:
                self._gpu.read(uncomputed)
            for (to, size), (start, _) in (
                () if uncomputed and into else zip(target.pieces(), source.pieces(), strict=True)
            ):
                self._write(into, to, self._read(origin, start, size))
            _note_write(into, target, uncomputed)

        return work

    def filling(self, target: Rows, value: int, width: int) -> Work:
        into, name = self._holding(target), self._state.call
        require(into and target.address % width == 0)
        element = (value % 256**width).to_bytes(width, "little")

        def work(on: Stream) -> None:
            assert into
            self._state.touch(on, name, [(into, target.view(into), True)])
            is_already = not value and getattr(into, "is_blank", False)  # so its pages stay untouched
            for start, size in () if is_already else target.pieces():
                self._write(into, start, element * (size // width))
            _note_write(into, target, None)

        return work

    def _given(self, stream: int) -> int | None:
        """The word is a stream only in the asynchronous form of a call."""
        return stream if "Async" in self._state.call else None

    def _copy(self, target: Rows, source: Rows, handle: int | None) -> None:
        if not target.width * target.height:
            return
        stream, (into, origin) = self._state.stream(handle or 0), map(self._holding, (target, source))
        self._gpu.queues.submit(stream, self.copying(target, source))
        has_host_side = any(each is None or isinstance(each, HostBlock) for each in (into, origin))
        if has_host_side if handle is None else into is None and stream not in self._gpu.queues.captures:
            self._state.synchronize(stream)

    def _fill(self, target: Rows, value: int, width: int, stream: int) -> None:
        if target.width * target.height:
            self._gpu.queues.submit(
                self._state.stream(self._given(stream) or 0), self.filling(target, value, width)
            )

    def _holding(self, rows: Rows) -> Allocation | None:
        """None for the program's ordinary memory."""
        if allocation := self._gpu.memory.at(rows.address):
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
        into.was_written(uncomputed, is_whole=rows.width * rows.height == into.size_bytes)
