"""The tensor maps that the program has the driver encode, with the limits that `cuda.h` states for them."""

from collections.abc import Sequence
from dataclasses import replace

from unrace.executor import tensor_map_bytes
from unrace.hardware.tensor_maps import MAX_EXTENT, MAX_PIXELS, MAX_RANK
from unrace.model.launch import Buffer
from unrace.sources.cuda.tensor_maps import DATA_TYPE_COUNT, MAP_BYTES, SWIZZLE_COUNT, TiledMap, from_driver
from unrace.virtual.cuda.calls import Int, answers, narrow, require
from unrace.virtual.cuda.state import Part

_LARGEST_STEP = 8


class MapEncoder(Part):
    @answers("cuTensorMapEncodeTiled")
    def encode_tiled(self, result: int, kind: Int, rank: Int, address: int, *rest: int) -> None:
        require(1 <= rank <= MAX_RANK)
        shape, strides, box, steps = rest[:4]
        box_sizes = self._program.load(f"{rank}I", box)
        self._encode(result, self._read(kind, rank, address, (shape, strides, steps), box_sizes, rest[4:8]))

    @answers("cuTensorMapEncodeIm2col")
    def encode_im2col(self, result: int, kind: Int, rank: Int, address: int, *rest: int) -> None:
        require(3 <= rank <= MAX_RANK)
        shape, strides, lower, upper, channels, pixels, steps = rest[:7]
        box = narrow(channels), narrow(pixels)
        tiled = self._read(kind, rank, address, (shape, strides, steps), box, rest[7:11])
        corners = [self._program.load(f"{rank - 2}i", each) for each in (lower, upper)]
        self._encode(result, replace(tiled, lower_corner=corners[0], upper_corner=corners[1]))

    @answers("cuTensorMapReplaceAddress")
    def replace_address(self, result: int, address: int) -> None:
        require(address % 16 == 0)
        tiled = self._state.maps.find(self._program.read(result, MAP_BYTES))
        self._write(result, tiled and replace(tiled, address=address))

    def _read(
        self,
        kind: int,
        rank: int,
        address: int,
        arrays: Sequence[int],
        box: tuple[int, ...],
        codes: Sequence[int],
    ) -> TiledMap:
        (shape, strides, steps), (interleave, swizzle, _promotion, fill) = arrays, map(narrow, codes)
        require(0 <= kind < DATA_TYPE_COUNT and 0 <= swizzle < SWIZZLE_COUNT and 0 <= interleave <= 2)
        load = self._program.load
        sizes = load(f"{rank}Q", shape), load(f"{rank - 1}Q", strides) if rank > 1 else ()
        return TiledMap(kind, address, *sizes, box, load(f"{rank}I", steps), swizzle, bool(fill), interleave)

    def _encode(self, result: int, tiled: TiledMap) -> None:
        require(self._card.capability >= (9, 0) and _is_allowed(tiled) and _box_is_allowed(tiled))
        self._write(result, tiled)

    def _write(self, address: int, tiled: TiledMap | None) -> None:
        """What was no map stays none, so that a copy through it is undecided."""
        data = tensor_map_bytes(from_driver(tiled, Buffer()), tiled.address) if tiled else b"\xff" * MAP_BYTES
        if tiled:
            self._state.maps.remember(data, tiled)
        self._program.write(address, data)


def _box_is_allowed(tiled: TiledMap) -> bool:
    if not tiled.lower_corner:
        return all(0 < each <= MAX_EXTENT for each in tiled.box)
    limit = 1 << 16 // len(tiled.lower_corner) - 1
    return (
        0 < tiled.box[0] <= MAX_EXTENT
        and 0 < tiled.box[1] <= MAX_PIXELS
        and all(-limit <= each < limit for each in tiled.lower_corner + tiled.upper_corner)
    )


def _is_allowed(tiled: TiledMap) -> bool:
    decoded = from_driver(tiled, Buffer())
    alignment = 32 if decoded.padded or tiled.interleave == 2 else 16
    row_bytes = tiled.box[0] * (8 if decoded.padded else decoded.element_bits) // 8
    return (
        all(each % alignment == 0 for each in (tiled.address, *tiled.strides_bytes))
        and all(each < 1 << 40 for each in tiled.strides_bytes)
        and all(0 < each <= 1 << 32 for each in tiled.shape)
        and all(0 < each <= _LARGEST_STEP for each in tiled.element_strides)
        and (
            len(tiled.shape) >= 3
            if tiled.interleave
            else row_bytes % 16 == 0 and row_bytes <= (decoded.swizzle_bytes or row_bytes)
        )
        and (not decoded.padded or (tiled.box[0] == 128 and tiled.shape[0] % 128 == 0))
        and (decoded.is_float or not tiled.nan_fill)
    )
