"""`fix` on every case and twin: what comes out clean, what ptxas says, and the CPU time. Needs no GPU.

python -m benchmarks.confirm.repairs [cases|twins] [NAME...]
"""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import unrace
from tests.twins.table import TWINS
from unrace import Launch
from unrace.card.replay.assembling import assemble
from unrace.model.codes import lookup
from unrace.repair.listing import Listing

CASES = Path(__file__).parents[2] / "tests/cases"


def cases() -> Iterator[tuple[str, Launch]]:
    for case in json.loads((CASES / "cases.json").read_text()):
        options = {key: case[key] for key in ("grid", "smem", "args")}
        yield Path(case["file"]).stem, unrace.load_launch(CASES / case["file"], **options)


def twins() -> Iterator[tuple[str, Launch]]:
    for twin in TWINS:
        if lookup(twin.code).severity == "error":
            yield twin.name, twin.launch(fixed=False)


def main(group: str = "cases", *names: str) -> None:
    counts = {"repaired": 0, "not repaired": 0, "unchanged": 0}
    for name, launch in {"cases": cases, "twins": twins}[group]():
        if names and not any(each in name for each in names):
            continue
        started = time.process_time()
        fix = unrace.fix(launch)
        seconds = time.process_time() - started
        counts[
            "not repaired" if fix.ptx is None else "unchanged" if fix.ptx == launch.ptx else "repaired"
        ] += 1
        if fix.ptx and fix.changes:
            listing = Listing(fix.ptx, launch.kernel)
            assemble(fix.ptx, listing.kernel.name, listing.module.target)
        if fix.ptx != launch.ptx:
            changes = "; ".join(each.description for each in fix.changes)
            print(
                f"{name}, {seconds:.1f} s: {fix.reason or changes}",
                flush=True,
            )
    print(
        ", ".join(f"{count} {outcome}" for outcome, count in counts.items()), "(ptxas accepted every repair)"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
