"""One check, timed, in a process of its own: nothing is cached, and a slow one is stopped."""

import json
import multiprocessing
import resource
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.scorecard.corpus import cpu_seconds
from unrace import Finding, Launch, UnraceError
from unrace.engine import judge
from unrace.isa.ptx.parser import parse

LIMIT_SECONDS = 120
_EMPTY = ".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry empty() .reqntid 32 { ret; }"


@dataclass(frozen=True)
class Outcome:
    """`verdict` is a check's, or `failed`. `reason` is the first gap, or the cause of the failure."""

    verdict: str
    seconds: float
    findings: list[str] = field(default_factory=list)
    reason: str = ""
    skipped_a_check: bool = False

    def codes(self, severity: str) -> set[str]:
        return {each.split()[1] for each in self.findings if each.startswith(severity)}


def check(launch: Launch) -> Outcome:
    judge(Launch(_EMPTY))  # Loads the engine.
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(_check_here(launch)))
    child.start()
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return Outcome("failed", LIMIT_SECONDS, reason=f"stopped after {LIMIT_SECONDS} s, or out of memory")
    finally:
        child.join()


def _check_here(launch: Launch) -> Outcome:
    resource.setrlimit(resource.RLIMIT_CPU, (LIMIT_SECONDS, LIMIT_SECONDS))
    parse.cache_clear()
    start = cpu_seconds()
    try:
        result = judge(launch)
    except Exception as error:
        reason = str(error) if isinstance(error, UnraceError) else traceback.format_exc(limit=-2)
        return Outcome("failed", cpu_seconds() - start, reason=reason)
    reason = "".join(f"{gap.reason} (PTX line {gap.ptx_line})" for gap in result.gaps[:1])
    findings = [_line(each) for each in result.findings]
    return Outcome(result.verdict, cpu_seconds() - start, findings, reason, bool(result.coverage.skipped))


def _line(finding: Finding) -> str:
    places = (
        f"{each.opcode} {Path(each.file).name}:{each.line} (PTX {each.ptx_line})" for each in finding.accesses
    )
    return f"{finding.severity} {finding.code} {', '.join(places)}"


class Journal:
    """Outcomes by name, kept on disk so that an interrupted run goes on where it stopped."""

    def __init__(self, path: Path) -> None:
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        rows = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
        self.outcomes = {name: Outcome(**outcome) for name, outcome in rows}

    def get(self, name: str, measure: Callable[[], Outcome]) -> Outcome:
        if name not in self.outcomes:
            self.outcomes[name] = measure()
            with self._path.open("a") as file:
                file.write(json.dumps([name, asdict(self.outcomes[name])]) + "\n")
        return self.outcomes[name]
