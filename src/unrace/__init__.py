"""Find, show and repair races and hangs in tensor-core GPU kernels.

The names in `__all__` are the public surface. They load on first use, so importing unrace is cheap.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_EXPORTS = {
    "unrace.api.checking": ("check", "scan_shapes"),
    "unrace.api.running": ("run",),
    "unrace.api.guarding": ("guard",),
    "unrace.api.scanning": ("scan",),
    "unrace.api.fixing": ("fix", "fix_triton"),
    "unrace.api.on_gpu": ("stress", "confirm"),
    "unrace.api.reporting": ("explain", "render"),
    "unrace.capture.saved": ("load_launch", "save_launch"),
    "unrace.capture.specs": ("TensorSpec",),
    "unrace.errors": ("UnraceError", "InputError", "ToolError"),
    "unrace.findings": ("Access", "Coverage", "Finding", "Gap", "Report", "Result"),
    "unrace.launch": ("Buffer", "Launch", "Struct", "TensorMap"),
}
_HOME = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'unrace' has no attribute {name!r}")
    return getattr(import_module(_HOME[name]), name)


def __dir__() -> list[str]:
    return __all__
