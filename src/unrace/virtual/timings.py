"""Nothing is timed without a GPU, so a choice between timings must not outlive the run.

A program may print a timing, or tune by it for now. But once one of its packages has compared two, that
package is stopped if it goes on to write a file: a later run, on a real card too, would trust what it kept.
"""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from unrace.streams.sites import package_of, program_frame

_WRITES = os.O_WRONLY | os.O_RDWR
# These write their own files whoever calls them: compiled code, caches of it, and logs.
_OWN_FILES = {"unrace", "triton", "torch", "importlib", "_frozen_importlib_external", "logging", "_pytest"}
_choosers: set[str] = set()
_listeners: list[Callable[[str], None]] = []


def _scaled(name: str) -> Callable[..., Any]:
    def scale(self: float, other: Any) -> Any:
        result = getattr(float, name)(self, other)
        return Milliseconds(result) if isinstance(result, float) else result

    return scale


def _compared(name: str) -> Callable[..., Any]:
    def compare(self: float, other: Any) -> Any:
        if isinstance(other, Milliseconds) and (frame := sys._getframe(1)) is program_frame():
            _choosers.add(package_of(frame))
            _watch_files()
        return getattr(float, name)(self, other)

    return compare


class Milliseconds(float):
    """Every timing is 1 ms."""

    def __new__(cls, value: float = 1.0) -> "Milliseconds":
        return super().__new__(cls, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)

    __add__, __radd__, __mul__, __rmul__ = map(_scaled, ("__add__", "__radd__", "__mul__", "__rmul__"))
    __truediv__, __rtruediv__ = map(_scaled, ("__truediv__", "__rtruediv__"))
    __lt__, __le__, __gt__, __ge__ = map(_compared, ("__lt__", "__le__", "__gt__", "__ge__"))


def guard(stop: Callable[[str], None]) -> Callable[[], None]:
    """`stop` is told what is about to be saved. Returns a function that ends the guard."""
    _listeners.append(stop)

    def end() -> None:
        _listeners.remove(stop)
        _choosers.clear()

    return end


@functools.cache
def _watch_files() -> None:
    sys.addaudithook(_audit)  # It cannot be taken off again, so it is added only once there is need.


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _choosers or event != "open" or not arguments[2] & _WRITES or isinstance(arguments[0], int):
        return
    caller, frame = program_frame(), sys._getframe(1)
    if caller is None or package_of(caller) not in _choosers or arguments[0] == os.devnull:
        return
    with suppress(AttributeError):
        while frame is not caller:
            if package_of(frame) in _OWN_FILES:
                return
            frame = frame.f_back  # type: ignore[assignment]
    for stop in _listeners:
        stop(os.fsdecode(arguments[0]))
