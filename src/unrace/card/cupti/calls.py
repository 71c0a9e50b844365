"""Hearing of a program's driver calls through CUPTI. The structures are those of generated_cuda_meta.h."""

import _thread
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unrace.card.driver import Driver
from unrace.model.errors import ToolError
from unrace.sources.cuda.shapes import COOPERATIVE, LaunchConfig, Shape

_DRIVER_DOMAIN = 1
_LIBRARY_FOLDERS = ("nvidia/cu13/lib", "nvidia/cuda_cupti/lib")
_TOOLKIT_FOLDERS = ("lib64", "extras/CUPTI/lib64")
_PER_THREAD_STREAM = 2
_BUFFER_POINTER = 1  # CU_LAUNCH_PARAM_BUFFER_POINTER


class CallbackData(ctypes.Structure):
    _fields_ = (
        ("is_exit", c_int),
        ("name", c_char_p),
        ("parameters", c_void_p),
        ("status", POINTER(c_int)),
        ("symbol", c_void_p),
        ("context", c_void_p),
    )

    def symbol_name(self) -> str:
        """The kernel's name. Only a launch has one."""
        return ctypes.string_at(self.symbol).decode(errors="replace") if self.symbol else "<unnamed kernel>"


class LoadCall(ctypes.Structure):
    """`source` is an image or a path."""

    _fields_ = (("handle", POINTER(c_void_p)), ("source", c_void_p))


class EncodeCall(ctypes.Structure):
    _fields_ = (
        ("tensor_map", c_void_p),
        ("data_type", c_int),
        ("rank", c_uint),
        ("address", c_void_p),
        ("shape", POINTER(c_uint64)),
        ("strides", POINTER(c_uint64)),
        ("box", POINTER(c_uint)),
        ("element_strides", POINTER(c_uint)),
        ("interleave", c_int),
        ("swizzle", c_int),
    )


class ReplaceAddressCall(ctypes.Structure):
    _fields_ = (("tensor_map", c_void_p), ("address", c_void_p))


_DIMENSIONS = (("function", c_void_p), ("grid", c_uint * 3), ("block", c_uint * 3), ("smem", c_uint))
_VALUES = (("values", POINTER(c_void_p)), ("extra", POINTER(c_size_t)))


class LaunchCall(ctypes.Structure):
    """A cooperative launch has no `extra`, and then `values` is never null."""

    _fields_ = (*_DIMENSIONS, ("stream", c_void_p), *_VALUES)


class LaunchExCall(ctypes.Structure):
    _fields_ = (("config", POINTER(LaunchConfig)), ("function", c_void_p), *_VALUES)


class KernelNode(ctypes.Structure):
    _fields_ = (*_DIMENSIONS, *_VALUES, ("kernel", c_void_p))


class AddNodeCall(ctypes.Structure):
    _fields_ = (("handles", c_void_p * 3), ("dependency_count", c_size_t), ("node", POINTER(KernelNode)))


# By CUpti_driver_api_trace_cbid, which stays the same from release to release.
IMAGE_LOADS = (19, 20, 21, 678)
FILE_LOADS = (18, 679)
LIBRARY_LOADS = (678, 679)
UNLOADS = (22, 680)
ENCODE_TILED, REPLACE_ADDRESS = 697, 699
LAUNCHES = {307: LaunchCall, 442: LaunchCall, 477: LaunchCall, 478: LaunchCall}
LAUNCHES_EX = {652: LaunchExCall, 653: LaunchExCall}
ADD_KERNEL_NODE = 689
ALL_LAUNCHES = (*LAUNCHES, *LAUNCHES_EX, ADD_KERNEL_NODE)
_COOPERATIVE = (477, 478)
_PER_THREAD = (442, 478, 653)

Handler = Callable[[int, CallbackData], None]
Callback = ctypes.CFUNCTYPE(None, c_void_p, c_int, c_uint, POINTER(CallbackData))


@dataclass(frozen=True)
class Start:
    """A launch as the driver is about to make it. `stream` is None if it only goes into a CUDA graph.

    `owner` is the module or library that the kernel came from. `queued_on` is its stream even in a capture.
    """

    kernel: str
    function: int
    owner: int
    shape: Shape
    stream: int | None
    queued_on: int | None
    source: Any

    def values(self, driver: Driver) -> list[bytes]:
        """The bytes of each parameter."""
        places = driver.parameter_places(self.function)
        if self.source.values or not places:
            return [ctypes.string_at(self.source.values[at], size) for at, (_, size) in enumerate(places)]
        position = 0
        while self.source.extra[position] != _BUFFER_POINTER:
            position += 2
        return [ctypes.string_at(self.source.extra[position + 1] + offset, size) for offset, size in places]


def read_start(driver: Driver, call: int, data: CallbackData) -> Start:
    source: Any
    settings: dict[int, Any] = {}
    if call == ADD_KERNEL_NODE:
        source = config = AddNodeCall.from_address(data.parameters).node.contents
    elif call in LAUNCHES:
        source = config = LaunchCall.from_address(data.parameters)
    else:
        source = LaunchExCall.from_address(data.parameters)
        config = source.config.contents
        settings = {each.id: each.value for each in config.attributes[: config.attribute_count]}
    stream = queued_on = None
    if call != ADD_KERNEL_NODE:
        queued_on = config.stream or _PER_THREAD_STREAM * (call in _PER_THREAD)
        stream = None if driver.is_recording(queued_on) else queued_on
    function, owner = driver.identify(source.function or source.kernel)
    if call in _COOPERATIVE:
        settings[COOPERATIVE] = (1,)
    shape = Shape.configured(config.grid, config.block, config.smem, settings)
    return Start(driver.function_name(function), function, owner, shape, stream, queued_on, source)


def open_cupti() -> Any:
    """The copy that torch would load comes first: two in one process cannot both subscribe."""
    wheels = [Path(entry, inner) for entry in sys.path if entry for inner in _LIBRARY_FOLDERS]
    roots = filter(None, (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"))
    folders = [*wheels, *(Path(root, inner) for root in roots for inner in _TOOLKIT_FOLDERS)]
    for name in [
        *(str(path) for each in folders for path in sorted(each.glob("libcupti.so.1?"))),
        "libcupti.so",
    ]:
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    raise ToolError("watching launches on a GPU needs CUPTI: pip install 'unrace[gpu]'")


@contextmanager
def subscribed(library: Any, handlers: Mapping[int, Handler]) -> Iterator[None]:
    """Calls each handler on entry to and exit from its driver call, but not for a handler's own calls.

    An exception cannot cross the driver, so the first one is raised at the end.
    """
    lock, errors = threading.RLock(), list[BaseException]()
    is_busy = False

    def dispatch(_: int, domain: int, call: int, data: Any) -> None:
        nonlocal is_busy
        with lock:
            if is_busy or domain != _DRIVER_DOMAIN:
                return
            is_busy = True
            try:
                handlers[call](call, data.contents)
            except BaseException as error:
                errors.append(error)
                if isinstance(error, KeyboardInterrupt):
                    threading.Timer(
                        0.05, _thread.interrupt_main
                    ).start()  # Raise it again, outside the driver.
            finally:
                is_busy = False

    callback, subscriber = Callback(dispatch), c_void_p()
    if status := library.cuptiSubscribe(ctypes.byref(subscriber), callback, None):
        raise ToolError(f"CUPTI refused to report launches (error {status}); is a profiler already attached?")
    try:
        for call in handlers:
            library.cuptiEnableCallback(1, subscriber, _DRIVER_DOMAIN, call)
        yield
    finally:
        library.cuptiUnsubscribe(subscriber)
        if first := next((error for error in errors if not isinstance(error, KeyboardInterrupt)), None):
            raise first
