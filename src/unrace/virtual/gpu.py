"""The one absent GPU on which every front end launches, and which executes each launch."""

import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

from unrace.ir.operands import Location
from unrace.model.cards import Card
from unrace.model.errors import UnraceError
from unrace.model.launch import Launch
from unrace.model.results import Gap
from unrace.plumbing.names import function_name
from unrace.streams import launches
from unrace.streams.clocks import Stream
from unrace.streams.queues import Queues
from unrace.streams.sites import call_site
from unrace.streams.timeline import Touch
from unrace.streams.uses import Meeting, Stored, View
from unrace.virtual.memory import Allocation, Block, Memory
from unrace.virtual.reads import NotComputed, is_explaining_failure
from unrace.virtual.repeats import Repeats

if TYPE_CHECKING:
    from unrace.executor import Fault
    from unrace.executor.memory import Bytes
    from unrace.sources.cuda.usage import Usage

_PROGRESS_EVERY_S = 5.0
RAISE_LIMIT = "--execute-seconds raises the limit"


class Observer(Protocol):
    def launched(self, launch: Launch) -> None:
        """It is to be checked."""

    def unchecked(self, kernel: str, gap: Gap) -> None:
        """A kernel, or with no name the program, did what cannot be checked."""

    def without_ptx(self, kernel: str, reason: str, image: bytes = b"") -> None: ...

    def not_executed(self, kernel: str, reason: str) -> None: ...

    def faulted(self, launch: Launch, fault: "Fault") -> None: ...

    def read(self, description: str) -> None:
        """The program asked for a value that was not computed."""

    def met(self, meeting: Meeting) -> None: ...


class KernelTrap(RuntimeError):
    """What torch and Triton raise after a kernel's failed assertion is a `RuntimeError` too."""


@dataclass(frozen=True)
class Start:
    """A launch and its memory. `buffers` gives None for one that has no memory, as a `TensorSpec` has not.

    `written` names the buffers that it may write. If it `writes_indirectly`, it may write any allocation.
    `variables` are those of its module. `site` is the call that made it, if that is not the running one.
    `ptx` is what to execute, where the launch's own spells out what the variables hold.
    `usage` tells which of the variables it names, and whether it signals to the host.
    """

    launch: Launch
    buffers: Mapping[str, Allocation | None]
    written: Collection[str]
    writes_indirectly: bool = False
    variables: Mapping[str, Allocation] = field(default_factory=dict)
    site: Location | None = None
    ptx: str = ""
    usage: "Usage | None" = None

    @property
    def kernel(self) -> str:
        return function_name(self.launch.kernel or "a kernel")[0]

    def touches(self, found: Sequence[Allocation]) -> Iterator[Touch]:
        """`found` are the allocations that it reached, or may have, through stored pointers."""
        for name, each in self.buffers.items():
            if each:
                yield Touch(each.history, name, name in self.written)
        for name, space in self.usage.variables.items() if self.usage else ():
            if each := self.variables.get(name):
                # The check does not follow loads from constant memory.
                part = View(0, (each.size_bytes,), is_exact=False) if space == "const" else name
                yield Touch(each.history, part, name in self.written)
        given = [each for each in self.buffers.values() if each] if found or self.writes_indirectly else []
        known = tuple((each.address, each.address + each.size_bytes) for each in (*found, *given))
        for allocations, is_given in ((found, False), (given, True)):
            for each in allocations:
                yield Touch(each.history, Stored(each.address, known, is_given), self.writes_indirectly)


class Gpu:
    """No launch executes for longer than `limit_seconds`.

    With `trust_reads`, a read never stops the program.
    """

    def __init__(
        self, card: Card, observer: Observer, limit_seconds: float, *, trust_reads: bool = False
    ) -> None:
        self.card, self.observer, self.limit_seconds = card, observer, limit_seconds
        self.memory = Memory()
        self.queues = Queues(observer.met)
        self.output: Callable[[str], object] = lambda text: sys.stdout.write(text)
        self.has_libraries = False  # whether this process has the stand-ins for CUDA's
        self._trust_reads = trust_reads
        self._repeats = Repeats()
        self._too_long: dict[str, str] = {}

    def run(self, start: Start, stream: Stream) -> None:
        """Executes the launch, or marks all that it may write as not computed."""
        identity, found = start.launch.identity(), list[Allocation]()
        uncomputed: str | None = f"the output of {start.kernel}, which failed"
        try:
            uncomputed = self._execute(start, identity, found)
        except KernelTrap:
            uncomputed = None  # A card, too, keeps what was written before the trap.
            raise
        finally:
            reached = list(self.memory) if uncomputed and start.writes_indirectly else found
            launches.queue(
                self.queues.timeline,
                stream,
                start.launch,
                identity,
                start.touches(reached),
                start.site or call_site(),
                signals_host=bool(start.usage and start.usage.signals_host),
            )
            everything = {**start.buffers, **start.variables}
            written = [allocation for name, allocation in everything.items() if name in start.written]
            for allocation in filter(None, written):
                allocation.was_written(uncomputed)
            for allocation in reached if start.writes_indirectly else ():
                allocation.was_written(uncomputed)

    def read(self, what: str) -> None:
        """The program asks for a value that was not computed."""
        if is_explaining_failure():
            return
        file, line = call_site()
        description = f"{f'{file}:{line}' if file else 'the program'} reads {what}"
        self.observer.read(description)
        if not self._trust_reads:
            raise NotComputed(f"unrace: stopped, as {description}")

    def _execute(self, start: Start, identity: str, found: list[Allocation]) -> str | None:
        """Says what the outputs are, if they are not computed."""
        inputs = (*start.buffers.values(), *start.variables.values())
        if None in inputs:
            reason = "it is given a pointer to no memory, as a TensorSpec is"
        elif self.card.is_amd:
            reason = "values are not computed for AMD"
        elif not self.limit_seconds:
            reason = f"none is executed; {RAISE_LIMIT}"
        elif stale := next((each.uncomputed for each in inputs if each and each.uncomputed), None):
            self.observer.not_executed(start.kernel, f"it is given {origin(stale)}")
            return derived(stale)
        elif not (reason := self._too_long.get(identity) or self._compute(start, identity, found)):
            stale = next((each.uncomputed for each in found if each.uncomputed), None)
            return stale and derived(stale)
        self.observer.not_executed(start.kernel, reason)
        return f"the output of {start.kernel}, which was not executed ({reason})"

    def _compute(self, start: Start, identity: str, found: list[Allocation]) -> str:
        """Says why the launch did not finish. `found` gains what it reached through stored pointers."""
        from unrace import executor

        given = [each for each in (*start.buffers.values(), *start.variables.values()) if each]
        before, began = self._repeats.state(identity, given), time.monotonic()
        if self._repeats.changes_nothing(identity, before):
            return ""
        try:
            has_effects = self._call_executor(start, found)
        except executor.Trapped as trap:
            raise KernelTrap(f"CUDA error: device-side assert triggered in {start.kernel}: {trap}") from None
        except executor.TooLong as error:
            return self._too_long.setdefault(identity, f"{error}; {RAISE_LIMIT} of {self.limit_seconds:g} s")
        except UnraceError as error:
            # An address made from a value that was not computed says nothing about the kernel.
            if isinstance(error, executor.Fault) and not any(each.uncomputed for each in found):
                self.observer.faulted(start.launch, error)
            return str(error)
        if not found and not has_effects:
            self._repeats.executed(
                identity, time.monotonic() - began, before, self._repeats.state(identity, given)
            )
        return ""

    def _call_executor(self, start: Start, found: list[Allocation]) -> bool:
        """Says whether the kernel printed or allocated, which a repeat would do anew."""
        from unrace import executor

        def find(address: int) -> "tuple[int, Bytes] | None":
            if (allocation := self.memory.at(address)) is None:
                return None
            found.append(allocation)
            return allocation.address, allocation.contents()

        memory, outcomes = executor.DeviceMemory(find), []
        for name, allocation in start.buffers.items():
            if allocation:
                memory.add(name, allocation.contents(), allocation.address)
        executor.execute(
            replace(start.launch, ptx=start.ptx) if start.ptx else start.launch,
            memory,
            variables={name: allocation.contents() for name, allocation in start.variables.items()},
            limit_seconds=self.limit_seconds,
            progress=_Progress(start.kernel),
            output=lambda text: outcomes.append(self.output(text)),
        )
        heap = [each for name, each in memory.named.items() if name.startswith("the heap block")]
        for region in heap:  # What a kernel allocates outlasts it.
            self.memory.add(block := Block(region.array.size, region.address, region.array))
            block.was_written(None)
        return bool(outcomes or heap)


_DERIVED = "a value made from "


def derived(uncomputed: str) -> str:
    return _DERIVED + origin(uncomputed)


def origin(uncomputed: str) -> str:
    return uncomputed.removeprefix(_DERIVED)


class _Progress:
    """Speaks only of a launch that takes long, and past any capture of the program's own output."""

    def __init__(self, kernel: str) -> None:
        self._kernel, self._began = kernel, time.monotonic()
        self._due = self._began + _PROGRESS_EVERY_S

    def __call__(self, done: int, total: int) -> None:
        if (now := time.monotonic()) >= self._due and done < total:
            self._due = now + _PROGRESS_EVERY_S
            news = f"unrace: executing {self._kernel}: {done} of {total} CTAs in {now - self._began:.0f} s"
            print(news, file=sys.__stderr__, flush=True)
