"""Checks the launches that this process makes, a stretch at a time."""

from collections import deque
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unrace.engine.result_cache import Checker
from unrace.model.results import Report
from unrace.programs import events
from unrace.programs.ledger import Ledger
from unrace.programs.policy.settings import Settings
from unrace.programs.recorder import Plan, Recorder
from unrace.report.json_report import report_to_dict


@dataclass(frozen=True)
class Stretch:
    """`reads` describes each read of a value that was not computed.

    `binaries` are kernels with no PTX and no result.
    """

    report: Report
    reads: tuple[str, ...]
    binaries: tuple[str, ...]

    def as_json(self) -> dict[str, Any]:
        return {**report_to_dict(self.report), "binaries": list(self.binaries)}


class Watcher:
    def __init__(self, plan: Plan, settings: Settings, save: Path | None = None) -> None:
        self._events: deque[events.Event] = deque()  # Compiling threads add to it too.
        # On a GPU nearly every test launches some of torch's own kernels, which have no PTX.
        self._ptx_only = settings.ptx_only or not settings.strict
        self._save = save
        self._recorder = Recorder(plan, self._events.append)
        self._checker = Checker(plan.cache, global_memory=settings.global_memory)

    def installed(self) -> AbstractContextManager[None]:
        return self._recorder.installed()

    def reads(self) -> list[str]:
        """Those of the present stretch."""
        return [event.description for event in list(self._events) if isinstance(event, events.ReadUnknown)]

    def finish_stretch(self, *, check: bool = True) -> Stretch:
        """Check what was launched since the last call, repeats of earlier launches included."""
        if check:
            self._recorder.wait()
        self._recorder.forget()
        ledger = Ledger(self._checker, self._save, ptx_only=self._ptx_only)
        while self._events:
            ledger.take(self._events.popleft())
        while check and self._checker.step():
            pass
        return Stretch(ledger.report(), tuple(ledger.reads), tuple(ledger.binaries))

    def inventory(self) -> events.Inventory:
        return self._recorder.inventory()
