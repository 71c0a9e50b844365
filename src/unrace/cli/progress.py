"""A progress bar on a terminal's last row. The rows above it scroll, so the program's output is untouched."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_BAR_COLUMNS = 30
_SAVE, _RESTORE, _ERASE = "\0337", "\0338", "\033[2K"


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None] | None]:
    """Yields the function that redraws it, or None if stderr is no terminal."""
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb" or _size().lines < 3:
        yield None
        return
    started, shown = time.monotonic(), ""

    def draw(done: int, total: int) -> None:
        nonlocal shown
        columns, rows = _size()
        bar = ("#" * (_BAR_COLUMNS * done // max(total, 1))).ljust(_BAR_COLUMNS, "-")
        line = f"unrace [{bar}] {done}/{total} launches, {time.monotonic() - started:.0f} s"[: columns - 1]
        if line != shown:
            shown = line
            _write(f"{_SAVE}\033[1;{rows - 1}r\033[{rows};1H{_ERASE}{line}{_RESTORE}")

    _write("\n\033[A")  # Frees the last row.
    try:
        yield draw
    finally:
        _write(f"{_SAVE}\033[r\033[{_size().lines};1H{_ERASE}{_RESTORE}")


def _size() -> os.terminal_size:
    return os.get_terminal_size(sys.stderr.fileno())


def _write(text: str) -> None:
    sys.stderr.write(text)
    sys.stderr.flush()
