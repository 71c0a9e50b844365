"""Every kernel launch of this process as a `Launch`, whatever library makes it. Needs an NVIDIA GPU."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from unrace.card.cupti import calls
from unrace.card.cupti.calls import CallbackData, Start
from unrace.card.cupti.encodings import EncodedMaps
from unrace.card.cupti.memory import CardMemory
from unrace.card.cupti.modules import Modules
from unrace.card.cupti.ordering import Ordering
from unrace.card.driver import Device, Driver, open_driver
from unrace.ir.operands import Variable
from unrace.isa.ptx.parser import parse
from unrace.model.errors import UnraceError
from unrace.model.launch import Launch
from unrace.sources.cuda import WITH_LINE_INFO
from unrace.sources.cuda.arguments import Arguments
from unrace.sources.cuda.images import Code, how_to_get_ptx, ptx_name
from unrace.streams.uses import Meeting


@dataclass(frozen=True)
class Unchecked:
    """A kernel that ran and gave no `Launch`. `image` is its cubin or fatbin, if that was seen."""

    kernel: str
    reason: str
    image: bytes = field(default=b"", repr=False)


@dataclass(frozen=True)
class _Kernel:
    ptx: str
    ptx_name: str
    parameters: list[Variable]


class Capture:
    """What `capturing` yields."""

    def __init__(
        self,
        driver: Driver,
        on_launch: Callable[[Launch], object],
        on_unchecked: Callable[[Unchecked], object],
        wanted: Callable[[str], bool],
        every_launch: bool,
        on_meeting: Callable[[Meeting], None],
    ) -> None:
        self._driver, self._on_launch, self._on_unchecked = driver, on_launch, on_unchecked
        self._wanted, self._every_launch = wanted, every_launch
        self._modules, self._maps = Modules(), EncodedMaps()
        self._kernels: dict[tuple[int, str], tuple[Code | None, _Kernel | Unchecked]] = {}
        self._devices: dict[int, Device] = {}
        self._seen: set[object] = set()
        self.ordering = Ordering(driver, on_meeting)

    def forget(self) -> None:
        """Report launches again that have been reported before."""
        self._seen.clear()
        self.ordering.queues.timeline.synchronize()

    def handlers(self) -> dict[int, calls.Handler]:
        return {
            **self._modules.handlers(),
            **self._maps.handlers(),
            **self.ordering.handlers(),
            **dict.fromkeys(calls.ALL_LAUNCHES, self._launching),
        }

    def _launching(self, call: int, data: CallbackData) -> None:
        if data.is_exit:
            return
        try:
            start = calls.read_start(self._driver, call, data)
        except UnraceError as error:
            self._report(Unchecked(data.symbol_name(), f"its launch could not be read ({error})"))
            return
        if not all(start.shape.grid):
            return
        reader, found = Arguments(CardMemory(self._driver), self._maps, start.stream), None
        if self._wanted(start.kernel):
            self._report(found := self._read(start, data.context, reader))
        if start.queued_on is not None:
            self.ordering.launched(
                start.queued_on, found if isinstance(found, Launch) else None, reader.buffers()
            )

    def _report(self, found: Launch | Unchecked) -> None:
        if isinstance(found, Unchecked):
            key: object = found.kernel, found.reason
        else:
            key = found.identity()
        if self._every_launch or key not in self._seen:
            self._seen.add(key)
            self._on_unchecked(found) if isinstance(found, Unchecked) else self._on_launch(found)

    def _read(self, start: Start, context: int, reader: Arguments) -> Launch | Unchecked:
        code = self._modules.code_of(self._driver, start)
        key = start.function, start.kernel
        if key not in self._kernels or self._kernels[key][0] is not code:
            self._kernels[key] = code, self._find(start, code)
        kernel = self._kernels[key][1]
        if isinstance(kernel, Unchecked):
            return kernel
        try:
            if context not in self._devices:
                self._devices[context] = self._driver.device()
            pairs = zip(kernel.parameters, start.values(self._driver), strict=True)
            args: dict[Any, Any] = {position: reader.read(*pair) for position, pair in enumerate(pairs)}
        except (UnraceError, ValueError, IndexError) as error:
            return Unchecked(
                start.kernel, f"its arguments could not be read ({error})", code.image if code else b""
            )
        device = self._devices[context]
        return start.shape.launch(
            kernel.ptx,
            start.kernel,
            arch=device.arch,
            args=args,
            sm_count=device.sm_count,
            ptx_name=kernel.ptx_name,
        )

    def _find(self, start: Start, code: Code | None) -> _Kernel | Unchecked:
        if code is None:
            return Unchecked(
                start.kernel, "it was loaded before unrace began to watch, or by the driver itself"
            )
        try:
            target = self._driver.ptx_target(start.function)
            if (ptx := code.ptx_of(start.kernel, target, self._driver.device().arch)) is None:
                return Unchecked(start.kernel, how_to_get_ptx(target), code.image)
            name = ptx_name(ptx)
            return _Kernel(ptx, name, parse(ptx, name).functions[start.kernel].params)
        except UnraceError as error:
            return Unchecked(start.kernel, f"its PTX could not be read ({error})", code.image)


@contextmanager
def capturing(
    on_launch: Callable[[Launch], object],
    on_unchecked: Callable[[Unchecked], object],
    *,
    wanted: Callable[[str], bool] = lambda kernel: True,
    every_launch: bool = False,
    on_meeting: Callable[[Meeting], None] = lambda _: None,
) -> Iterator[Capture]:
    """Reports each distinct launch before its kernel starts, in the thread that makes it.

    Enter this before the program loads any kernel. An exception from a callback is raised on exit.
    """
    with ExitStack() as stack:
        settings = {**WITH_LINE_INFO, "NVCC_APPEND_FLAGS": "-lineinfo"}
        for name in settings.keys() - os.environ.keys():
            os.environ[name] = settings[name]
            stack.callback(os.environ.pop, name, None)
        capture = Capture(
            open_driver(initialise=False), on_launch, on_unchecked, wanted, every_launch, on_meeting
        )
        stack.enter_context(calls.subscribed(calls.open_cupti(), capture.handlers()))
        yield capture
