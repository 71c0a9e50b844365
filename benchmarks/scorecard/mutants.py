"""A seeded sample of the mutants of clean launches, and why those that are not flagged stay clean."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.scorecard.checks import Journal, Outcome, check
from benchmarks.scorecard.corpus import Case
from benchmarks.scorecard.footprint_mutations import footprint_mutations
from benchmarks.scorecard.mutations import Mutation, mutations
from unrace import Launch, load_launch


@dataclass(frozen=True)
class Mutant:
    """`fate` is `error`, `warning`, `not reached`, `redundant` or `undecided`."""

    name: str
    kind: str
    launch: Launch
    outcome: Outcome
    fate: str


def sample(launch: Launch, seed: str, per_kind: int) -> list[Mutation]:
    by_kind = defaultdict(list)
    for mutation in mutations(launch):
        by_kind[mutation.kind].append(mutation)
    for kind, group in by_kind.items():
        random.Random(seed + kind).shuffle(group)
    return [mutation for group in by_kind.values() for mutation in group[:per_kind]]


def of_case(
    folder: Path, case: Case, journal: Journal, per_kind: int, *, footprints: bool = False
) -> Iterator[Mutant]:
    """Its mutants of synchronisation, or of `footprints`."""
    launch = load_launch(case.path(folder))
    original = journal.get(case.key, lambda: check(launch))
    chosen = footprint_mutations(launch) if footprints else sample(launch, case.key, per_kind)
    for mutation in chosen if original.verdict == "clean" else ():
        name, mutated = f"{case.key}: {mutation}", mutation.applied(launch)
        outcome = journal.get(name, lambda mutated=mutated: check(mutated))
        if outcome.verdict != "clean":
            fate = "error" if outcome.verdict == "hazard" else "undecided"
        elif _warnings(outcome) - _warnings(original):
            fate = "warning"
        else:
            probe = journal.get(f"{name}, probed", lambda mutation=mutation: check(mutation.probed(launch)))
            fate = "not reached" if probe.verdict == "clean" else "redundant"
        yield Mutant(name, mutation.kind, mutated, outcome, fate)


def _warnings(outcome: Outcome) -> set[str]:
    return {each for each in outcome.findings if each.startswith("warning")}


def subjects(cases: Iterable[Case]) -> list[Case]:
    """The first launch of each kernel on each architecture."""
    first: dict[tuple[str, str, str], Case] = {}
    for case in cases:
        first.setdefault((case.source, case.kernel, case.arch), case)
    return list(first.values())
