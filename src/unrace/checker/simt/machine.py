"""The state that instructions act on, and the questions they ask about their operands."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from operator import and_
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from unrace.checker.classes import Class
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Broken, MissingArgument, Misuse, Party, Run, Undecided, Widen
from unrace.checker.plans import Plan
from unrace.checker.simt.lanes import Lanes, LaneTable
from unrace.checker.values import Known, Memo, Sameness, Source, Unknown, Value, Varying
from unrace.ir.ops import Branch, Op, Store
from unrace.model.threads import from_flags, from_members
from unrace.ordering.events import Event
from unrace.ordering.trace import Batch, Chunk, Trace

MAX_GUESSES = 12
AnyEvent = TypeVar("AnyEvent", bound=Event)
Unit = TypeVar("Unit")


@dataclass(eq=False)
class Cta:
    """`index` is how events name it. `live` holds the threads that have not exited.

    `epoch` counts the barriers that all its threads have passed together.
    """

    index: int
    rank: int
    live: int
    peers: list["Cta"] = field(default_factory=list)
    epoch: int = 0


class Focus(NamedTuple):
    """What a run looks at. By default that is all that happens inside a cluster, and no global memory."""

    followed: frozenset[Op] = frozenset()  # the global accesses whose addresses are computed
    needs_grid_wait: bool = False  # in a dependent launch, every global access should follow the wait
    as_events: bool = False  # they go into the trace, and not into footprints
    skips_shared: bool = False  # another run has checked shared and tensor memory
    runs_flags: bool = False  # all clusters are present, so global flags hold real values
    merges_branches: bool = False  # faster, but it can leave doubts that an exact run settles


class RunMemo(Memo):
    """A memo for what may sort clusters, guess or report. Only such entries go when the run ends."""

    __slots__ = ("machine", "passing")

    def __init__(self, compute: Callable[..., Any], machine: "Machine") -> None:
        super().__init__(compute)
        self.machine = machine
        self.passing: list[Any] = []

    def __missing__(self, key: Any) -> Any:
        reports = self.machine.reports
        value = super().__missing__(key)
        for part in key if type(key) is tuple else (key,):
            if type(part) is Unknown or (isinstance(part, Varying) and part.by_cluster):
                reports = -1
        if reports != self.machine.reports:
            self.passing.append(key)
            if len(self.passing) > 2 * len(self):
                self.passing = [key for key in self.passing if key in self]
        return value

    def end_run(self) -> None:
        while self.passing:
            self.pop(self.passing.pop(), None)


class Machine:
    """It outlives a run, so that events and chunks are shared between runs. `start` begins the next one.

    `tracked` holds the stores whose values matter.
    """

    def __init__(self, kernel: Kernel, focus: Focus, tracked: frozenset[Op]) -> None:
        self.kernel, self.pool = kernel, kernel.pool
        self.focus, self.tracked = focus, _with_their_lines(kernel, tracked)
        self.at_end: list[Callable[[], None]] = []  # called when a run is over
        self.lanes = LaneTable(kernel.threads, kernel.pool)
        self.assumptions: dict[str, None] = {}
        self.pending: list[Batch] = []
        self.ctas: list[Cta] = []
        self.resident_clusters = 0
        self._chunks: dict[tuple[Batch, ...], Chunk] = {}
        self._events: dict[tuple[Any, ...], Any] = {}
        self.reports = 0
        self._shared_memos: dict[object, Memo] = {}
        self._run_memos: list[Callable[[], None]] = []
        self._units: dict[type, Any] = {}
        self.agree = self.memo(lambda value, lanes: self.group.agree(value, lanes))
        self.true_in = self.memo(self._true_in)
        self.both = self.pool.memo("both", lambda: partial(self.pool.apply, and_))

    def start(self, group: Class, plan: Plan) -> Run:
        self.group, self.plan = group, plan
        # Inside a branch that is run for all clusters at once, the threads that really take it.
        self.clusters_guard: Known = 1
        self.not_resident = ""  # why some clusters have not started
        self._guesses: dict[Unknown, bool] = {}
        self._guessed_sources: set[Source] = set()
        self.pool.before_costly_work = group.start_over_if_sparse
        self.pending.clear()
        self.ctas.clear()
        trace = Trace(self._chunks, pending=self.pending, cluster_size=self.kernel.cluster_size)
        self.run = Run(trace, plan, self.resident_clusters)
        for end_run in self._run_memos:
            end_run()
        for unit in self._units.values():
            unit.reset()
        return self.run

    def take_as_example(self, row: int) -> None:
        """Another cluster of the class, which so far has done the same."""
        self.group.row, number = row, int(self.group.clusters[row])
        for cta in self.ctas:
            self.run.cta_numbers[cta.index] = self.kernel.cta_number(number, cta.rank)
            self.run.cluster_of[cta.index] = number

    def unit(self, kind: Callable[["Machine"], Unit]) -> Unit:
        """The one object that holds a kind of hardware's state. It has a `reset` method."""
        assert isinstance(kind, type)
        if kind not in self._units:
            self._units[kind] = kind(self)
            self._units[kind].reset()
        unit: Unit = self._units[kind]
        return unit

    def memo(self, compute: Callable[..., Any], *, stateful: bool = False) -> Memo:
        """A `stateful` one also depends on the run's memory, so nothing in it outlasts the run."""
        memo = Memo(compute) if stateful else RunMemo(compute, self)
        self._run_memos.append(memo.end_run if isinstance(memo, RunMemo) else memo.clear)
        return memo

    def shared_memo(self, name: object, compute: Callable[..., Any]) -> Memo:
        """One memo for all the instructions that compute the same."""
        if name not in self._shared_memos:
            self._shared_memos[name] = self.memo(compute)
        return self._shared_memos[name]

    def event(
        self, kind: type[AnyEvent], instruction: Op, lanes: Lanes, *fields: Any, **named: Any
    ) -> AnyEvent:
        key = (kind, instruction, lanes.cta, lanes.mask, *fields, *named.items())
        event: AnyEvent | None = self._events.get(key)
        if event is None:
            event = self._events[key] = kind(instruction, lanes.cta, lanes.mask, *fields, **named)
        return event

    def gap(self, instruction: Op | None, reason: str) -> None:
        self.reports += 1
        self.run.gaps.setdefault(instruction, reason)

    def misuse(self, code: str, message: str, instruction: Op, lanes: Lanes, *others: Party) -> None:
        self.reports += 1
        party = Party(instruction, lanes.cta, lanes.mask)
        if lanes.maybe:
            self.gap(instruction, f"unknown data decides whether this happens: {message}")
        elif all((m.code, m.parties[-1].instruction) != (code, instruction) for m in self.run.misuses):
            self.run.misuses.append(Misuse(code, message, (*others, party)))

    def fail(self, code: str, message: str, instruction: Op, lanes: Lanes, *others: Party) -> NoReturn:
        self.misuse(code, message, instruction, lanes, *others)
        raise Broken

    def ask_for(self, value: Unknown) -> None:
        """Stops the run if a wider slice, or one more argument, would make the value known."""
        self.note_unknown(value)
        if value.missing:
            raise MissingArgument(value.missing)

    def note_unknown(self, value: Unknown) -> None:
        """For a value that the run can do without. It still stops if a wider slice would know it."""
        if all(source.needs or source.missing for source in value.sources):
            if needs := frozenset[Op]().union(*(source.needs for source in value.sources)):
                raise Widen(needs)
            self.run.missing = self.run.missing or value.missing

    def explain(self, value: Unknown, what: str) -> str:
        sources = sorted(value.sources, key=lambda s: (bool(s.needs or s.missing), s.description))
        source, place = sources[0], sources[0].instruction
        at = f" (line {place.location.line})" if place else ", which was not given" if source.missing else ""
        return f"{what} depends on {source.description}{at}"

    def known(self, value: Value, lanes: Lanes, instruction: Op, what: str) -> Known:
        if isinstance(value, Unknown):
            self.ask_for(value)
            raise Undecided(instruction, self.explain(value, what))
        agreed: Known = value if isinstance(value, int) else self.agree[value, lanes]
        return agreed

    def spread(
        self, lanes: Lanes, instruction: Op, what: str, *values: Value
    ) -> list[tuple[Lanes, tuple[int, ...]]]:
        """The threads, grouped by the values that they hold."""
        known = [self.known(value, lanes, instruction, what) for value in values]
        if not any(isinstance(value, Varying) for value in known):
            return [(lanes, tuple(value for value in known if isinstance(value, int)))]
        columns = (in_threads(value, lanes).tolist() for value in known)
        groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for thread, *row in zip(lanes.threads.tolist(), *columns, strict=True):
            groups[tuple(row)].append(thread)
        return [(lanes.only(from_members(np.array(threads))), row) for row, threads in groups.items()]

    def active(
        self, lanes: Lanes, guard: Value, instruction: Op, *, synchronises: bool, insists: bool = True
    ) -> Lanes | None:
        """The threads in which an instruction's guard lets it run."""
        negated = instruction.negated
        if isinstance(guard, Unknown):
            possible = self.possibly(lanes, guard, not negated)
            if not possible or not possible & self.possibly(lanes, guard, negated):
                return lanes.only(possible) if possible else None
            (self.ask_for if insists else self.note_unknown)(guard)
            if not synchronises:
                return lanes.only(possible).doubted()
            mask = possible if self.guess(guard, lanes, instruction, True) != negated else 0
        else:
            mask = self.true_in[guard, lanes] ^ (lanes.mask if negated else 0)
        return lanes if mask == lanes.mask else lanes.only(mask) if mask else None

    def possibly(self, lanes: Lanes, predicate: Unknown, outcome: bool) -> int:
        """The threads in which an unknown predicate can have this outcome."""
        mask: int = self.true_in[predicate.at_most if outcome else predicate.at_least, lanes]
        return mask if outcome else lanes.mask ^ mask

    def can_guess(self, predicate: Unknown, lanes: Lanes) -> bool:
        needed = Sameness.NONE if lanes.count == 1 else Sameness.WARP if lanes.in_one_warp else Sameness.CTA
        return predicate.sameness >= needed and not lanes.maybe

    def guess(self, predicate: Unknown, lanes: Lanes, instruction: Op, first: bool) -> bool:
        """An outcome for a predicate on which the threads agree. Other runs take the other one."""
        if predicate.opposite:
            return not self.guess(predicate.opposite, lanes, instruction, not first)
        if not self.can_guess(predicate, lanes):
            raise Undecided(instruction, self.explain(predicate, "which threads synchronise"))
        if predicate in self._guesses and predicate.sameness == Sameness.CTA:
            return self._guesses[predicate]
        run = self.run
        if len(run.guessed) >= MAX_GUESSES:
            raise Undecided(instruction, self.explain(predicate, "how often the threads synchronise"))
        picks_callee = isinstance(instruction, Branch) and instruction.picks_callee
        if picks_callee or self._guessed_sources & predicate.sources:
            run.doubtful = run.doubtful or instruction
        self._guessed_sources |= predicate.sources
        flipped = len(run.guessed) < len(self.plan.flips) and self.plan.flips[len(run.guessed)]
        run.guessed.append(flipped)
        run.last_guess = instruction
        self._guesses[predicate] = first != flipped
        return first != flipped

    def assume(self, assumption: str) -> None:
        self.assumptions[assumption] = None

    def party(self, instruction: Op, lanes: Lanes, detail: str = "") -> Party:
        return Party(instruction, lanes.cta, lanes.mask, detail)

    def emit(self, events: Iterable[Event]) -> None:
        self.pending.append(tuple(events))

    def _true_in(self, predicate: Known, lanes: Lanes) -> int:
        if not isinstance(predicate, int):
            predicate = self.agree[predicate, lanes]
        if isinstance(predicate, int):
            return lanes.mask if predicate & 1 else 0
        return from_flags(predicate.array[0] & 1) & lanes.mask


def _with_their_lines(kernel: Kernel, tracked: frozenset[Op]) -> frozenset[Op]:
    """One store in the source is often many in the code, and each would else start the run again."""
    lines = {(op.location, op.opcode) for op in tracked if isinstance(op, Store)}
    stores = kernel.program.find(Store) if lines else []
    return tracked | {op for _, op in stores if (op.location, op.opcode) in lines}


def in_threads(value: Known, lanes: Lanes) -> Any:
    """One cluster's value as an array with an entry for each of these threads."""
    if isinstance(value, int):
        return np.full(lanes.count, value, np.uint64)
    return value.array[0] if lanes.is_everyone else value.array[0, lanes.threads]
