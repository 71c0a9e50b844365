"""What `stress` and `confirm` return."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from unrace.card.actions import Plan
from unrace.card.differences import Difference
from unrace.model.errors import InputError
from unrace.model.launch import Launch
from unrace.model.results import Finding, Report

Condition = Literal["default", "side-stream", "load", "cold-cache", "dependent"]
CONDITIONS: tuple[Condition, ...] = get_args(Condition)


def conditions_named(names: Iterable[str] | str | None) -> tuple[Condition, ...]:
    """All of them for None."""
    wanted = CONDITIONS if names is None else [names] if isinstance(names, str) else list(names)
    for name in wanted or [""]:
        if name not in CONDITIONS:
            raise InputError(f"there is no condition {name!r}; choose from {', '.join(CONDITIONS)}")
    return tuple(name for name in CONDITIONS if name in wanted)


@dataclass(frozen=True)
class Cell:
    """One configuration under one condition.

    The configuration's very first run counts as one of `runs`, so a condition that always gives another one
    shows. `reference_mismatch` and `failure` are empty if there was none.
    """

    config: Mapping[str, object]
    condition: str
    runs: int = 0
    distinct: int = 0
    difference: Difference | None = None
    reference_mismatch: str = ""
    failure: str = ""

    @property
    def is_faulty(self) -> bool:
        return self.distinct > 1 or bool(self.reference_mismatch)


@dataclass(frozen=True)
class Divergence:
    """The first launch of a program whose outputs differed on equal inputs. `position` counts from 1.

    It is not `certain` if bytes of a struct argument differed too. Those are often only padding.
    """

    kernel: str
    position: int
    grid: tuple[int, ...]
    parameters: tuple[int, ...]
    certain: bool


@dataclass(frozen=True)
class Stress:
    """`cells` are for a function or a launch; `divergence` and the counts, for a program."""

    device: str
    cells: tuple[Cell, ...] = ()
    divergence: Divergence | None = None
    launches: int = 0
    compared: int = 0

    @property
    def stable(self) -> bool:
        """Whether everything ran, and gave one output. That is no proof: `check` covers every schedule."""
        return self.exit_code() == 0

    def exit_code(self) -> int:
        if any(cell.failure for cell in self.cells):
            return 2
        if self.divergence or any(cell.is_faulty for cell in self.cells):
            return 1
        return 0 if self.cells or self.compared else 3


@dataclass(frozen=True)
class Confirmation:
    """What happened to one finding on the GPU. The counts are of launches with a wrong output, of `runs`.

    The right output is the repaired kernel's; where there is none, `repaired_wrong` is None and it is the
    commonest one with no plan. An empty `plan` means plain repeats. `fault` is set if a launch died instead.

    In the model there is one run. `schedule` says what it was, and `wrong_bytes` has, for each buffer that
    differs from an ordinary schedule's, how many of its bytes do and how many it has.
    """

    launch: Launch = field(repr=False)
    finding: Finding
    runs: int
    wrong: int = 0
    plain_wrong: int = 0
    repaired_wrong: int | None = None
    plan: Plan = ()
    plans_tried: int = 0
    difference: Difference | None = None
    fault: str = ""
    schedule: str = ""
    wrong_bytes: Mapping[str, tuple[int, int]] = field(default_factory=dict)

    @property
    def reproduced(self) -> bool:
        return self.wrong > 0


@dataclass(frozen=True)
class Confirmations:
    """The outcome of `confirm`. `report` is the check, whose verdict no run on a GPU changes."""

    device: str
    report: Report
    confirmations: tuple[Confirmation, ...] = ()
    in_model: bool = False
