"""A project's policy: how severe each code is, and which findings and gaps it has accepted."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from unrace.model.errors import InputError
from unrace.model.results import Finding, Gap, Report, Result
from unrace.plumbing.reading import PathLike
from unrace.programs.policy import baseline as baselines
from unrace.programs.policy import drift
from unrace.programs.policy import settings as project
from unrace.programs.policy.advice import advised
from unrace.programs.policy.source_lines import SourceLines
from unrace.programs.policy.suppression import Comments
from unrace.report.wording import count


@dataclass(frozen=True)
class Policy:
    """By default only comments suppress. `record_to` is where a whole run writes a new baseline."""

    baseline: baselines.Baseline | None = None
    severities: Mapping[str, Any] = field(default_factory=dict)
    strict: bool = False
    record_to: PathLike | None = None

    @classmethod
    def load(
        cls,
        baseline: PathLike | bool | None = None,
        settings: project.Settings | None = None,
        record_to: PathLike | None = None,
    ) -> "Policy":
        """With `baseline`, or else the one that the project's settings name; with False, none."""
        if baseline and record_to:
            raise InputError("give --baseline or --write-baseline, not both")
        settings = settings or project.load()
        path = settings.baseline if baseline is None or baseline is True else baseline
        known = baselines.read(path) if path and not record_to else None
        return cls(known, settings.severity, settings.strict, record_to)

    def apply(self, report: Report) -> Report:
        """For any part of a run. What is accepted moves to `Result.suppressed` and `Result.accepted_gaps`."""
        comments = Comments(lines := SourceLines())
        report = self._less_known(self._less_suppressed(report, comments), lines)
        return _noted(report, *comments.complaints)

    def conclude(self, report: Report, command: str = "") -> Report:
        """For the whole run of `command`: also record a baseline, or say how the run has drifted from it."""
        comments = Comments(lines := SourceLines())
        report = _noted(self._less_suppressed(report, comments), *comments.complaints)
        if report.failures or report.partial or not report.results:
            unwritten = (
                f"{self.record_to} was left as it is, because the run did not finish or checked nothing"
            )
            return _noted(self._less_known(report, lines), *[unwritten] * bool(self.record_to))
        report = _noted(report, *drift.stale_comments(report, comments))
        if self.record_to:
            written = baselines.record(report, self.record_to, command)
            note = f"wrote {count(len(written.findings), 'known finding')} to {self.record_to}"
            return _noted(replace(self, baseline=written)._less_known(report, lines), note)
        if not self.baseline:
            return report
        lost, notes = drift.lost_coverage(report, self.baseline, command)
        report = _noted(report, *notes, *drift.stale_entries(report, self.baseline, command, lines))
        report = self._less_known(report, lines)
        return replace(report, results=(*report.results, *lost))

    def _less_suppressed(self, report: Report, comments: Comments) -> Report:
        report = replace(
            report, results=tuple(self._graded(advised(each, comments.lines)) for each in report)
        )
        report = _set_aside(report, "comment", lambda result, item: comments.suppress(item, result.source))
        return _set_aside(
            report, "settings", lambda _, item: self.severities.get(getattr(item, "code", "")) == "ignore"
        )

    def _graded(self, result: Result) -> Result:
        def graded(finding: Finding) -> Finding:
            severity = self.severities.get(finding.code, finding.severity)
            if severity in (finding.severity, "ignore"):
                return finding
            return replace(finding, severity=severity, accepted_by="settings" * (finding.severity == "error"))

        return replace(result, findings=tuple(map(graded, result.findings)), strict=self.strict)

    def _less_known(self, report: Report, lines: SourceLines) -> Report:
        if not self.baseline:
            return report
        found = baselines.tally(report, lines)
        known = {each.fingerprint: each for each in self.baseline.findings}

        def is_known(result: Result, item: Finding | Gap) -> bool:
            entry = known.get(key := baselines.fingerprint(result, item, lines))
            if entry is None or found[key].count > entry.count:
                return False
            return entry.configs is None or baselines.config_label(result) in entry.configs

        return _set_aside(report, "baseline", is_known)


def _set_aside(report: Report, by: str, is_accepted: Callable[[Result, Finding | Gap], bool]) -> Report:
    def sifted(result: Result) -> Result:
        findings = [each for each in result.findings if is_accepted(result, each)]
        gaps = [each for each in result.gaps if is_accepted(result, each)]
        return replace(
            result,
            findings=tuple(each for each in result.findings if each not in findings),
            suppressed=(*result.suppressed, *(replace(each, accepted_by=by) for each in findings)),
            gaps=tuple(each for each in result.gaps if each not in gaps),
            accepted_gaps=(*result.accepted_gaps, *gaps),
        )

    return replace(report, results=tuple(map(sifted, report)))


def _noted(report: Report, *notes: str) -> Report:
    return replace(report, notes=tuple(dict.fromkeys((*report.notes, *notes))))
