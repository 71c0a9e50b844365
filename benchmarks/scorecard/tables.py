"""The scorecard's tables, as Markdown. Each function measures what its journal lacks."""

import json
import random
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median

from benchmarks.scorecard import corpus, footprint_mutations, mutants, on_gpu, sentryward
from benchmarks.scorecard.checks import Journal, Outcome, check
from benchmarks.scorecard.collect import RELEASES, SOURCES
from benchmarks.scorecard.gpu_workers import bounded
from benchmarks.scorecard.mutations import KINDS
from tests.twins.table import TWINS
from unrace import load_launch
from unrace.model.codes import lookup

FATES = ("error", "warning", "not reached", "redundant", "undecided")
PEER_SAMPLE_PER_SOURCE = 3
PEER_LIMIT_SECONDS = 20


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    lines = [
        [f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row] for row in (header, *rows)
    ]
    lines.insert(1, ["---"] * len(lines[0]))
    print("\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines), flush=True)


@dataclass
class Scorecard:
    folder: Path

    @cached_property
    def journal(self) -> Journal:
        return Journal(self.folder / "results" / "unrace.jsonl")

    @cached_property
    def cases(self) -> list[corpus.Case]:
        return [case for source in SOURCES for case in corpus.cases(self.folder, source)]

    def outcome(self, case: corpus.Case) -> Outcome:
        return self.journal.get(case.key, lambda: check(load_launch(case.path(self.folder))))

    def verdicts(self) -> None:
        groups = {source: [case for case in self.cases if case.source == source] for source in SOURCES}
        header = ("Source", "Launches", "Kernels", "Warp-specialised", "Clean", "Hazard", "Undecided")
        header += ("Median check s", "Slowest s", "Median check / compile")
        table(
            header,
            (
                (name, *self._summary(group))
                for name, group in (groups | {"all": self.cases}).items()
                if group
            ),
        )
        print("\nLaunches by target:", dict(Counter(case.arch for case in self.cases)))
        partial = sum(self.outcome(case).skipped_a_check for case in self.cases)
        print(f"Launches whose report lists a check as skipped, such as the one between CTAs: {partial}")
        remarks = Counter(
            (severity, code)
            for case in self.cases
            for severity in ("warning", "note")
            for code in self.outcome(case).codes(severity)
        )
        table(("Severity", "Code", "Launches"), ((*key, count) for key, count in remarks.most_common()))
        unclean = ((case, self.outcome(case)) for case in self.cases if self.outcome(case).verdict != "clean")
        table(
            ("Launch", "Verdict", "Why"),
            (
                (case.key, each.verdict, ", ".join(sorted(each.codes("error"))) or each.reason)
                for case, each in unclean
            ),
        )

    def _summary(self, group: list[corpus.Case]) -> list[object]:
        outcomes = [self.outcome(case) for case in group]
        verdicts, seconds = Counter(each.verdict for each in outcomes), [each.seconds for each in outcomes]
        ratios = [taken / case.compile_seconds for case, taken in zip(group, seconds, strict=True)]
        counts = [
            len(group),
            len({case.kernel for case in group}),
            sum(case.is_specialised for case in group),
        ]
        counts += [verdicts["clean"], verdicts["hazard"], verdicts["incomplete"] + verdicts["failed"]]
        return [*counts, median(seconds), max(seconds), median(ratios)]

    def mutants(self) -> None:
        self._mutants(KINDS, footprints=False)

    def footprints(self) -> None:
        self._mutants(footprint_mutations.KINDS, footprints=True)

    def _mutants(self, kinds: Iterable[str], *, footprints: bool) -> None:
        fates: dict[str, Counter[str]] = {kind: Counter() for kind in (*kinds, "all")}
        for case in mutants.subjects(self.cases):
            for mutant in mutants.of_case(self.folder, case, self.journal, per_kind=1, footprints=footprints):
                for kind in (mutant.kind, "all"):
                    fates[kind][mutant.fate] += 1
        rows = ((kind, each.total(), *(each[fate] for fate in FATES)) for kind, each in fates.items())
        table(("Mutation", "Mutants", *map(str.capitalize, FATES)), rows)

    def faults(self) -> None:
        cells: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for case in corpus.cases(self.folder, "faults"):
            program, _, release = case.name.rpartition("-")
            outcome = self.outcome(case)
            codes = sorted(outcome.codes("error")) or [
                f"warning: {code}" for code in sorted(outcome.codes("warning"))
            ]
            cells[program][release] = ", ".join(codes) or outcome.verdict
        table(
            ("Program", *RELEASES),
            ((name, *(row.get(each, "") for each in RELEASES)) for name, row in cells.items()),
        )

    def sentryward(self) -> None:
        """On the twins whose fault is an error, and on a seeded sample of the corpus."""
        theirs = Journal(self.folder / "results" / "sentryward.jsonl")
        twins = [twin for twin in TWINS if lookup(twin.code).severity == "error"]
        sample = [
            case
            for source in SOURCES
            for case in _sample(
                [each for each in self.cases if each.source == source and not each.name.endswith("hang")]
            )
        ]
        groups = {
            "broken twins": {f"twins/{twin.name}-broken": twin.launch(fixed=False) for twin in twins},
            "fixed twins": {f"twins/{twin.name}-fixed": twin.launch(fixed=True) for twin in twins},
            "corpus sample": {case.key: load_launch(case.path(self.folder)) for case in sample},
        }
        rows = []
        for group, launches in groups.items():
            pairs = [
                (
                    self.journal.get(name, lambda launch=launch: check(launch)),
                    theirs.get(name, lambda launch=launch: sentryward.check(launch, PEER_LIMIT_SECONDS)),
                )
                for name, launch in launches.items()
            ]
            for tool, outcomes in zip(("unrace", "SentryWard"), zip(*pairs, strict=True), strict=True):
                rows.append((group, tool, *_tally([(each.verdict, each.seconds) for each in outcomes])))
        table(("Inputs", "Tool", *_TALLY), rows)

    def gpu(self) -> None:
        path = self.folder / "results" / "gpu.json"
        if not path.exists():
            print(f"\nNo GPU results: run `python -m benchmarks.scorecard.on_gpu {self.folder}` on Hopper.")
            return
        answers = json.loads(path.read_text())
        ran = [
            each
            for group in on_gpu.safe_mutants(self.folder).values()
            for each in group
            if each.name in answers["wrong"]
        ]
        # The GPU ran each mutant with its spins bounded, and that can change what ptxas makes of it.
        as_run: defaultdict[str, list[str]] = defaultdict(list)
        for each in ran:
            outcome = self.journal.get(f"{each.name}, as run", lambda each=each: check(bounded(each.launch)))
            as_run[
                "warning" if (outcome.verdict, each.fate) == ("clean", "warning") else outcome.verdict
            ].append(each.name)
        rows = []
        for verdict, group in as_run.items():
            watched = [answers["racecheck"][name][0] for name in group if name in answers["racecheck"]]
            wrong = sum(answers["wrong"][name] for name in group)
            rows.append((verdict, len(group), wrong, f"{watched.count('hazard')} of {len(watched)}"))
        table(("unrace says", "Mutants run", "Wrong on the GPU", "Flagged by racecheck"), rows)
        errors = {f"twins/{twin.name}" for twin in TWINS if lookup(twin.code).severity == "error"}
        rows = []
        for form in ("broken", "fixed"):
            group = [
                answers["racecheck"][key]
                for name in errors
                if (key := f"{name}-{form}") in answers["racecheck"]
            ]
            rows.append((f"{form} twins", "racecheck", *_tally(group)))
        table(("Inputs", "Tool", *_TALLY), rows)
        cases = {case.key: case for case in corpus.cases(self.folder, "faults")}
        keys = {name: f"faults/{name}-3.6.0" for name in answers["consan"]}
        table(
            ("Gluon program", "unrace", "ConSan", "racecheck"),
            (
                (
                    name,
                    self.outcome(cases[key]).verdict,
                    answers["consan"][name][0],
                    answers["racecheck"].get(key, "-")[0],
                )
                for name, key in keys.items()
            ),
        )


_TALLY = ("Launches", "Flagged", "Clean", "Undecided", "Median s")


def _tally(outcomes: list[tuple[str, float]]) -> list[object]:
    verdicts = Counter(verdict for verdict, _ in outcomes)
    undecided = len(outcomes) - verdicts["hazard"] - verdicts["clean"]
    return [
        len(outcomes),
        verdicts["hazard"],
        verdicts["clean"],
        undecided,
        median(seconds for _, seconds in outcomes),
    ]


def _sample(cases: list[corpus.Case]) -> list[corpus.Case]:
    return random.Random(0).sample(cases, min(len(cases), PEER_SAMPLE_PER_SOURCE))
