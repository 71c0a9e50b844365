"""Check generated kernels, and hold each verdict against the oracle's. Exits 1 if a target is missed."""

import argparse
import hashlib
import signal
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import diskcache

import unrace
from tests import oracle
from tests.oracle.comparison import WRONG, Comparison, compare, describe, fault_of, shrunk
from tests.oracle.generator import generate
from tests.oracle.kernels import Kernel

OUTCOMES = ("agreed", "tolerated", "incomplete", *WRONG)
MAX_INCOMPLETE = 0.02
LIMIT_SECONDS = 3


@cache
def _remembering(folder: Path):
    """The oracle, with its answers kept for as long as its source stays the same."""
    answers = diskcache.Cache(str(folder))
    names = ("ptx", "memory_model", "machine", "accesses", "mbarriers", "barriers", "search")
    source = "".join(Path(*oracle.__path__, f"{name}.py").read_text() for name in names)

    def fault(kernel, lenient: bool) -> str:
        shape = kernel.ctas, kernel.cluster, kernel.warps, lenient
        key = hashlib.sha256(f"{source}{kernel.ptx}{shape}".encode()).digest()
        if key not in answers:
            answers[key] = fault_of(kernel, lenient)
        return answers[key]

    return fault


class _TooSlow(BaseException):
    pass


def _stop(*_) -> None:
    raise _TooSlow


def _check_in_time(launch: unrace.Launch) -> unrace.Report:
    """A check that takes this long on so small a kernel counts as incomplete."""
    signal.signal(signal.SIGVTALRM, _stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, LIMIT_SECONDS)
    try:
        return unrace.check(launch)
    except _TooSlow:
        return unrace.Report((unrace.Result("", gaps=(unrace.Gap(f"stopped after {LIMIT_SECONDS} s"),)),))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _compare(folder: Path | None, seed: int) -> Comparison:
    return compare(generate(seed), _remembering(folder) if folder else fault_of, _check_in_time)


def _shrunk(seed: int) -> Kernel:
    return shrunk(generate(seed), partial(compare, check=_check_in_time))


def _report(seeds: dict[Comparison, list[int]], examples: int) -> bool:
    counts: Counter = Counter()
    for comparison, found in seeds.items():
        for key in (comparison.truth, comparison.outcome, comparison[:2]):
            counts[key] += len(found)
    print("| The oracle says | Kernels |", " | ".join(map(str.capitalize, OUTCOMES)), "|")
    print("|---" * (2 + len(OUTCOMES)) + "|")
    for truth in ("correct", "faulty", "too large"):
        print(
            f"| {truth} | {counts[truth]} |", " | ".join(str(counts[truth, each]) for each in OUTCOMES), "|"
        )
    for comparison, found in sorted(seeds.items(), key=lambda item: (item[0].outcome, -len(item[1]))):
        if comparison.outcome not in ("agreed", "") or (comparison.truth == "correct" and comparison.said):
            print(f"{len(found)} times {' / '.join(filter(None, comparison))}; seeds", *found[:6])
            for seed in found[:examples] if comparison.outcome in WRONG else ():
                print(seed, describe(_shrunk(seed)))
    judged = counts["correct"] + counts["faulty"]
    is_balanced = 3 * min(counts["correct"], counts["faulty"]) >= judged + counts["too large"]
    is_right = not any(counts[each] for each in WRONG)
    return is_balanced and is_right and counts["incomplete"] < MAX_INCOMPLETE * judged


def _until_wrong(chosen: range, folder: Path | None) -> int:
    """It stops too when so many are incomplete that the whole run would have too many."""
    incomplete = 0
    for seed in chosen:
        outcome = _compare(folder, seed).outcome
        incomplete += outcome == "incomplete"
        if outcome in WRONG or incomplete >= MAX_INCOMPLETE * len(chosen):
            print(f"seed {seed}: {outcome if outcome in WRONG else 'too many incomplete'}")
            return 1
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.oracle", description=__doc__)
    parser.add_argument("--kernels", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--cache", type=Path, help="a folder that keeps the oracle's answers between runs")
    parser.add_argument("--examples", type=int, default=1, help="shrunk kernels to show for each difference")
    parser.add_argument(
        "--show", type=int, nargs="+", metavar="SEED", help="only print these kernels, shrunk"
    )
    parser.add_argument("--ptx", action="store_true", help="with --show, print PTX")
    parser.add_argument("--until-wrong", action="store_true", help="stop at the first wrong verdict")
    options = parser.parse_args()
    if options.show:
        for seed in options.show:
            kernel = _shrunk(seed)
            print(
                "//",
                seed,
                *compare(kernel, check=_check_in_time),
                kernel.ptx.join("\n\n") if options.ptx else describe(kernel),
            )
        return 0
    start, seeds = time.monotonic(), defaultdict(list)
    chosen = range(options.first, options.first + options.kernels)
    if options.until_wrong:
        return _until_wrong(chosen, options.cache)
    with ProcessPoolExecutor(options.jobs) as pool:
        comparisons = pool.map(partial(_compare, options.cache), chosen, chunksize=20)
        for seed, comparison in zip(chosen, comparisons, strict=True):
            seeds[comparison].append(seed)
            if comparison.outcome in WRONG or seed % 1000 == 999:
                print("seed", seed, *comparison, file=sys.stderr, flush=True)
    print(f"{len(chosen)} kernels in {time.monotonic() - start:.0f} s")
    return 0 if _report(seeds, options.examples) else 1


if __name__ == "__main__":
    sys.exit(main())
