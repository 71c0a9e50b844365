"""From a program's events to a report. Whatever was announced and has no result is `incomplete`."""

import dataclasses
import re
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from unrace.engine.result_cache import Checker, outcome
from unrace.model.errors import UnraceError
from unrace.model.launch import Launch
from unrace.model.results import Finding, Gap, Report, Result
from unrace.plumbing.writing import write_text
from unrace.programs import events
from unrace.programs.between_launches import order_only, with_problem, with_races
from unrace.report.wording import LISTED, listed
from unrace.sources.saved import save_launch
from unrace.sources.triton.configs import describe

_LONGEST_STEM = 120


@dataclass(slots=True)
class _Entry:
    """`dropped` says why an autotuner would not run it."""

    launch: events.Announced
    future: Future[Result] | None = None
    gaps: tuple[Gap, ...] = ()
    dropped: str = ""
    is_binary: bool = False
    identity: str = ""

    @property
    def is_settled(self) -> bool:
        return self.future.done() if self.future else bool(self.gaps or self.dropped)


class Ledger:
    """`save` is a folder that gets each distinct launch.

    With `ptx_only`, a kernel that has no PTX goes to `binaries` and has no result, unless it has a finding.
    """

    def __init__(self, checker: Checker, save: Path | None = None, *, ptx_only: bool = False) -> None:
        self.binaries: list[str] = []
        self.compiled = 0
        self.reads: list[str] = []
        self.unexecuted: list[str] = []
        self.halted: list[str] = []
        self.defined: dict[str, str] = {}
        self.used: set[str] = set()
        self._checker = checker
        self._save = save
        self._ptx_only = ptx_only
        self._entries: dict[str, _Entry] = {}
        self._unsettled: set[str] = set()
        self._distinct: set[Hashable] = set()
        self._failures: list[str] = []
        self._pairs: list[events.Met] = []
        self._parallel: dict[str, bool] = {}
        self._faults: dict[str, Finding | Gap] = {}

    def take(self, event: events.Event) -> None:
        match event:
            case events.Announced():
                self._entries[event.token] = _Entry(event)
                self._unsettled.add(event.token)
            case events.Captured() if event.token in self._entries:
                self._take_launch(event)
            case events.Unchecked():
                self._entries[event.token].gaps = (event.gap,)
            case events.Binary():
                self._take_binary(event)
            case events.Dropped():
                self._entries[event.token].dropped = event.reason
            case events.Compiling():
                self.compiled += 1
            case events.ReadUnknown():
                self.reads.append(event.description)
            case events.NotExecuted():
                self.unexecuted.append(event.description)
            case events.Faulted():
                self._faults[event.launch] = event.problem
            case events.Met():
                self._pairs.append(event)
            case events.Parallel():
                self._parallel[event.arch] = self._parallel.get(event.arch, True) and event.is_known
            case events.Inventory():
                self.defined.update(event.defined)
                self.used.update(event.used)
            case events.Failed():
                self._failures.append(event.message)
            case events.Halted():
                self.halted.append(event.kernel)

    def note_idle(self, arch: str) -> None:
        """One architecture's launches must not let another, with none, pass."""
        self._note(arch, Gap("the program launched no kernel on this architecture"))

    def note_stop(self, arch: str) -> None:
        remedy = "--trust-reads lets it go on with zeros"
        self._note(arch, Gap(f"whatever it would have launched after its stop: {self.reads[-1]}; {remedy}"))

    def _note(self, arch: str, gap: Gap) -> None:
        self._entries[arch] = _Entry(events.Announced(arch, events.PROGRAM, arch, {}), gaps=(gap,))

    def progress(self) -> tuple[int, int]:
        """How many launches are settled, and how many there are so far."""
        return len(self._entries) - len(self._open_entries()), len(self._entries)

    def launches(self) -> int:
        return sum(entry.future is not None for entry in self._entries.values())

    def has_tried(self, name: str, value: object) -> bool:
        """Whether any launch had this value of a tuning parameter."""
        return any((name, value) in entry.launch.config.items() for entry in self._entries.values())

    def is_checking(self) -> bool:
        return self.backlog() > 0

    def backlog(self) -> int:
        """How many launches wait to be checked."""
        return sum(entry.future is not None for entry in self._open_entries())

    def report(self, *, with_order: bool = False) -> Report:
        """With `with_order`, a program that has only copies and operators gets a result for their order."""
        results, failures, dropped = dict[str, Result](), list(self._failures), []
        kept = {(each.launch.kernel, each.launch.arch) for each in self._entries.values() if not each.dropped}
        for token, entry in self._entries.items():
            launch = entry.launch
            name = f"{describe(launch.kernel, launch.config)} on {launch.arch}"
            if entry.dropped and (launch.kernel, launch.arch) in kept:
                dropped.append(f"{name}: {entry.dropped}")
                continue
            try:
                result = _result(entry)
            except UnraceError as error:
                failures.append(f"{name}: {error}")
                continue
            # An error of the check's own is the likely cause of a fault, and says more.
            if (fault := self._faults.get(entry.identity)) and not result.errors:
                result = with_problem(result, fault)
            if entry.is_binary and self._ptx_only and not result.findings:
                self.binaries.append(launch.kernel)
            else:
                results[entry.identity or f"#{token}"] = result
        if not results and with_order:
            results = {arch: order_only(arch) for arch, is_known in self._parallel.items() if is_known}
        notes = [
            *without_ptx(self.binaries),
            *listed(dropped, "configuration", "that an autotuner would drop too, so not checked"),
            *listed(self.unexecuted, "kernel", "with launches that were checked but not executed"),
            *listed(self.reads, "read", "of values that were not computed"),
        ]
        return Report(
            tuple(with_races(results, self._pairs).values()), tuple(dict.fromkeys(failures)), tuple(notes)
        )

    def _open_entries(self) -> list[_Entry]:
        for token in list(self._unsettled):
            if not (entry := self._entries.get(token)) or entry.is_settled:
                self._unsettled.remove(token)
                if entry and entry.future:
                    entry.future = self._checker.shared(entry.future)
        return [self._entries[token] for token in self._unsettled]

    def _take_launch(self, event: events.Captured) -> None:
        key = event.launch.identity()
        if key in self._distinct:
            del self._entries[event.token]
            return
        entry = self._entries[event.token]
        entry.future, entry.identity = self._checker.submit(event.launch), key
        self._distinct.add(key)
        if self._save:
            try:
                _save(event.launch, self._save, key)
            except UnraceError as error:
                self._failures.append(str(error))
                self._save = None

    def _take_binary(self, event: events.Binary) -> None:
        entry = self._entries[event.token]
        if (key := (entry.launch.kernel, event.gap)) in self._distinct:
            del self._entries[event.token]
            return
        self._distinct.add(key)
        entry.gaps, entry.is_binary = (event.gap,), True
        if event.image:
            entry.future = self._checker.submit_binary(event.image, entry.launch.kernel)


def _result(entry: _Entry) -> Result:
    launch, future, gaps = entry.launch, entry.future, entry.gaps
    result = Result(launch.kernel, launch.arch)
    if future and future.done() and not future.cancelled():
        try:
            result = outcome(future)
        except UnraceError as error:
            if not gaps:
                raise
            gaps = (*gaps, Gap(str(error)))
    elif entry.dropped:
        gaps = (Gap(f"no configuration can be launched: {entry.dropped}"),)
    elif future or not gaps:
        gaps = (Gap("the run ended before this launch was checked"),)
    return dataclasses.replace(result, gaps=(*gaps, *result.gaps), config=launch.config, source=launch.source)


def _save(launch: Launch, folder: Path, key: str) -> None:
    stem = re.sub(r"[^\w-]", "_", launch.kernel or "kernel")[:_LONGEST_STEM] + f"-{launch.arch}-{key[:12]}"
    if (launch.arch or "").startswith("gfx"):
        write_text(folder / f"{stem}.amdgcn", launch.ptx)
    else:
        save_launch(launch, folder / f"{stem}.json")


def without_ptx(kernels: Iterable[str]) -> Iterator[str]:
    return listed(
        (name[:_LONGEST_STEM] for name in kernels), "kernel", "with no PTX, so not checked for races"
    )


def unlaunched(defined: dict[str, str], used: set[str], *, in_full: bool) -> Iterator[str]:
    names = [f"{name} ({file})" for name, file in defined.items() if name not in used]
    hint = "" if in_full or len(names) <= LISTED else " (--verbose lists them all)"
    return listed(names, "kernel", f"defined but never launched{hint}", limit=None if in_full else LISTED)
