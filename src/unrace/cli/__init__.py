"""The `unrace` command. Exit code 1 means a hazard, so nothing else may end the process with it."""

import ctypes
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

EXIT_FAILURE = 2


def main(argv: Sequence[str] | None = None) -> NoReturn:
    if argv is None:
        _force_exit_code(EXIT_FAILURE)
    try:
        from unrace.cli.app import run_command  # Even an import can fail, when memory is short.

        code = run_command(list(sys.argv[1:] if argv is None else argv))
    except Exception as error:
        code = EXIT_FAILURE
        print(f"error: unrace itself failed ({type(error).__name__}: {error})", file=sys.stderr)
        if os.environ.get("UNRACE_TRACEBACK"):
            traceback.print_exc()
    if argv is None:
        _force_exit_code(code)
    sys.exit(code)


def _force_exit_code(code: int) -> None:
    """Whoever calls C's `exit` from now on, as a BLAS does with 1 when it gets no memory."""
    with suppress(AttributeError, OSError):
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(code), None)
