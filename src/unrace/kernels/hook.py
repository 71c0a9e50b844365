"""Where a checker takes over the kernels' launches. Imports neither torch nor Triton."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from unrace.model.launch import Launch

OnLaunch = Callable[[Launch, Mapping[str, Any]], object]  # with a tensor for each buffer, by its name


@dataclass(frozen=True)
class Diversion:
    """Who gets the launches, and the GPU they are planned for."""

    on_launch: OnLaunch
    arch: str
    sm_count: int
    takes_triton: bool
    is_known: Callable[[Any], bool]


_DIVERSION: ContextVar[Diversion | None] = ContextVar("unrace_kernel_diversion", default=None)


@contextmanager
def diverting(
    on_launch: OnLaunch,
    arch: str,
    sm_count: int,
    *,
    takes_triton: bool = False,
    is_known: Callable[[Any], bool] = lambda tensor: True,
) -> Iterator[None]:
    """Hand every CUDA C++ launch to `on_launch` instead of running it. Tensors may then be on any device.

    Triton kernels are launched as usual, for a caller that intercepts Triton itself, unless `takes_triton`.
    `is_known` says whether an integer tensor holds what it would in a real run.
    """
    token = _DIVERSION.set(Diversion(on_launch, arch, sm_count, takes_triton, is_known))
    try:
        yield
    finally:
        _DIVERSION.reset(token)


current_diversion: Callable[[], Diversion | None] = _DIVERSION.get
