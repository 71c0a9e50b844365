"""The device and its one context."""

import struct

from unrace.virtual.cuda.calls import Int, Status, answers, require
from unrace.virtual.cuda.parts.streams import HIGHEST_PRIORITY
from unrace.virtual.cuda.state import CONTEXT, Part, State

CUDA_VERSION = 13000
# By cudaDeviceAttr: the layout of the same field of cudaDeviceProp, and its offset in CUDA 12 and in 13.
_FIELDS = {
    **{attribute: ("i", 316 + 4 * attribute, 316 + 4 * attribute) for attribute in range(1, 8)},
    8: ("Q", 296, 296),
    9: ("Q", 352, 352),
    10: ("i", 308, 308),
    11: ("Q", 312, 312),
    12: ("i", 304, 304),
    14: ("Q", 368, 368),
    16: ("i", 388, 384),
    19: ("i", 400, 392),
    31: ("i", 576, 560),
    38: ("i", 616, 596),
    39: ("i", 624, 604),
    40: ("i", 600, 584),
    41: ("i", 604, 588),
    75: ("i", 360, 360),
    76: ("i", 364, 364),
    78: ("i", 628, 608),
    81: ("Q", 640, 624),
    82: ("i", 648, 632),
    83: ("i", 652, 636),
    89: ("i", 676, 656),
    95: ("i", 688, 668),
    97: ("Q", 696, 672),
    106: ("i", 712, 688),
    108: ("i", 620, 600),
    109: ("i", 716, 692),
    111: ("Q", 720, 696),
    120: ("i", 772, 748),
}
_PROPERTIES_BYTES = {12: 1032, 13: 1008}
_TOTAL_MEMORY_OFFSET = 288


class Queries(Part):
    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._limits = {0: 1 << 10, 1: 1 << 20, 2: 8 << 20}  # by cudaLimit: stack, printf and heap

    @answers("cuInit cudaSetDeviceFlags cudaDeviceSetCacheConfig cudaProfilerStart cudaProfilerStop")
    @answers("cudaInitDevice")
    @answers("cuProfilerStart cuProfilerStop cudaCtxResetPersistingL2Cache cuCtxSetCacheConfig")
    @answers("cuCtxDestroy")
    @answers("cuCtxSetCurrent cuCtxPushCurrent cuDevicePrimaryCtxRelease cuDevicePrimaryCtxSetFlags")
    @answers("cudaDeviceSetSharedMemConfig cuCtxResetPersistingL2Cache")
    def change_nothing(self) -> None:
        """These only tune, or choose among contexts."""

    @answers("cudaGetDeviceCount cuDeviceGetCount", value=1)
    @answers("cudaGetDevice cuCtxGetDevice cudaGetDeviceFlags cuCtxGetFlags cudaDeviceCanAccessPeer", value=0)
    @answers("cudaDeviceGetCacheConfig cuCtxGetCacheConfig cuDeviceCanAccessPeer", value=0)
    @answers("cudaDriverGetVersion cudaRuntimeGetVersion", value=CUDA_VERSION)
    @answers("cuModuleGetLoadingMode", value=2)  # lazy
    @answers(
        "cuCtxCreate cuDevicePrimaryCtxRetain cuCtxGetCurrent cuCtxPopCurrent", value=CONTEXT, layout="Q"
    )
    def constant(self, result: int, *, value: int, layout: str = "i") -> None:
        self._program.store(layout, result, value)

    @answers("cudaSetDevice")
    def require_device(self, ordinal: Int) -> None:
        require(not ordinal, Status.INVALID_DEVICE)

    @answers("cuDeviceGet")
    def device(self, result: int, ordinal: Int) -> None:
        self.require_device(ordinal)
        self._program.store("i", result, 0)

    @answers("cudaDeviceGetAttribute cuDeviceGetAttribute")
    def attribute(self, result: int, attribute: Int, device: Int) -> None:
        self.require_device(device)
        self._program.store("i", result, self._attribute(attribute))

    @answers("cudaGetDeviceProperties_v2", release=12)
    @answers("cudaGetDeviceProperties", release=13)
    def properties(self, result: int, device: Int, *, release: int) -> None:
        self.require_device(device)
        data = bytearray(self._card.name.encode().ljust(_PROPERTIES_BYTES[release], b"\0"))
        struct.pack_into("<Q", data, _TOTAL_MEMORY_OFFSET, self._card.memory_bytes)
        for attribute, (layout, old, new) in _FIELDS.items():
            struct.pack_into(f"<{layout}", data, old if release == 12 else new, self._attribute(attribute))
        self._program.write(result, bytes(data))

    @answers("cuDeviceGetName")
    def name(self, result: int, room: Int) -> None:
        self._program.write(result, self._card.name.encode()[: room - 1] + b"\0")

    @answers("cudaDeviceGetPCIBusId cuDeviceGetPCIBusId")
    def bus(self, result: int, room: Int) -> None:
        self._program.write(result, b"0000:00:00.0"[: room - 1] + b"\0")

    @answers("cuCtxGetId")
    def context_identity(self, _context: int, result: int) -> None:
        self._program.store("Q", result, 1)

    @answers("cuDeviceGetUuid")
    def uuid(self, result: int) -> None:
        self._program.write(result, bytes(16))

    @answers("cuDeviceTotalMem")
    def total_memory(self, result: int) -> None:
        self._program.store("Q", result, self._card.memory_bytes)

    @answers("cuDeviceComputeCapability")
    def capability(self, major: int, minor: int) -> None:
        for result, value in zip((major, minor), self._card.capability, strict=True):
            self._program.store("i", result, value)

    @answers("cuDevicePrimaryCtxGetState")
    def context_state(self, _device: int, flags: int, active: int) -> None:
        self._program.store("i", flags, 0)
        self._program.store("i", active, 1)

    @answers("cuCtxGetApiVersion")
    def api_version(self, _context: int, result: int) -> None:
        self._program.store("i", result, 3020)

    @answers("cudaDeviceGetStreamPriorityRange cuCtxGetStreamPriorityRange")
    def priorities(self, least: int, greatest: int) -> None:
        self._program.store("i", least, 0)
        self._program.store("i", greatest, HIGHEST_PRIORITY)

    @answers("cudaDeviceSetLimit cuCtxSetLimit")
    def set_limit(self, limit: Int, value: int) -> None:
        self._limits[limit] = value

    @answers("cudaDeviceGetLimit cuCtxGetLimit")
    def limit(self, result: int, limit: Int) -> None:
        self._program.store("Q", result, self._limits.get(limit, 0))

    @answers("cudaDeviceSynchronize cuCtxSynchronize")
    def synchronize(self) -> None:
        self._state.synchronize()

    @answers("cudaDeviceReset cuDevicePrimaryCtxReset")
    def reset(self) -> None:
        self._state.failure = Status.SUCCESS
        self._state.synchronize()

    def _attribute(self, number: int) -> int:
        """Beside the card's: virtual memory management, and the L2 cache's persisting part and window."""
        own = {102: 1, 108: self._card.l2_bytes * 5 // 8, 109: 128 << 20}
        return own.get(number) or self._card.attribute(number)
