"""The CUDA runtime that a compiled program gets: which function answers each call."""

import inspect
import itertools
import re
from collections.abc import Callable
from functools import cache, partial

from unrace.model.cards import card_for
from unrace.programs import events
from unrace.programs.native.channel import Channel, Refusal, Status, narrow
from unrace.programs.native.graphs import Graphs
from unrace.programs.native.launches import Launches
from unrace.programs.native.map_encoding import MapEncoder
from unrace.programs.native.memory import Memory
from unrace.programs.native.occupancy import Occupancy
from unrace.programs.native.queries import Queries
from unrace.programs.native.registry import Registry
from unrace.programs.native.reporting import Reporter
from unrace.programs.recorder import Plan
from unrace.sources.cuda.tensor_maps import TensorMaps

Handler = Callable[..., int | None]

# Nothing runs, so there is nothing to wait for or to tune.
_IDLE = (
    *("__cudaRegisterFatBinaryEnd", "__cudaUnregisterFatBinary", "cuInit", "cudaDeviceReset"),
    *("cudaDeviceSynchronize", "cudaDeviceSetLimit", "cudaSetDeviceFlags", "cudaDeviceSetCacheConfig"),
    *("cudaFuncSetCacheConfig", "cudaProfilerStart", "cudaProfilerStop", "cudaMemAdvise"),
    *("cudaMemPrefetchAsync", "cudaCtxResetPersistingL2Cache", "cudaStreamSetAttribute"),
    *("cudaGraphDestroy", "cudaGraphExecDestroy", "cudaGraphUpload"),
    *(f"cudaStream{name}" for name in ("Synchronize", "Query", "WaitEvent", "Destroy")),
    *(f"cudaEvent{name}" for name in ("Synchronize", "Query", "Record", "RecordWithFlags", "Destroy")),
)
_MAKE_A_HANDLE = (
    *("cudaStreamCreate", "cudaStreamCreateWithFlags", "cudaStreamCreateWithPriority"),
    *("cudaEventCreate", "cudaEventCreateWithFlags", "cublasCreate_v2"),
)
# A copy of the runtime that is linked into some library starts with these.
_DRIVER_DOORS = ("cuDriverGetVersion", "cuGetProcAddress", "cuGetProcAddress_v2")
_PER_THREAD_SUFFIX = re.compile(r"_pt(sz|ds)$")
_CUDA_NAME = re.compile(r"(__cuda|cuda|cublas|cu)[A-Z]\w*", re.ASCII)
_STREAM_WORK = re.compile(r"cu(da)?Mem(cpy|set)\w*Async")
_CUBLAS_SETTING = re.compile(r"cublas(Set(Stream|MathMode|Workspace|PointerMode|AtomicsMode)|Destroy)")
_CUBLAS_PRODUCT = re.compile(r"cublas[SDHCZ]?[gG]emm(Ex|StridedBatched(Ex)?|_v2)?")


class Runtime:
    """Serves one process. `names` are the functions that it forwards, by number."""

    def __init__(self, program: Channel, plan: Plan, emit: events.Emit, imports: set[str]) -> None:
        card = card_for(plan.arch or "")
        self._program, self._reporter = program, Reporter(plan, emit)
        self._memory = Memory(program, card.memory_bytes, self._reporter.read)
        registry = Registry(program, self._memory, card.arch)
        maps, self._graphs = TensorMaps(), Graphs(program, self._memory)
        handles = itertools.count(0x100, 0x100)
        self._status, self._arity = 0, cache(_arity)
        self._texts: dict[int, int] = {}
        self._handlers: dict[str, Handler] = {
            **dict.fromkeys(_IDLE, lambda: None),
            **dict.fromkeys(_MAKE_A_HANDLE, lambda result: program.store("Q", result, next(handles))),
            **Queries(program, card).calls(),
            **self._memory.calls(),
            **registry.calls(),
            **self._graphs.calls(),
            **MapEncoder(program, maps).calls(),
            **Occupancy(program, card, registry).calls(),
            **Launches(program, card, self._memory, registry, maps, self._graphs, self._reporter).calls(),
            **dict.fromkeys(("cuGetErrorString", "cuGetErrorName"), self._store_error_text),
            **dict.fromkeys(("cudaGetErrorString", "cudaGetErrorName"), self._error_text),
            "cudaGetLastError": self._take_status,
            "cudaPeekAtLastError": lambda: self._status,
            "cudaGetDriverEntryPoint": lambda name, result, _, found: self._find(name, result, found),
            "cudaGetDriverEntryPointByVersion": lambda name, result, _, __, found: self._find(
                name, result, found
            ),
        }
        served = {name + suffix for name in self._handlers for suffix in ("", "_ptsz", "_ptds")}
        called = {name for name in imports if _CUDA_NAME.fullmatch(name)}
        self.names = sorted({*served, *called, *_DRIVER_DOORS})

    def serve_one(self) -> None:
        number, *words = self._program.next_call()
        name = _PER_THREAD_SUFFIX.sub("", self.names[number])
        try:
            handler, result = self._handlers.get(name), 0
            if handler is None:
                self._foreign(name, words)
            elif _STREAM_WORK.fullmatch(name):
                self._graphs.run(partial(handler, *words[: self._arity(handler)]))
            else:
                result = handler(*words[: self._arity(handler)]) or 0
        except Refusal as refusal:
            result = self._status = refusal.status
        except NotImplementedError as error:
            self._reporter.unanswered(f"the program calls {name}: {error}")
            result = self._status = Status.cudaErrorNotSupported
        self._program.finish(result)

    def note_stray_child(self) -> None:
        self._reporter.unanswered("a child of the program used CUDA, and was stopped; run that child itself")

    def _foreign(self, name: str, words: list[int]) -> None:
        """Tests often take their reference from cuBLAS."""
        if _CUBLAS_PRODUCT.fullmatch(name):
            self._reporter.without_ptx(name, "cuBLAS's kernels carry no PTX")
            self._memory.spoil(filter(None, map(self._memory.block_at, words)), name)
        elif name in _DRIVER_DOORS:
            raise NotImplementedError(
                "one of its libraries goes to the driver, and what that launches is unseen"
            )
        elif not _CUBLAS_SETTING.match(name):
            raise NotImplementedError("only a GPU can answer that")

    def _error_text(self, status: int) -> int:
        if (status := narrow(status)) not in self._texts:
            text = f"{Status(status).name if status in set(Status) else f'CUDA error {status}'}\0".encode()
            self._texts[status] = self._program.map(len(text))
            self._program.write(self._texts[status], text)
        return self._texts[status]

    def _store_error_text(self, status: int, result: int) -> None:
        self._program.store("Q", result, self._error_text(status))

    def _take_status(self) -> int:
        status, self._status = self._status, 0
        return status

    def _find(self, name: int, result: int, found: int) -> None:
        if (function := self._program.string(name)) not in self._handlers:
            raise NotImplementedError(f"it asks for {function}, which needs a GPU")
        self._program.store("Q", result, self._program.resolve(name))
        self._program.store("i", found, 0)


def _arity(handler: Handler) -> int | None:
    """How many of a call's words the handler takes; None for all."""
    parameters = inspect.signature(handler).parameters.values()
    kinds = [each.kind for each in parameters if each.kind != each.KEYWORD_ONLY]
    return None if inspect.Parameter.VAR_POSITIONAL in kinds else len(kinds)
