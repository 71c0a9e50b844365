"""Where in the program the running call was made."""

import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from types import FrameType

from unrace.binaries import tools
from unrace.ir.operands import Location
from unrace.model.errors import ToolError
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
    "tvm",
    "tvm_ffi",
    "wrapt",
}
_BACKWARD = "_engine_run_backward"
_TOOLKIT_SOURCE = re.compile(r"/tmpxft_|/include/(cuda_runtime\w*\.h$|c\+\+/|(.*/)?bits/)")
_PASS_THROUGH = {*_TOOLS, "unrace", "_pytest", "pytest", "pluggy", "xdist", *sys.stdlib_module_names}


def package_of(frame: FrameType) -> str:
    """What `python -m` runs is known by its own name."""
    spec = frame.f_globals.get("__spec__")
    return str(spec.name if spec else frame.f_globals.get("__name__")).partition(".")[0]


def program_frame(innermost: FrameType | None = None) -> FrameType | None:
    """The innermost frame that is neither ours nor a framework's."""
    frame: FrameType | None = innermost or sys._getframe()
    while frame and package_of(frame) in _PASS_THROUGH:
        frame = frame.f_back
    return frame


def call_site() -> Location:
    """On a card a backward pass has a thread of its own, which works for the one that waits for it."""
    frame = program_frame()
    if frame is None:
        waiting = (each for each in sys._current_frames().values() if each.f_code.co_name == _BACKWARD)
        frame = next(map(program_frame, waiting), None)
    return Location(frame.f_code.co_filename, frame.f_lineno) if frame else NOWHERE


def machine_site(binary: str, frames: Iterable[int]) -> Location:
    return Location(f"{binary}+{','.join(map(hex, frames))}", 0)


@lru_cache(maxsize=1024)
def in_source(site: Location) -> Location:
    """Frames in machine code become a line, if the program was built with `-g`."""
    if site.line or not (place := re.fullmatch(r"(.+)\+(0x[0-9a-fx,]+)", site.file)):
        return site
    binary, frames = place[1], place[2].split(",")
    with suppress(ToolError):
        said = tools.run(["addr2line", "--inlines", "--exe", binary, *frames]).stdout
        for file, line in re.findall(r"^([^?].*):([1-9]\d*)", said, re.MULTILINE):
            if not _TOOLKIT_SOURCE.search(file):
                return Location(file, int(line))
    return Location(f"{binary}+{frames[0]}", 0)
