"""The code that a program has loaded on the card."""

import ctypes
import inspect
import os
from pathlib import Path

from unrace.card.cupti.calls import (
    FILE_LOADS,
    IMAGE_LOADS,
    LIBRARY_LOADS,
    UNLOADS,
    CallbackData,
    Handler,
    LoadCall,
    Start,
)
from unrace.card.driver import Driver
from unrace.sources.cuda.images import Code, image_at, is_wrapper

_TRITON_FRAMES = 8


class Modules:
    def __init__(self) -> None:
        self._by_handle: dict[int, Code] = {}
        self._libraries: dict[int, None] = {}

    def code_of(self, driver: Driver, start: Start) -> Code | None:
        if start.owner not in self._by_handle:
            # A library's kernel can be launched as a function of a module that the driver made for it.
            for library in reversed(self._libraries):
                if driver.library_function(library, start.kernel) == start.function:
                    return self._by_handle[library]
        return self._by_handle.get(start.owner)

    def unloaded(self, call: int, data: CallbackData) -> None:
        handle = ctypes.c_void_p.from_address(data.parameters).value or 0
        self._by_handle.pop(handle, None)
        self._libraries.pop(handle, None)

    def handlers(self) -> dict[int, Handler]:
        return dict.fromkeys((*IMAGE_LOADS, *FILE_LOADS), self.loaded) | dict.fromkeys(UNLOADS, self.unloaded)

    def loaded(self, call: int, data: CallbackData) -> None:
        if not data.is_exit or data.status[0]:
            return
        load = LoadCall.from_address(data.parameters)
        if call in FILE_LOADS:
            code = Code.from_file(Path(os.fsdecode(ctypes.string_at(load.source))))
        elif is_wrapper(load.source):
            code = Code(
                address=load.source
            )  # Part of a program's file, and perhaps large: read it on demand.
        else:
            code = Code(image_at(load.source), source=_triton_ptx())
        self._by_handle[load.handle[0]] = code
        if call in LIBRARY_LOADS:
            self._libraries[load.handle[0]] = None


def _triton_ptx() -> str:
    """The PTX of the Triton kernel that is loading itself, if one is. This needs no import of Triton."""
    frame = inspect.currentframe()
    for _ in range(_TRITON_FRAMES):
        if frame and frame.f_code.co_name == "_init_handles":
            return getattr(frame.f_locals.get("self"), "asm", {}).get("ptx", "")
        frame = frame and frame.f_back
    return ""
