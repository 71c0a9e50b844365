"""Gives a Python program the stand-in for CUDA's libraries, on the same GPU that its tensors are on."""

import ctypes
import functools
import os
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

from unrace.model.results import Gap
from unrace.plumbing.patching import Patches
from unrace.sources.cuda import WITH_LINE_INFO
from unrace.virtual.cuda import library
from unrace.virtual.cuda.calls import Status
from unrace.virtual.cuda.channel import CALL, Call, Local
from unrace.virtual.gpu import Gpu
from unrace.virtual.reads import NotComputed

if TYPE_CHECKING:
    from unrace.virtual.cuda.interface import Interface

FOLDER_VARIABLE = "_UNRACE_LIBRARIES"
_WITHOUT_KEPT_TIMINGS = {"TILELANG_AUTO_TUNING_DISABLE_CACHE": "1"}


def install(patches: Patches, gpu: Gpu) -> None:
    """Once they are loaded, whatever asks for CUDA's libraries by name gets these."""
    if not library.compiler():
        return
    forwarder, lock = _load(), threading.RLock()

    @functools.cache
    def interface() -> "Interface":
        from unrace.virtual.cuda.interface import Interface

        return Interface(gpu, Local(forwarder))

    @ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_uint64)
    def handle(call: int) -> int:
        try:  # No exception can cross the program's C code.
            with lock:
                return interface().answer(Call.unpack(ctypes.string_at(call, CALL.size)))
        except NotComputed as stop:
            print(stop, file=sys.stderr)
        except BaseException as error:
            gpu.observer.unchecked(
                "", Gap(f"a CUDA call failed in unrace: {traceback.format_exception_only(error)[-1]}")
            )
        return Status.UNKNOWN

    gpu.has_libraries = True
    defaults = {**WITH_LINE_INFO, "NVCC_APPEND_FLAGS": library.NVCC_FLAGS}
    settings = {name: value for name, value in defaults.items() if name not in os.environ}
    for name, value in (settings | _WITHOUT_KEPT_TIMINGS).items():
        patches.callback(_restore, name, os.environ.get(name))
        os.environ[name] = value
    slot = ctypes.c_void_p.in_dll(forwarder, "unrace_handler")
    slot.value = ctypes.cast(handle, ctypes.c_void_p).value
    ctypes.c_int.in_dll(forwarder, "unrace_was_attached").value = 1
    patches.callback(lambda _kept_alive: setattr(slot, "value", None), handle)


def _restore(name: str, value: str | None) -> None:
    os.environ.pop(name, None)
    os.environ.update({} if value is None else {name: value})


@functools.cache
def _load() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="unrace-") as scratch:
        folder = Path(os.environ.get(FOLDER_VARIABLE, scratch))
        if not (folder / library.DRIVER).exists():
            library.build(folder := Path(scratch))
        forwarder, *_ = (
            ctypes.CDLL(str(folder / name), ctypes.RTLD_GLOBAL)
            for name in (library.DRIVER, *library.RUNTIMES)
        )
    return forwarder
