"""One named exception to the manual's rules."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from unrace.checker.judging.cases import Case, Ruling

Condition = Callable[[Case], bool]


@dataclass(frozen=True)
class Tolerance:
    """Lowers a fault with one of the codes in `excuses` to `outcome`, if `holds` for its accesses.

    `source` says who relies on it, and `twin` what the nearest thing is that it does not excuse. `code` and
    `message` replace the fault's own. A tolerance is made by `tolerance`, from a function whose name is its
    name and whose docstring is its condition.
    """

    holds: Condition
    excuses: tuple[str, ...]
    outcome: Literal["warning", "note", "silent"]
    source: str
    twin: str
    code: str | Callable[[Case], str] = ""
    message: str = ""

    @property
    def name(self) -> str:
        return self.holds.__name__.replace("_", "-")

    @property
    def condition(self) -> str:
        return " ".join((inspect.getdoc(self.holds) or "").split())

    def ruling(self, case: Case, charge: Ruling) -> Ruling | None:
        if self.outcome == "silent":
            return None
        code = self.code(case) if callable(self.code) else self.code or charge.code
        return Ruling(code, self.message, self.outcome, self.name)


def tolerance(
    *excuses: str,
    outcome: Literal["warning", "note", "silent"],
    source: str,
    twin: str,
    code: str | Callable[[Case], str] = "",
    message: str = "",
) -> Callable[[Condition], Tolerance]:
    return lambda holds: Tolerance(holds, excuses, outcome, source, twin, code, message)
