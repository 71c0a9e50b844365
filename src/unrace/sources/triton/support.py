"""Whether a usable Triton is installed. This is the one Triton module that is safe to import without it."""

import os

from unrace.model.errors import ToolError

OLDEST = (3, 6)


def require_triton() -> None:
    try:
        import triton
    except ImportError:
        raise ToolError("Triton is not installed: pip install 'unrace[triton]'") from None
    if tuple(map(int, triton.__version__.split(".")[:2])) < OLDEST:
        raise ToolError(f"unrace needs Triton 3.6 or later, and this is Triton {triton.__version__}")
    if triton.knobs.runtime.interpret:
        raise ToolError("Triton's interpreter compiles nothing to check: unset TRITON_INTERPRET")


def default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, 16)
