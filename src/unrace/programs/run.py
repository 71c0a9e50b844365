"""Running an unchanged program and checking every launch that it makes."""

import dataclasses
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from unrace.engine.result_cache import Checker
from unrace.engine.workers import workers
from unrace.model.cards import card_for
from unrace.model.errors import InputError
from unrace.model.results import Report
from unrace.plumbing.interrupts import Terminated, as_partial, interruptible
from unrace.plumbing.overwrites import note_read
from unrace.plumbing.reading import PathLike
from unrace.programs import compiled, recording
from unrace.programs.compiled import cuda_imports
from unrace.programs.events import Captured, SpoolReader
from unrace.programs.ledger import Ledger, unlaunched
from unrace.programs.planning import plans
from unrace.programs.policy.acceptance import Policy
from unrace.programs.policy.settings import Settings
from unrace.report.wording import count

Progress = Callable[[int, int], None]
_POLL_S = 0.05
_MOST_WAITING = 256
_GRACE_S = 1.5


def run(
    command: list[str],
    settings: Settings,
    policy: Policy,
    *,
    prune: bool = True,
    halt: bool = False,
    save: PathLike | None = None,
    cache: bool = True,
    executor: Executor | None = None,
    progress: Progress | None = None,
    stdout: IO[Any] | int | None = None,
    verbose: bool = False,
    must_vary: bool = False,
) -> Report:
    """With `must_vary`, a value in `settings.vary` that no launch has is a failure."""
    imports = cuda_imports(command[0])
    targets, notes = plans(settings, prune=prune, cache=cache, is_compiled=imports is not None)
    if imports is not None:  # What a compiled program opens cannot be seen, but what it is told to can.
        note_read(*(word.rpartition("=")[2] for word in command))
    if halt and targets[0].arch:
        raise InputError("--halt stops a program before it hangs a GPU, and this run uses none")
    with interruptible(settings.time_budget), workers(targets[0].jobs, executor) as executor:
        checker = Checker(targets[0].cache, executor, settings.global_memory)
        ledger = Ledger(checker, _folder(save), ptx_only=settings.ptx_only)
        watch, failures, stopped = _Watch(ledger, checker, progress), [], None
        try:
            for plan in targets:
                orders = recording.Orders(plan, settings.global_memory, policy if halt else None)
                earlier_reads, earlier_launches = len(ledger.reads), ledger.progress()[1]
                status = watch.run(command, imports, orders, stdout)
                if len(ledger.reads) > earlier_reads and not plan.trust_reads:
                    ledger.note_stop(str(plan.arch))
                elif status and not ledger.halted:
                    where = plan.arch if len(targets) > 1 else None
                    failures.append(_failure(status, where, len(ledger.reads) > earlier_reads))
                elif len(targets) > 1 and ledger.progress()[1] == earlier_launches:
                    ledger.note_idle(str(plan.arch))
            watch.finish()
            failures += _untried(settings.vary, ledger) if must_vary and not failures else ()
        except KeyboardInterrupt as cause:
            checker.stop()
            stopped = cause
        report = ledger.report(with_order=True)
    notes += [*report.notes, *_closing_notes(ledger, checker, verbose)]
    if not (report.results or ledger.progress()[1]):
        notes.append(
            "the program launched no kernel, or none that the filters select, so nothing was checked"
        )
    report = dataclasses.replace(report, failures=(*report.failures, *failures), notes=tuple(notes))
    return as_partial(report, stopped, watch.ending()) if stopped else report


class _Watch:
    """Feeds the ledger while the program runs."""

    def __init__(self, ledger: Ledger, checker: Checker, progress: Progress | None) -> None:
        self._ledger = ledger
        self._checker = checker
        self._progress = progress
        self._status: int | None = None

    def run(
        self,
        command: list[str],
        imports: set[str] | None,
        orders: recording.Orders,
        stdout: IO[Any] | int | None,
    ) -> int:
        """`imports` are those of a compiled CUDA program."""
        with tempfile.TemporaryDirectory(prefix="unrace-", ignore_cleanup_errors=True) as scratch:
            spool, environment = SpoolReader(Path(scratch)), recording.environment(orders, Path(scratch))
            if orders.plan.arch and not card_for(orders.plan.arch).is_amd:
                environment |= compiled.environment(imports, Path(scratch))
            try:
                process = subprocess.Popen(command, env=environment, stdout=stdout)
            except OSError as error:
                raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
            try:
                # A program that outruns the checker waits on disk, not in memory.
                while self._read(spool, _MOST_WAITING) or process.poll() is None:
                    self._work()
            except Terminated:
                process.send_signal(signal.SIGINT)
                raise
            finally:
                self._status = _end(process)
                self._read(spool)
            return self._status

    def finish(self) -> None:
        while self._ledger.is_checking():
            self._work()
        self._show_progress()

    def ending(self) -> str:
        return "" if self._status is None else f"; the program {_fate(self._status)}"

    def _read(self, spool: SpoolReader, most_waiting: float = math.inf) -> bool:
        """Says whether it stopped because that many launches wait."""
        room = most_waiting - self._ledger.backlog()
        for event in spool.new_events() if room > 0 else ():
            self._ledger.take(event)
            if (room := room - isinstance(event, Captured)) <= 0:
                break
        return room <= 0

    def _show_progress(self) -> None:
        if self._progress:
            self._progress(*self._ledger.progress())

    def _work(self) -> None:
        self._show_progress()
        if not self._checker.step():
            time.sleep(_POLL_S)


def _end(process: subprocess.Popen[bytes]) -> int:
    """Ctrl-C at a terminal has reached the program already. Otherwise ask it to stop, then make it."""
    with suppress(KeyboardInterrupt):
        for then in (signal.SIGINT, signal.SIGTERM):
            with suppress(subprocess.TimeoutExpired):
                return process.wait(_GRACE_S)
            process.send_signal(then)
        with suppress(subprocess.TimeoutExpired):
            return process.wait(_GRACE_S)
    process.kill()
    return process.wait()


def command_for(script: PathLike | None, module: str | None) -> list[str]:
    if module is not None and script is None:
        return [sys.executable, "-m", module]
    if script is None or module is not None:
        raise InputError("give a script, or a module with -m")
    name = os.fspath(script)
    if not name.endswith(".py") and (command := shutil.which(name)):  # such as python, pytest or torchrun
        return [command]
    if not os.path.exists(name):
        raise InputError(f"cannot run {name}: no such file or command; for a module, use -m")
    return [sys.executable, "--", name] if cuda_imports(name) is None else [os.path.abspath(name)]


def _folder(save: PathLike | None) -> Path | None:
    if save is None:
        return None
    try:
        Path(save).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot save launches in {save}: {error.strerror}") from None
    return Path(save)


def _fate(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"


def _failure(status: int, arch: str | None, has_read: bool) -> str:
    where = f" on {arch}" if arch else ""
    hint = "; it had been given zeros for values that were not computed, which may be why" if has_read else ""
    return f"the program {_fate(status)}{where}{hint}"


def _untried(vary: Mapping[str, Iterable[Any]], ledger: Ledger) -> Iterator[str]:
    """A misspelt name would otherwise read as a workaround that can go."""
    for name, values in vary.items():
        if not all(ledger.has_tried(name, value) for value in values):
            yield f"{name} could not be varied: no selected kernel is tuned by a parameter of that name"


def _closing_notes(ledger: Ledger, checker: Checker, verbose: bool) -> Iterator[str]:
    for kernel in ledger.halted:
        yield f"the program was stopped before {kernel} started"
    yield from unlaunched(ledger.defined, ledger.used, in_full=verbose)
    if launches := ledger.launches():
        work = (
            f"compiled {ledger.compiled}, checked {checker.checked}, reused {checker.reused} from the cache"
        )
        yield f"{count(launches, 'distinct launch')}: {work}"
