"""Asks the compilers that Python calls for line info, with which a cubin carries its PTX.

Only public functions and classes are wrapped. line_info.c does the same for a compiled program.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from unrace.plumbing.importing import when_imported
from unrace.plumbing.patching import Patches

_HAVE_LINES = (b"-lineinfo", b"--generate-line-info", b"-G", b"--device-debug")


def install(patches: Patches) -> None:
    def wrap(module: str, name: str, wrapper: Callable[..., Any]) -> None:
        with suppress(AttributeError):  # Its kernels will be said to have no PTX.
            patches.wrap(sys.modules[module], name, wrapper)

    for module, name, wrapper in (
        ("cuda.bindings.nvrtc", "nvrtcCompileProgram", _compile),
        ("cuda.core._program", "ProgramOptions.__init__", _with_keyword),
        ("cuda.core._linker", "LinkerOptions.__init__", _with_keyword),
        ("numba.cuda", "jit", _with_keyword),
    ):
        patches.callback(when_imported(module, partial(wrap, module, name, wrapper)))


def _compile(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if kwargs or any(each in _HAVE_LINES for each in args[2] or ()):
        return original(*args, **kwargs)
    program, count, options = args
    return original(program, count + 1, [*(options or ())[:count], b"-lineinfo"])


def _with_keyword(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
    return original(*args, **(kwargs if kwargs.get("debug") else {**kwargs, "lineinfo": True}))
