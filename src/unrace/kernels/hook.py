"""Where a checker takes over the kernels' launches. Imports neither torch nor Triton."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from unrace.model.launch import Launch


@dataclass(frozen=True)
class Diversion:
    """Who gets the launches, and the GPU they are planned for."""

    on_launch: Callable[[Launch], object]
    arch: str
    sm_count: int
    takes_triton: bool
    on_write: Callable[[str, Sequence[Any]], object]
    is_known: Callable[[Any], bool]


_DIVERSION: ContextVar[Diversion | None] = ContextVar("unrace_kernel_diversion", default=None)


@contextmanager
def diverting(
    on_launch: Callable[[Launch], object],
    arch: str,
    sm_count: int,
    *,
    takes_triton: bool = False,
    on_write: Callable[[str, Sequence[Any]], object] = lambda kernel, tensors: None,
    is_known: Callable[[Any], bool] = lambda tensor: True,
) -> Iterator[None]:
    """Hand every CUDA C++ launch to `on_launch` instead of running it. Tensors may then be on any device.

    Triton kernels are launched as usual, for a caller that intercepts Triton itself, unless `takes_triton`.
    `on_write` is told the tensors that a CUDA C++ kernel would have written. `is_known` says whether an
    integer tensor holds what it would in a real run.
    """
    token = _DIVERSION.set(Diversion(on_launch, arch, sm_count, takes_triton, on_write, is_known))
    try:
        yield
    finally:
        _DIVERSION.reset(token)


def current_diversion() -> Diversion | None:
    return _DIVERSION.get()
