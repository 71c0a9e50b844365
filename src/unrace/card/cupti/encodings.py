"""The tensor maps that a program encodes on the card."""

import ctypes
from dataclasses import replace

from unrace.card.cupti.calls import (
    ENCODE_TILED,
    REPLACE_ADDRESS,
    CallbackData,
    EncodeCall,
    Handler,
    ReplaceAddressCall,
)
from unrace.sources.cuda.tensor_maps import MAP_BYTES, TensorMaps, TiledMap


class EncodedMaps(TensorMaps):
    def __init__(self) -> None:
        super().__init__()
        self._replacing: TiledMap | None = None

    def handlers(self) -> dict[int, Handler]:
        return dict.fromkeys((ENCODE_TILED, REPLACE_ADDRESS), self._encoded)

    def _encoded(self, call: int, data: CallbackData) -> None:
        if call == REPLACE_ADDRESS:
            change = ReplaceAddressCall.from_address(data.parameters)
            if not data.is_exit:
                self._replacing = self.find(ctypes.string_at(change.tensor_map, MAP_BYTES))
            elif self._replacing:
                self._remember(change.tensor_map, replace(self._replacing, address=change.address or 0))
        elif data.is_exit and not data.status[0]:
            made = EncodeCall.from_address(data.parameters)
            arrays = (
                tuple(made.shape[: made.rank]),
                tuple(made.strides[: made.rank - 1]),
                tuple(made.box[: made.rank]),
                tuple(made.element_strides[: made.rank]),
            )
            tiled = TiledMap(
                made.data_type, made.address or 0, *arrays, made.swizzle, interleave=made.interleave
            )
            self._remember(made.tensor_map, tiled)

    def _remember(self, address: int, tiled: TiledMap) -> None:
        self.remember(ctypes.string_at(address, MAP_BYTES), tiled)
