"""How many race twins `confirm` reproduces, beside plain repeats and `ptxas --sanitize=threadsteer`.

Also runs every plan on the fixed twins, and compares each fixed twin with its known answer.

    python -m benchmarks.confirm.twins [--jobs N] [NAME...]
"""

import argparse
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from tests.twins.table import TWINS
from tests.twins.twin import Twin, compile_twins
from unrace import Buffer, Finding, Launch, UnraceError
from unrace.card.forcing.confirming import Confirmer
from unrace.card.forcing.plans import plans_for
from unrace.card.forcing.rewriting import rewrite
from unrace.card.replay.repeater import Replay, Trial
from unrace.card.replay.safety import require_bounded
from unrace.card.replay.session import Session
from unrace.checker.launch_check import check_launch
from unrace.isa.ptx.geometry import resolve
from unrace.model.codes import lookup
from unrace.repair.listing import Listing

RUNS = 200
FIXED_RUNS = 20


class Alone(Session):
    """A session in the worker's own process. Workers assemble side by side, but take turns on the GPU."""

    turn: ClassVar[Any] = None

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch, math.inf, {})
        with self.turn:
            self.replay = Replay(launch)

    def _call(self, method: str, *arguments: Any) -> Any:
        if method == "run":
            self.replay.function(arguments[0])
        with self.turn:
            return getattr(self.replay, method)(*arguments)

    def floats(self, slot: int) -> np.ndarray:
        return np.frombuffer(self.replay.contents(slot), np.float32)


@dataclass
class Row:
    name: str
    is_race: bool
    plain: int = 0
    steered: int = 0
    confirmed: int = 0
    plan: str = ""
    fixed_plans: int = 0
    fixed_changed: int = 0
    is_right: bool | None = None
    note: str = ""


def is_race(twin: Twin) -> bool:
    """A race that is an error, and whose broken form cannot stall or fault a GPU."""
    code = lookup(twin.code)
    return code.kind == "race" and code.severity == "error" and not twin.may_stall


def runnable(twin: Twin, *, fixed: bool) -> tuple[Launch, Listing]:
    launch = resolve(twin.launch(fixed=fixed))
    listing = Listing(launch.ptx, launch.kernel)
    require_bounded(launch, listing)
    out = launch.args[1]
    assert isinstance(out, Buffer)
    return replace(launch, args={**launch.args, 1: replace(out, data=bytes(out.size_bytes or 0))}), listing


def moved(finding: Finding, listing: Listing) -> Finding:
    """The finding, pointed at the same source lines of the fixed twin."""
    lines = {(each.location.line, each.parts[:2]): each for each in listing.kernel.body}
    found = ((each, lines.get((each.line, tuple(each.opcode.split(".")[:2])))) for each in finding.accesses)
    accesses = tuple(replace(old, ptx_line=new.ptx_line, opcode=new.opcode) for old, new in found if new)
    return replace(finding, accesses=accesses)


def measure_broken(twin: Twin, row: Row) -> None:
    launch, _ = runnable(twin, fixed=False)
    result = check_launch(twin.launch(fixed=False))
    with Alone(launch) as session:
        confirmer = Confirmer(session, launch, result, RUNS)
        found = max((confirmer.confirm(each) for each in result.errors), key=lambda each: each.wrong)
        row.plain, row.confirmed = found.plain_wrong, found.wrong
        row.plan = " + ".join(each.verb for each in found.plan) + found.fault
        row.steered = confirmer.count((), RUNS, ptxas_options=["--sanitize=threadsteer"]).wrong


def measure_fixed(twin: Twin, row: Row) -> None:
    launch, listing = runnable(twin, fixed=True)
    findings = check_launch(twin.launch(fixed=False)).errors if row.is_race else ()
    plans = {plan for each in findings for plan in plans_for(moved(each, listing), launch, listing)}
    with Alone(launch) as session:
        (expected,) = session.run(Trial(rewrite(listing)), 1)
        assert twin.answer
        answer = np.ravel(twin.answer(session.floats(0)))
        tolerance = 4e-3 if any("tf32" in each.parts for each in listing.kernel.body) else 1e-5
        row.is_right = np.allclose(
            session.floats(1)[: len(answer)], answer, rtol=0, atol=tolerance * np.abs(answer).max()
        )
        for plan in plans:
            row.fixed_changed += set(session.run(Trial(rewrite(listing, plan)), FIXED_RUNS)) != {expected}
            row.fixed_plans += 1


def measure(name: str) -> Row:
    twin = next(each for each in TWINS if each.name == name)
    row = Row(twin.name, is_race(twin))
    for part in (measure_fixed, measure_broken)[: 1 + row.is_race]:
        try:
            part(twin, row)
        except (UnraceError, ValueError) as error:
            row.note += f" {part.__name__}: {error}"
    counts = f"{row.plain:5} {row.steered:11} {row.confirmed:7}" if row.is_race else " " * 25
    fixed = f"{row.fixed_changed}/{row.fixed_plans}"
    print(f"{row.name:34} {counts} {fixed:>7} {row.is_right!s:6} {row.plan}{row.note}", flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--jobs", type=int, default=8)
    options = parser.parse_args()
    twins = [each for each in TWINS if each.answer and each.name in (options.names or [each.name])]
    print(f"{f'wrong launches of {RUNS}':34} plain threadsteer confirm changed right  plan", flush=True)
    with ThreadPoolExecutor(options.jobs) as pool:
        sources = {(each.source, fixed) for each in twins for fixed in (False, True)}
        list(pool.map(lambda each: compile_twins(each[0], fixed=each[1]), sources))
    forking = multiprocessing.get_context("fork")  # The workers inherit the compiled twins and the lock.
    Alone.turn = forking.Lock()
    with ProcessPoolExecutor(options.jobs, forking) as workers:
        rows = list(workers.map(measure, [each.name for each in sorted(twins, key=is_race, reverse=True)]))
    races = [row for row in rows if row.is_race]
    for method in ("plain", "steered", "confirmed"):
        print(f"{method}: {sum(getattr(row, method) > 0 for row in races)} of {len(races)} race twins")
    changed, plans = (sum(getattr(row, name) for row in rows) for name in ("fixed_changed", "fixed_plans"))
    print(f"plans that changed a fixed twin's output: {changed} of {plans}")
    print(f"fixed twins with the known answer: {sum(bool(row.is_right) for row in rows)} of {len(rows)}")


if __name__ == "__main__":
    main()
