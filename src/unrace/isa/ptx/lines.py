"""The line table: from `.loc` directives and their inlining chains to the line that the user wrote."""

import re
from collections import defaultdict
from typing import NamedTuple

from unrace.ir.operands import Location

_FILE = re.compile(r'\.file\s+(\d+)\s+"([^"\n]*)"(?:[ \t]+"([^"\n]*)")?')
_LOC = re.compile(
    r"\.loc\s+(\d+)\s+(\d+)(?:[ \t]+(\d+))?(?:.*?function_name\s+([^,\s]+))?"
    r"(?:.*?inlined_at\s+(\d+)\s+(\d+)\s+(\d+))?"
)
# Triton before 3.7 gives the inlining chain only in a comment.
_COMMENT_CALLER = re.compile(r"@\[ (.+?):(\d+)(?::\d+)? ")
_LIBRARY = re.compile(
    r"[/\\](?:cute|cutlass[/\\](?:arch|pipeline)|cccl|targets[/\\][^/\\]+[/\\]include|triton[/\\](?:language|experimental))"
    r"[/\\]|[/\\]cutlass[/\\]device_kernel\.h$"
    r"|/ck/(?:utility|tensor_description|tensor_operation/gpu/(?:thread|warp))/|/ck_tile/core/|/hip/amd_detail/"
)
_COMPOSABLE_KERNEL = re.compile(r"/ck/tensor_operation/|/ck_tile/")  # where its kernels start
_MAX_FRAMES = 64
_WRAPPER_LINES = 3


class Frames(NamedTuple):
    """An instruction's inlining chain, innermost first, and the label of the innermost function."""

    chain: tuple[Location, ...]
    function: str | None


class LineTable:
    def __init__(self, text: str) -> None:
        self._files = {
            number: _unescape(
                first if not second else second if second.startswith("/") else f"{first}/{second}"
            )
            for number, first, second in _FILE.findall(text)
        }
        self._by_base_name = {re.split(r"[/\\]", path)[-1]: path for path in self._files.values()}
        # clang's comments give a path from its working folder, which `.file` states apart.
        self._by_base_name |= {
            _unescape(name): self._files[number] for number, _, name in _FILE.findall(text) if name
        }
        self._chains: dict[tuple[str, ...], tuple[Location, ...]] = {}
        self._function_lines: dict[str | None, set[Location]] = defaultdict(set)

    def read(self, directive: str) -> Frames | None:
        """The frames of one `.loc` line; None where the compiler marks code as having no line."""
        match = _LOC.match(directive)
        if match is None or match[1] not in self._files:
            return None
        here = Location(self._files[match[1]], int(match[2]))
        if match[5]:
            caller = Location(self._files.get(match[5], ""), int(match[6]))
            callers = self._chains.get(match.group(5, 6, 7), (caller,))
        else:
            found = _COMMENT_CALLER.findall(directive) if "@[" in directive else []
            callers = tuple(Location(self._by_base_name.get(file, file), int(line)) for file, line in found)
        chain = tuple(frame for frame in (here, *callers[-_MAX_FRAMES:]) if frame.line and frame.file)
        self._chains[match.group(1, 2, 3)] = chain
        self._function_lines[match[4]].add(here)
        return Frames(chain, match[4]) if chain else None

    def users_line(self, frames: Frames, in_assembly: bool) -> Location:
        """The innermost frame in the kernel's own file; for a library's kernel, outside its primitives."""
        chain = frames.chain
        if len(chain) == 1:
            return chain[0]
        if in_assembly and not chain[0].file.endswith(".py") and self._is_thin(frames.function):
            chain = chain[1:]  # every use of a C++ wrapper around one instruction would share its line
        home = chain[-1].file
        if _LIBRARY.search(home) or _COMPOSABLE_KERNEL.search(home):
            return next((frame for frame in chain if not _LIBRARY.search(frame.file)), chain[-1])
        return next(frame for frame in chain if frame.file == home)

    def _is_thin(self, function: str | None) -> bool:
        return function is not None and len(self._function_lines[function]) <= _WRAPPER_LINES


def _unescape(path: str) -> str:
    """LLVM writes the bytes of a non-ASCII path as octal escapes."""
    raw = re.sub(
        rb"\\([0-3][0-7]{2}|\\)",
        lambda match: b"\\" if match[1] == b"\\" else bytes([int(match[1], 8)]),
        path.encode(errors="replace"),
    )
    return raw.decode(errors="replace")
