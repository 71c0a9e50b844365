"""Where in the program the running call was made."""

import sys
from types import FrameType

from unrace.ir.operands import Location
from unrace.streams.uses import NOWHERE

_TOOLS = {
    "torch",
    "triton",
    "numpy",
    "cuda",
    "numba",
    "numba_cuda",
    "cutlass",
    "tilelang",
    "tvm_ffi",
    "wrapt",
}
_PASS_THROUGH = {*_TOOLS, "unrace", "_pytest", "pytest", "pluggy", "xdist", *sys.stdlib_module_names}


def package_of(frame: FrameType) -> str:
    """What `python -m` runs is known by its own name."""
    spec = frame.f_globals.get("__spec__")
    return str(spec.name if spec else frame.f_globals.get("__name__")).partition(".")[0]


def program_frame() -> FrameType | None:
    """The innermost frame that is neither ours nor a framework's."""
    frame: FrameType | None = sys._getframe()
    while frame and package_of(frame) in _PASS_THROUGH:
        frame = frame.f_back
    return frame


def call_site() -> Location:
    frame = program_frame()
    return Location(frame.f_code.co_filename, frame.f_lineno) if frame else NOWHERE
