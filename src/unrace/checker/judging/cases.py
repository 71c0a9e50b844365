"""A fault of the ordering pass, together with what is needed to judge it."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from unrace.checker.judging.dataflow.dependences import Dependences
from unrace.checker.judging.equality.comparing import Likeness
from unrace.checker.judging.equality.races import Race
from unrace.checker.judging.equality.stores import Stores
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Run
from unrace.model.codes import Severity
from unrace.ordering.events import Access
from unrace.ordering.faults import Fault, Rule


class Ruling(NamedTuple):
    """What a fault is reported as. An empty `message` or `severity` stands for the code's own.

    `tolerance` names the one that made it less than an error. With a `doubt` it is a gap, for that reason.
    """

    code: str
    message: str = ""
    severity: Severity | None = None
    tolerance: str = ""
    doubt: str = ""


class Evidence:
    """Analyses of the code, which all the faults of one launch share."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.position = kernel.program.position_of.__getitem__
        self.dependences = Dependences(kernel)
        self.runs: list[Run] = []
        self.once = cache(lambda analysis, *arguments: analysis(self, *arguments))
        self.faults: tuple[Fault, ...] = ()
        self.stores = Stores(self.dependences, self.runs)

    def expect(self, faults: list[Fault]) -> None:
        """These are about to be judged. Their stores are compared together, which is far cheaper."""
        pairs = ((fault.first, fault.second) for fault in faults if fault.rule == Rule.RACE)
        writes = (pair for pair in pairs if all(isinstance(e, Access) and e.kind.writes for e in pair))
        stores = [event.origin for pair in writes for event in pair if event]
        self.faults = tuple(faults)
        self.stores.expect(stores)


@dataclass
class Case:
    fault: Fault
    run: Run
    evidence: Evidence

    @property
    def first(self) -> Access:
        assert isinstance(self.fault.first, Access)
        return self.fault.first

    @property
    def second(self) -> Access:
        assert isinstance(self.fault.second, Access)
        return self.fault.second

    def plain_race(self) -> str:
        """The code that it would have if both accesses finished at once."""
        return "write-write-race" if self.first.kind.writes and self.second.kind.writes else "read-write-race"

    @cached_property
    def values(self) -> Likeness:
        """How the values of two stores compare."""
        if not (self.first.kind.writes and self.second.kind.writes):
            return Likeness.DIFFERENT
        return self.evidence.stores.compare(Race(self.fault, self.first, self.second, self.run))
