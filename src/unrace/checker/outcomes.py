"""What one run of the interpreter yields, and the ways in which it can stop early."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from unrace.checker.placements import Placement, Unplaced
from unrace.checker.plans import Plan, Turn
from unrace.ir.ops import Op
from unrace.model.codes import lookup
from unrace.model.errors import InputError
from unrace.model.results import Wait
from unrace.ordering.events import Kind
from unrace.ordering.trace import Trace


class Party(NamedTuple):
    """Some threads at one instruction."""

    instruction: Op
    cta: int
    mask: int
    detail: str = ""


class Misuse(NamedTuple):
    """A fault that shows in the run itself, whatever the schedule."""

    code: str
    message: str
    parties: tuple[Party, ...]
    waits: tuple[Wait, ...] = ()


@dataclass(eq=False)
class Run:
    """`clusters` counts those that it stands for. `cta_numbers` and `cluster_of` place its CTAs in the grid.

    `guessed` holds the outcome taken at each branch on unknown data. If two of them rest on the same data,
    or one picks a function to call, `doubtful` names it: the path may be impossible.
    """

    trace: Trace
    plan: Plan = field(default_factory=Plan)
    thieves: int = 0  # the clusters that started and cancelled the rest, if work was stolen
    clusters: int = 1
    cta_numbers: dict[int, int] = field(default_factory=dict)
    cluster_of: dict[int, int] = field(default_factory=dict)
    misuses: list[Misuse] = field(default_factory=list)
    unwritten_locals: dict[Op, None] = field(default_factory=dict)  # loads of stack bytes that nothing wrote
    gaps: dict[Op | None, str] = field(default_factory=dict)
    guessed: list[bool] = field(default_factory=list)
    last_guess: Op | None = None
    doubtful: Op | None = None
    turns: list[Turn] | None = field(default_factory=list)  # its flag operations; None if there were too many
    placements: list[Placement] = field(default_factory=list)
    unplaced: dict[Op, Unplaced] = field(default_factory=dict)
    tensors_read: dict[Op, tuple[int, int]] = field(
        default_factory=dict
    )  # where only the whole tensor is noted
    global_kinds: dict[Op, Kind] = field(default_factory=dict)  # of the global accesses that were made
    missing: str = ""  # an argument that would have made one of them certain
    took_turns: bool = False  # at flags
    single_looks: set[Op] = field(default_factory=set)  # its reads of flags that are not polled
    has_merged_branches: bool = False
    needs_real_counters: bool = False  # dealing their numbers in turn is not enough
    may_be_overtaken: bool = False  # threads came to a flag after standing by at another
    has_unknown_flags: bool = False  # it read a global flag without the other clusters
    may_wait: bool = False  # and did so in a loop
    unfollowed_flag: Op | None = None  # a flag of unknown value, which may order more than the trace shows

    @property
    def is_misused(self) -> bool:
        """Whether it met a misuse that is an error."""
        return any(lookup(each.code).severity == "error" for each in self.misuses)

    @property
    def history(self) -> object:
        """Equal for runs whose turns differ only in ways that cannot matter. None if that is not known."""
        if self.turns is None:
            return None
        writers: dict[object, list[object]] = defaultdict(list)
        reads = set()
        for turn in self.turns:
            reads |= {(turn.actor, word, len(writers[word])) for word in turn.read}
            for word in turn.written:
                writers[word].append(turn.actor)
        return (
            tuple(self.guessed),
            frozenset(reads),
            frozenset((at, tuple(who)) for at, who in writers.items()),
        )


class MissingArgument(InputError):
    """The check depends on something that the launch does not give."""


class Undecided(Exception):
    """The run cannot go on, and what remains is unchecked."""

    def __init__(self, instruction: Op | None, reason: str) -> None:
        super().__init__(reason)
        self.instruction, self.reason = instruction, reason


class OutOfSteps(Undecided):
    """The budget for the whole check is spent."""


class Endless(Undecided):
    """A loop came back to the same state."""


class Broken(Exception):
    """The run cannot go on, because of a misuse that has been recorded."""


class Widen(Exception):
    """The run depends on what these stores write, so it must start again with their values tracked."""

    def __init__(self, stores: frozenset[Op]) -> None:
        super().__init__()
        self.stores = stores
