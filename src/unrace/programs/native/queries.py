"""What the program is told about the card."""

import struct
from collections.abc import Callable, Mapping
from functools import partial

from unrace.model.cards import Card
from unrace.programs.native.channel import Channel, Refusal, Status, narrow

_CUDA_VERSION = 13000
# By cudaDeviceAttr: the layout of the same field of cudaDeviceProp, and its offset in CUDA 12 and in 13.
_FIELDS = {
    **{attribute: ("i", 316 + 4 * attribute, 316 + 4 * attribute) for attribute in range(1, 8)},
    8: ("Q", 296, 296),
    9: ("Q", 352, 352),
    10: ("i", 308, 308),
    12: ("i", 304, 304),
    16: ("i", 388, 384),
    38: ("i", 616, 596),
    39: ("i", 624, 604),
    41: ("i", 604, 588),
    75: ("i", 360, 360),
    76: ("i", 364, 364),
    81: ("Q", 640, 624),
    82: ("i", 648, 632),
    83: ("i", 652, 636),
    95: ("i", 688, 668),
    97: ("Q", 696, 672),
    106: ("i", 712, 688),
    111: ("Q", 720, 696),
    120: ("i", 772, 748),
}
_PROPERTIES_BYTES = {12: 1032, 13: 1008}
_TOTAL_MEMORY_OFFSET = 288


class Queries:
    def __init__(self, program: Channel, card: Card) -> None:
        self._program, self._card = program, card

    def calls(self) -> Mapping[str, Callable[..., int | None]]:
        def answer(layout: str, value: object) -> Callable[[int], None]:
            return lambda result: self._program.store(layout, result, value)

        return {
            "cudaGetDeviceCount": answer("i", 1),
            "cudaGetDevice": answer("i", 0),
            **dict.fromkeys(("cudaDriverGetVersion", "cudaRuntimeGetVersion"), answer("i", _CUDA_VERSION)),
            **dict.fromkeys(("cudaEventElapsedTime", "cudaEventElapsedTime_v2"), answer("f", 1.0)),
            "cudaSetDevice": _require_device,
            "cudaDeviceGetAttribute": self._attribute,
            "cudaGetDeviceProperties_v2": partial(self._properties, 12),
            "cudaGetDeviceProperties": partial(self._properties, 13),
        }

    def _attribute(self, result: int, attribute: int, device: int) -> None:
        _require_device(device)
        self._program.store("i", result, self._card.attribute(narrow(attribute)))

    def _properties(self, release: int, result: int, device: int) -> None:
        _require_device(device)
        data = bytearray(self._card.name.encode().ljust(_PROPERTIES_BYTES[release], b"\0"))
        struct.pack_into("<Q", data, _TOTAL_MEMORY_OFFSET, self._card.memory_bytes)
        for attribute, (layout, old, new) in _FIELDS.items():
            struct.pack_into(
                f"<{layout}", data, old if release == 12 else new, self._card.attribute(attribute)
            )
        self._program.write(result, bytes(data))


def _require_device(ordinal: int) -> None:
    if narrow(ordinal):
        raise Refusal(Status.cudaErrorInvalidDevice)
