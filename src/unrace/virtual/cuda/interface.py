"""Answers a program's calls: finds each one's handler, and turns what goes wrong into a status."""

import re
from pathlib import Path

from unrace.model.errors import UnraceError
from unrace.model.results import Gap
from unrace.virtual.cuda.calls import (
    Int,
    Refusal,
    Status,
    answers,
    handlers_of,
    require,
    status_description,
    status_name,
)
from unrace.virtual.cuda.channel import Call, Channel
from unrace.virtual.cuda.graphs.building import Building
from unrace.virtual.cuda.graphs.captures import Captures
from unrace.virtual.cuda.graphs.descriptions import Descriptions
from unrace.virtual.cuda.graphs.handles import Handles
from unrace.virtual.cuda.graphs.instances import Instances
from unrace.virtual.cuda.library import SPARE, SPARES
from unrace.virtual.cuda.parts.allocations import Allocations
from unrace.virtual.cuda.parts.copies import Copies
from unrace.virtual.cuda.parts.cublas import Cublas
from unrace.virtual.cuda.parts.functions import Functions
from unrace.virtual.cuda.parts.launches import Launches
from unrace.virtual.cuda.parts.map_encoding import MapEncoder
from unrace.virtual.cuda.parts.mappings import Mappings
from unrace.virtual.cuda.parts.modules import Modules
from unrace.virtual.cuda.parts.pools import Pools
from unrace.virtual.cuda.parts.queries import CUDA_VERSION, Queries
from unrace.virtual.cuda.parts.streams import Streams
from unrace.virtual.cuda.state import Part, State
from unrace.virtual.gpu import Gpu

_NAME = re.compile(r"(\w+?)(_v\d)?(_pt(?:sz|ds))?")
_PER_THREAD_FLAG = 2  # of cuGetProcAddress and cudaGetDriverEntryPoint
# The releases from which a name stands for a function with other parameters, where that matters here.
_REVISIONS = {
    "cuGetProcAddress": [(12000, "_v2")],
    "cuStreamGetCaptureInfo": [(11030, "_v2"), (12030, "_v3")],
    "cuStreamGetCtx": [(12050, "_v2")],
    "cuMemcpyBatchAsync": [(13000, "_v2")],
    **{
        f"cu{name}": [(12030, "_v2")]
        for name in (
            *("GraphAddNode", "GraphAddDependencies", "GraphRemoveDependencies", "GraphGetEdges"),
            *("GraphNodeGetDependencies", "GraphNodeGetDependentNodes", "StreamUpdateCaptureDependencies"),
        )
    },
}
_COMPILERS = ("libnvrtc", "libnvJitLink", "libnvvm")  # They ask, do without, and launch nothing.


class Interface:
    def __init__(self, gpu: Gpu, program: Channel) -> None:
        self._gpu, self._program, self._state = gpu, program, State(gpu, program)
        parts = (self, *_parts(self._state))
        self._handlers = {name: handler for part in parts for name, handler in handlers_of(part)}
        self._names: dict[int, tuple[str, str, bool]] = {}
        self._spares: dict[str, None] = {}
        self._last_errors: dict[int, int] = {}

    def answer(self, call: Call) -> int:
        state = self._state
        state.call, state.version, state.is_per_thread = self._name_at(call.name)
        state.thread, state.caller, state.frames = call.thread, call.caller, call.frames
        handler = self._handlers.get(state.call + state.version) or self._handlers.get(state.call) or _refuse
        try:
            return handler(call.words) or 0
        except Refusal as refusal:
            status = refusal.status
        except MemoryError:
            status = Status.OUT_OF_MEMORY
        except (NotImplementedError, UnraceError) as error:
            self._gpu.observer.unchecked("", Gap(f"the program calls {state.call}: {error}"))
            status = Status.NOT_SUPPORTED
        finally:
            state.watch.renew()
        if state.call.startswith(("cuda", "__cuda")):
            self._last_errors[call.thread] = status
        return status

    @answers("cudaGetLastError")
    def take_error(self) -> int:
        return self._last_errors.pop(self._state.thread, 0)

    @answers("cudaPeekAtLastError")
    def peek_at_error(self) -> int:
        return self._last_errors.get(self._state.thread, 0)

    @answers("cudaGetErrorName cudaGetErrorString")
    def error_text(self, status: Int) -> int:
        call = self._state.call
        name = status_name(status, of_driver=not call.startswith("cuda"))
        return self._program.text(name if call.endswith("Name") else status_description(status))

    @answers("cuGetErrorName cuGetErrorString")
    def store_error_text(self, status: Int, result: int) -> None:
        self._program.store("Q", result, self.error_text(status))

    @answers("cuDriverGetVersion")
    def driver_version(self, result: int) -> None:
        """NVIDIA's own shared runtime, if torch had loaded it already, is told that there is no driver."""
        is_runtime = Path(self._program.library_at(self._state.caller)).name.startswith("libcudart")
        self._program.store("i", result, 0 if is_runtime else CUDA_VERSION)

    @answers("cuGetExportTable")
    def refuse_private_tables(self) -> None:
        library = self._program.library_at(self._state.caller) or "the program"
        require(not Path(library).name.startswith(_COMPILERS), Status.NOT_SUPPORTED)
        raise NotImplementedError(
            f"that is not documented. {library} has NVIDIA's runtime linked into it, which runs only on "
            "NVIDIA's driver: link it with `nvcc -cudart shared`, or with CMAKE_CUDA_RUNTIME_LIBRARY=Shared"
        )

    @answers("cuGetProcAddress")
    def find(self, name: int, result: int, version: Int, flags: int, outcome: int = 0) -> None:
        """Every name is found. Only calling one that is not modelled is reported."""
        function = self._program.string(name)
        function += max(
            (suffix for since, suffix in _REVISIONS.get(function, ()) if version >= since), default=""
        )
        function += "_ptsz" * bool(flags & _PER_THREAD_FLAG)
        self._spares.setdefault(function)
        if len(self._spares) > SPARES:
            raise NotImplementedError(f"it asks for more than {SPARES} functions")
        self._program.store(
            "Q", result, self._program.function(f"{SPARE}{list(self._spares).index(function)}")
        )
        self._program.store("i", outcome, 0)

    @answers("cuGetProcAddress_v2 cudaGetDriverEntryPointByVersion")
    def find_with_outcome(self, name: int, result: int, version: Int, flags: int, outcome: int) -> None:
        self.find(name, result, version, flags, outcome)

    @answers("cudaGetDriverEntryPoint")
    def find_latest(self, name: int, result: int, flags: int, outcome: int) -> None:
        self.find(name, result, Int(CUDA_VERSION), flags, outcome)

    def _name_at(self, address: int) -> tuple[str, str, bool]:
        if address not in self._names:
            name = self._program.string(address)
            if name.startswith(SPARE):
                name = list(self._spares)[int(name.removeprefix(SPARE))]
            parts = _NAME.fullmatch(name)
            self._names[address] = (parts[1], parts[2] or "", bool(parts[3])) if parts else (name, "", False)
        return self._names[address]


def _parts(state: State) -> tuple[Part, ...]:
    allocations, modules, launches, streams = (
        Allocations(state),
        Modules(state),
        Launches(state),
        Streams(state),
    )
    copies, pools, handles = Copies(state, modules), Pools(state, allocations), Handles(state)
    working = allocations, copies, launches, pools, streams
    descriptions = Descriptions(state, handles, working)
    return (
        *working,
        modules,
        descriptions,
        Mappings(state, allocations),
        Building(state, handles, descriptions, launches),
        *(kind(state, handles) for kind in (Captures, Instances)),
        *(kind(state) for kind in (Cublas, Functions, MapEncoder, Queries)),
    )


def _refuse(_: list[int]) -> None:
    raise NotImplementedError("the virtual GPU does not model that")
