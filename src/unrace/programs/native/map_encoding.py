"""The tensor maps that the program has the driver encode."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace

from unrace.programs.native.channel import Channel, Refusal, Status, narrow
from unrace.sources.cuda.tensor_maps import MAP_BYTES, TensorMaps, TiledMap

_LARGEST_BOX = 256


class MapEncoder:
    def __init__(self, program: Channel, maps: TensorMaps) -> None:
        self._program, self._maps = program, maps

    def calls(self) -> Mapping[str, Callable[..., int | None]]:
        return {
            "cuTensorMapEncodeTiled": self._encode_tiled,
            "cuTensorMapEncodeIm2col": self._encode_im2col,
            "cuTensorMapReplaceAddress": self._replace_address,
        }

    def _encode_tiled(self, result: int, kind: int, rank: int, address: int, *rest: int) -> None:
        shape, strides, box, steps, interleave, swizzle = rest[:6]
        if not 1 <= (rank := narrow(rank)) <= 5:
            raise Refusal(Status.cudaErrorInvalidValue)
        load = self._program.load
        sizes = load(f"{rank}Q", shape), load(f"{rank - 1}Q", strides)
        tile = load(f"{rank}I", box), load(f"{rank}I", steps)
        tiled = TiledMap(narrow(kind), address, *sizes, *tile, narrow(swizzle))
        self._write_map(result, None if narrow(interleave) else tiled)

    def _encode_im2col(self, result: int, kind: int, _rank: int, address: int, *rest: int) -> None:
        channels, pixels, _steps, interleave, swizzle = map(narrow, rest[4:9])
        tiled = TiledMap(narrow(kind), address, (), (), (channels, pixels), (), swizzle)
        self._write_map(result, None if interleave or pixels > _LARGEST_BOX else tiled)

    def _replace_address(self, result: int, address: int) -> None:
        tiled = self._maps.find(self._program.read(result, MAP_BYTES))
        self._write_map(result, tiled and replace(tiled, address=address))

    def _write_map(self, address: int, tiled: TiledMap | None) -> None:
        """A map's bytes are opaque, so any will do that tell it from the others."""
        data = hashlib.shake_128(repr(tiled).encode()).digest(MAP_BYTES)
        if tiled:
            self._maps.remember(data, tiled)
        self._program.write(address, data)
