"""Find, show and repair races and hangs in tensor-core GPU kernels.

The names in `__all__` are the public surface. They load on first use, so importing unrace is cheap.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_EXPORTS = {
    "unrace.api": (
        *("check", "scan_shapes", "run", "guard", "scan"),
        *("fix", "fix_triton", "stress", "confirm", "explain"),
    ),
    "unrace.report.formats": ("render",),
    "unrace.sources.saved": ("load_launch", "save_launch"),
    "unrace.sources.specs": ("TensorSpec",),
    "unrace.model.errors": ("UnraceError", "InputError", "ToolError"),
    "unrace.model.results": ("Access", "Coverage", "Finding", "Gap", "Report", "Result"),
    "unrace.model.launch": ("Buffer", "Launch", "Struct", "TensorMap"),
}
_HOME = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'unrace' has no attribute {name!r}")
    return getattr(import_module(_HOME[name]), name)


def __dir__() -> list[str]:
    return __all__
