"""From what a compiled program does to events, each of them once."""

import os
from collections.abc import Hashable

from unrace.model.launch import Launch
from unrace.model.results import Gap
from unrace.programs import events
from unrace.programs.recorder import Plan


class Reporter:
    """A value cannot be followed through machine code, so a read puts every new launch in doubt."""

    def __init__(self, plan: Plan, emit: events.Emit) -> None:
        self._plan, self._emit = plan, emit
        self._seen: set[Hashable] = set()
        self._doubts: tuple[Gap, ...] = ()

    def launched(self, launch: Launch) -> None:
        if token := self._announce(launch.kernel or "", launch.identity()):
            self._emit(events.Captured(token, launch, self._doubts))

    def without_ptx(self, kernel: str, reason: str, image: bytes = b"") -> None:
        if token := self._announce(kernel, reason):
            self._emit(events.Binary(token, Gap(reason), image))

    def unanswered(self, reason: str) -> None:
        if token := self._announce(events.PROGRAM, reason):
            self._emit(events.Unchecked(token, Gap(reason)))

    def read(self, what: str) -> None:
        if what not in self._seen:
            self._seen.add(what)
            self._emit(events.ReadUnknown(what))
        if not self._doubts and not self._plan.trust_reads:
            reason = f"the launch may depend on a made-up value, since the program has read {what}"
            self._doubts = (Gap(f"{reason}; if it only compares results, add --trust-reads"),)

    def _announce(self, kernel: str, identity: Hashable) -> str | None:
        is_wanted = kernel == events.PROGRAM or self._plan.selection.wants(kernel)
        if not is_wanted or (kernel, identity) in self._seen:
            return None
        self._seen.add((kernel, identity))
        token = f"{os.getpid()}-{self._plan.arch}-{len(self._seen)}"
        self._emit(events.Announced(token, kernel, self._plan.arch or "", {}))
        return token
