"""Which findings a project has accepted."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from unrace.model.results import Finding, Report, Result
from unrace.plumbing.reading import PathLike
from unrace.programs.policy import baseline as baselines
from unrace.programs.policy import settings as project
from unrace.programs.policy.source_lines import SourceLines
from unrace.programs.policy.suppression import Comments


@dataclass(frozen=True)
class Policy:
    """With nothing `known`, only comments suppress."""

    known: Mapping[baselines.Fingerprint, int] = field(default_factory=dict)

    @classmethod
    def load(cls, baseline: PathLike | None = None, settings: project.Settings | None = None) -> "Policy":
        """With `baseline`, or else the one that the project's settings name."""
        path = baseline or (settings or project.load()).baseline
        return cls(baselines.read(path)) if path else cls()

    def apply(self, report: Report) -> Report:
        """Move accepted findings to `Result.suppressed`. What could not be checked stays `incomplete`."""
        lines = SourceLines()
        comments = Comments(lines)
        report = _set_aside(report, lambda result, finding: comments.suppress(finding, result.source))
        if self.known:
            counts = baselines.tally(report, lines)
            known = {key for key, count in counts.items() if count <= self.known.get(key, 0)}
            report = _set_aside(
                report, lambda result, finding: baselines.fingerprint(result, finding, lines) in known
            )
        return dataclasses.replace(report, notes=tuple(dict.fromkeys((*report.notes, *comments.complaints))))


def _set_aside(report: Report, is_accepted: Callable[[Result, Finding], bool]) -> Report:
    def sifted(result: Result) -> Result:
        accepted = [finding for finding in result.findings if is_accepted(result, finding)]
        left = tuple(finding for finding in result.findings if finding not in accepted)
        return dataclasses.replace(result, findings=left, suppressed=(*result.suppressed, *accepted))

    return dataclasses.replace(report, results=tuple(map(sifted, report)))


def record_baseline(report: Report, path: PathLike) -> Report:
    """Write the findings that no comment suppresses to `path`, and return the report as it now passes."""
    report = Policy().apply(report)
    if report.failures or not report.results:
        note = f"{path} was left as it is, because the run did not finish or checked nothing"
        return dataclasses.replace(report, notes=(*report.notes, note))
    note = f"wrote {baselines.write(report, path)} known findings to {path}"
    return Policy(baselines.read(path)).apply(dataclasses.replace(report, notes=(*report.notes, note)))
