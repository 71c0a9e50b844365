"""What a check found: everything that judges kernels yields these."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from unrace.model.codes import Kind, Severity, lookup

Verdict = Literal["clean", "hazard", "incomplete"]
Status = Verdict | Literal["accepted"]


@dataclass(frozen=True)
class Access:
    """One instruction that takes part in a finding.

    `file` and `line` are in the user's source, or in the PTX or listing if it has no line table.
    `ptx_line` is the instruction's line in the PTX. `warps` and `ctas` are those first seen to run it;
    CTAs are numbered x + grid_x * (y + grid_y * z). `detail` says in words what it does there, and
    `stated` names those of `opcode`, `warps` and `ctas` that its words already give.
    """

    file: str
    line: int
    opcode: str
    detail: str = ""
    ptx_line: int = 0
    warps: tuple[int, ...] = ()
    ctas: tuple[int, ...] = ()
    stated: tuple[Literal["opcode", "warps", "ctas"], ...] = ()


@dataclass(frozen=True)
class Step:
    """One entry of a finding's timeline. `marks` is the index of the finding's access that it is."""

    lane: str
    opcode: str
    file: str
    line: int
    ptx_line: int = 0
    marks: int | None = None


@dataclass(frozen=True)
class Wait:
    """One edge of a hang: who is blocked on what, and what never came.

    `access` is the index of the finding's access whose `detail` says the same.
    """

    waiter: str
    barrier: str
    missing: str
    awaited: tuple[str, ...] = ()
    access: int | None = None


@dataclass(frozen=True)
class Finding:
    """One fault, however many threads or iterations hit it.

    For a race, `accesses[0]` is the access that the program means to come first. `ptx_pairs` lists the
    PTX lines of every pair of instructions behind this pair of source lines. `tolerance` names the entry of
    docs/tolerances.md that makes it less than an error. `accepted_by` says what in a project suppressed or
    lowered it: a `comment`, its `baseline` or its `settings`.
    """

    code: str
    kind: Kind
    severity: Severity
    message: str
    accesses: tuple[Access, ...] = ()
    help: str = ""
    ptx_pairs: tuple[tuple[int, int], ...] = ()
    timeline: tuple[Step, ...] = ()
    waits: tuple[Wait, ...] = ()
    tolerance: str = ""
    accepted_by: str = ""

    @classmethod
    def of(
        cls, code: str, *accesses: Access, message: str = "", severity: Severity | None = None
    ) -> "Finding":
        """A finding with the catalogue's kind, severity, headline and help, unless given."""
        entry = lookup(code)
        return cls(code, entry.kind, severity or entry.severity, message or entry.title, accesses, entry.help)


@dataclass(frozen=True)
class Gap:
    """Something that a listed check could not decide."""

    reason: str
    file: str = ""
    line: int = 0
    ptx_line: int = 0


@dataclass(frozen=True)
class Coverage:
    """What the verdict speaks for. `skipped` names the checks that did not run, each with its reason."""

    checks: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    ctas_covered: int = 0
    ctas_total: int = 0
    classes: int = 0


@dataclass(frozen=True, order=True)
class Box:
    """`count` runs of `length` bytes, `pitch` apart."""

    start: int
    length: int
    pitch: int = 0
    count: int = 1


@dataclass(frozen=True)
class Footprint:
    """The bytes of one buffer that one source line touches, over the whole grid.

    `boxes` count from the buffer's first byte. Unless `exact` they only enclose the bytes, and if there are
    none, those may be anywhere in the buffer. A `buffer` of "" is one that a stored pointer leads to.
    """

    buffer: str
    access: Access
    writes: bool
    atomic: bool = False
    before_grid_wait: bool = False
    boxes: tuple[Box, ...] = ()
    exact: bool = False


@dataclass(frozen=True)
class Result:
    """The outcome for one launch, or for one kernel's machine code.

    `suppressed` and `accepted_gaps` are what a project has accepted. With `strict`, a warning is a hazard.
    """

    kernel: str
    arch: str = ""
    findings: tuple[Finding, ...] = ()
    gaps: tuple[Gap, ...] = ()
    coverage: Coverage = Coverage()
    config: Mapping[str, int | float | str | bool | None] = field(default_factory=dict)
    source: str = ""
    suppressed: tuple[Finding, ...] = ()
    accepted_gaps: tuple[Gap, ...] = ()
    strict: bool = False
    footprints: tuple[Footprint, ...] = ()

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "error")

    @property
    def verdict(self) -> Verdict:
        if self.errors or (self.strict and any(each.severity == "warning" for each in self.findings)):
            return "hazard"
        return "incomplete" if self.gaps else "clean"

    @property
    def status(self) -> Status:
        """The verdict, but `accepted` where it is clean only because the project has accepted something."""
        excused = [each for each in self.suppressed if each.severity != "note"]
        is_excused = excused or self.accepted_gaps or any(each.accepted_by for each in self.findings)
        return "accepted" if is_excused and self.verdict == "clean" else self.verdict


def merged(result: Result, *others: Result) -> Result:
    """`result` with the findings, gaps and coverage of `others` too."""
    parts = (result, *others)
    coverage = {
        name: tuple(dict.fromkeys(line for part in parts for line in getattr(part.coverage, name)))
        for name in ("checks", "assumptions", "skipped")
    }
    return replace(
        result,
        findings=tuple(finding for part in parts for finding in part.findings),
        gaps=tuple(gap for part in parts for gap in part.gaps),
        coverage=replace(result.coverage, **coverage),  # type: ignore[arg-type]
    )


@dataclass(frozen=True)
class Report:
    """Several results. `failures` are inputs or programs that failed; `notes` are remarks on the run.

    A `partial` run was stopped, and has only the results so far.
    """

    results: tuple[Result, ...] = ()
    failures: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    partial: bool = False

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    def __getitem__(self, index: int) -> Result:
        return self.results[index]

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(finding for result in self.results for finding in result.findings)

    @property
    def verdict(self) -> Verdict:
        """The worst verdict. A report that checked nothing, is partial or has a failure is never clean."""
        verdicts = {result.verdict for result in self.results}
        if "hazard" in verdicts:
            return "hazard"
        return "clean" if verdicts == {"clean"} and not (self.failures or self.partial) else "incomplete"

    @property
    def status(self) -> Status:
        is_excused = any(result.status == "accepted" for result in self.results)
        return "accepted" if is_excused and self.verdict == "clean" else self.verdict

    def exit_code(self, *, strict: bool = False) -> int:
        if self.failures:
            return 2
        if strict and any(finding.severity == "warning" for finding in self.findings):
            return 1
        return {"clean": 0, "hazard": 1, "incomplete": 3}[self.verdict]
