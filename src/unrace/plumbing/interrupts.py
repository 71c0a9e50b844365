"""Being terminated, or running out of time, unwinds like Ctrl-C, so that a run can report what it has."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from unrace.model.errors import InputError
from unrace.model.results import Report

_QUIET_SECONDS = 10


class Terminated(KeyboardInterrupt):
    """Unlike Ctrl-C at a terminal, it has reached no other process."""


class OutOfTime(Terminated):
    """Its argument is the budget in seconds."""


@contextmanager
def interruptible(budget_seconds: float | None = None) -> Iterator[None]:
    """Raise `Terminated` at SIGTERM or SIGHUP, and `OutOfTime` once the budget is spent.

    A signal that soon follows another does nothing, since the run is writing its report by then.
    """
    if threading.current_thread() is not threading.main_thread():
        if budget_seconds:
            raise InputError("a time budget works only in the main thread")
        yield
        return
    main, cause, quiet_until = threading.get_ident(), Terminated(), 0.0

    def stop(*_: object) -> None:
        nonlocal quiet_until
        if time.monotonic() >= quiet_until:
            quiet_until = time.monotonic() + _QUIET_SECONDS
            raise cause

    def expire() -> None:
        nonlocal cause
        cause = OutOfTime(budget_seconds)
        signal.pthread_kill(main, signal.SIGTERM)

    # Under nohup SIGHUP is ignored, and stays so.
    numbers = [signal.SIGTERM, *[signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) is signal.SIG_DFL)]
    previous = {number: signal.signal(number, stop) for number in numbers}
    timer = threading.Timer(budget_seconds or 0, expire)
    timer.daemon = True
    try:
        if budget_seconds:
            timer.start()
        yield
    finally:
        quiet_until = math.inf
        timer.cancel()
        if timer.is_alive():
            timer.join()
        for number, handler in previous.items():
            signal.signal(number, handler)


def as_partial(report: Report, cause: BaseException, detail: str = "") -> Report:
    """Time that runs out leaves a run incomplete; any other early end is a failure."""
    if isinstance(cause, OutOfTime):
        note = f"the time budget of {cause.args[0]:g} s ran out, so these are the results so far"
        return replace(report, partial=True, notes=(*report.notes, note))
    failure = f"interrupted, so these are the results so far{detail}"
    return replace(report, partial=True, failures=(*report.failures, failure))
