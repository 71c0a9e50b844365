"""Where a checker takes over the kernels' launches. Imports neither torch nor Triton."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from unrace.launch import Launch


@dataclass(frozen=True)
class Diversion:
    """Who gets the launches, and the GPU they are planned for."""

    on_launch: Callable[[Launch], object]
    arch: str
    sm_count: int
    takes_triton: bool


_DIVERSION: ContextVar[Diversion | None] = ContextVar("unrace_kernel_diversion", default=None)


@contextmanager
def diverting(
    on_launch: Callable[[Launch], object], arch: str, sm_count: int, *, takes_triton: bool = False
) -> Iterator[None]:
    """Hand every CUDA C++ launch to `on_launch` instead of running it. Tensors may then be on any device.

    Triton kernels are launched as usual, for a caller that intercepts Triton itself, unless `takes_triton`.
    """
    token = _DIVERSION.set(Diversion(on_launch, arch, sm_count, takes_triton))
    try:
        yield
    finally:
        _DIVERSION.reset(token)


def current_diversion() -> Diversion | None:
    return _DIVERSION.get()
