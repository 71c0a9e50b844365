"""The tensor maps that the program has the driver encode, with the limits that `cuda.h` states for them."""

from dataclasses import replace

from unrace.executor import tensor_map_bytes
from unrace.model.launch import Buffer
from unrace.sources.cuda.tensor_maps import DATA_TYPE_COUNT, MAP_BYTES, SWIZZLE_COUNT, TiledMap, from_driver
from unrace.virtual.cuda.calls import Int, answers, narrow, require
from unrace.virtual.cuda.state import Part

_LARGEST_BOX, _LARGEST_STEP, _MAX_RANK = 256, 8, 5


class MapEncoder(Part):
    @answers("cuTensorMapEncodeTiled")
    def encode_tiled(self, result: int, kind: Int, rank: Int, address: int, *rest: int) -> None:
        (shape, strides, box, steps), (interleave, swizzle, _promotion, fill) = (
            rest[:4],
            map(narrow, rest[4:8]),
        )
        require(1 <= rank <= _MAX_RANK and 0 <= kind < DATA_TYPE_COUNT and 0 <= swizzle < SWIZZLE_COUNT)
        load = self._program.load
        sizes = load(f"{rank}Q", shape), load(f"{rank - 1}Q", strides) if rank > 1 else ()
        tiled = TiledMap(
            kind, address, *sizes, load(f"{rank}I", box), load(f"{rank}I", steps), swizzle, bool(fill)
        )
        require(self._card.capability >= (9, 0) and _is_allowed(tiled, interleave))
        self._write(result, None if interleave else tiled)

    @answers("cuTensorMapEncodeIm2col")
    def encode_im2col(self, result: int, kind: Int, _rank: int, address: int, *rest: int) -> None:
        channels, pixels, _steps, interleave, swizzle = map(narrow, rest[4:9])
        tiled = TiledMap(kind, address, (), (), (channels, pixels), (), swizzle)
        self._write(result, None if interleave or pixels > _LARGEST_BOX else tiled)

    @answers("cuTensorMapReplaceAddress")
    def replace_address(self, result: int, address: int) -> None:
        require(address % 16 == 0)
        tiled = self._state.maps.find(self._program.read(result, MAP_BYTES))
        self._write(result, tiled and replace(tiled, address=address))

    def _write(self, address: int, tiled: TiledMap | None) -> None:
        """A kind that is not modelled gets bytes that are no map, so that a copy through it is undecided."""
        data = tensor_map_bytes(from_driver(tiled, Buffer()), tiled.address) if tiled else b"\xff" * MAP_BYTES
        if tiled:
            self._state.maps.remember(data, tiled)
        self._program.write(address, data)


def _is_allowed(tiled: TiledMap, interleave: int) -> bool:
    decoded = from_driver(tiled, Buffer())
    alignment = 32 if decoded.padded or interleave == 2 else 16
    row_bytes = tiled.box[0] * (8 if decoded.padded else decoded.element_bits) // 8
    return (
        all(each % alignment == 0 for each in (tiled.address, *tiled.strides_bytes))
        and all(each < 1 << 40 for each in tiled.strides_bytes)
        and all(0 < each <= 1 << 32 for each in tiled.shape)
        and all(0 < each <= _LARGEST_BOX for each in tiled.box)
        and all(0 < each <= _LARGEST_STEP for each in tiled.element_strides)
        and (
            len(tiled.box) >= 3
            if interleave
            else row_bytes % 16 == 0 and row_bytes <= (decoded.swizzle_bytes or row_bytes)
        )
        and (not decoded.padded or (tiled.box[0] == 128 and tiled.shape[0] % 128 == 0))
        and (decoded.is_float or not tiled.nan_fill)
    )
