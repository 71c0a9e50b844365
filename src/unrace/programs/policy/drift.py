"""How a run has drifted from what its project wrote down: coverage lost, and excuses no longer needed."""

from collections.abc import Iterator

from unrace.model.results import Gap, Report, Result
from unrace.programs.policy import baseline as baselines
from unrace.programs.policy.source_lines import SourceLines, places_of
from unrace.programs.policy.suppression import Comments
from unrace.report.wording import count, kernel_name, listed, source_file


def lost_coverage(
    report: Report, baseline: baselines.Baseline, command: str
) -> tuple[list[Result], list[str]]:
    """Results and notes on what the baseline's run checked and this one did not.

    Another command may be meant to cover less, and a program's shapes may vary, so only a kernel or a
    configuration that the same command has lost is `incomplete`.
    """
    now = {(each.kernel, each.arch): each for each in baselines.coverage(report)}
    archs = {result.arch for result in report}
    lost, remarks = [], []
    for then in baseline.covered:
        left = now.get((then.kernel, then.arch)) or baselines.Covered(then.kernel, then.arch, 0, 0)
        name = f"{kernel_name(then.kernel)} on {then.arch}"
        if left.configurations < then.configurations:
            extent = f"{left.configurations} of its {count(then.configurations, 'configuration')}"
            if command == baseline.command and then.arch in archs:
                reason = f"this run covers less than the baseline: {extent}; if that is meant, write it again"
                lost.append(Result(then.kernel, then.arch, gaps=(Gap(reason),)))
            else:
                remarks.append(f"{name}: {extent}")
        elif left.launches < then.launches:
            remarks.append(f"{name}: {left.launches} of its {count(then.launches, 'launch')}")
    return lost, list(listed(remarks, "kernel", "with less coverage than the baseline has"))


def stale_entries(
    report: Report, baseline: baselines.Baseline, command: str, lines: SourceLines
) -> Iterator[str]:
    found = baselines.tally(report, lines)
    checked, archs = {(each.kernel, each.arch) for each in report}, {each.arch for each in report}
    is_whole = baseline.command in (command, "")
    stale = (
        f"{each.code} in {kernel_name(each.kernel)} on {each.arch}: {' / '.join(each.lines) or each.reason}"
        for each in baseline.findings
        if each.fingerprint not in found
        and ((each.kernel, each.arch) in checked or (is_whole and each.arch in archs))
    )
    return listed(stale, "stale baseline entry", "that this run did not find; --write-baseline drops them")


def stale_comments(report: Report, comments: Comments) -> Iterator[str]:
    """Looks in the files that the kernels and their findings come from."""
    kernels: dict[tuple[str, str], set[str]] = {}
    for result in report:
        named = (file for each in (*result.findings, *result.suppressed) for file, _ in places_of(each))
        for file in (source_file(result), *named):
            kernels.setdefault((file, result.source), set()).add(result.kernel)
    stale = (
        place for (file, origin), names in kernels.items() for place in comments.unused(file, origin, names)
    )
    return listed(stale, "stale ignore comment", "that suppressed nothing in this run")
