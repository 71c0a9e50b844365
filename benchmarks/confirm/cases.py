"""The three sm_90 hazards of tests/cases on a GPU: reproduced, then repaired, hashed, verified and timed.

python -m benchmarks.confirm.cases [show|time]
"""

import statistics
import sys
from pathlib import Path

import numpy as np

import unrace
from unrace import Buffer, Launch
from unrace.card.actions import Plan
from unrace.card.forcing.plans import plans_for
from unrace.card.forcing.rewriting import rewrite
from unrace.card.replay.repeater import Replay, Trial
from unrace.isa.ptx.geometry import resolve
from unrace.repair.listing import Listing
from unrace.repair.search import Search, edited
from unrace.report.gpu_text import render_confirmations

CASES = Path(__file__).parents[2] / "tests/cases/ptx"
SIDE = 8192
HASHED_RUNS = 1000
ROUNDS = 41


def matmul(name: str, k: int = 520) -> Launch:
    sizes = (2 * SIDE * k, 2 * SIDE * k, 2 * SIDE * SIDE)
    return _launch(f"matmul-sm90-{name}", (64, 32, 1), 114688, sizes, SIDE, k)


def shared_operand(release: str, ctas: int = 528, steps: int = 32) -> Launch:
    sizes = (2 * 128 * 64, 2 * 4096 * (steps + 1), 4 * 128 * 64 * ctas)
    return _launch(f"shared-operand-triton{release}", (ctas, 1, 1), 24576, sizes, steps)


def _launch(
    name: str, grid: tuple[int, int, int], smem: int, sizes: tuple[int, ...], *scalars: int
) -> Launch:
    args = dict(enumerate([*(Buffer(size_bytes=size) for size in sizes), *scalars]))
    return resolve(
        Launch((CASES / f"{name}.ptx").read_text(), grid=grid, smem=smem, args=args, ptx_name=name)
    )


def relative_error(replay: Replay) -> float:
    """The last launch's largest error against NumPy, as a share of the largest element."""
    a, b, out = (replay.contents(slot) for slot in range(3))
    if replay.launch.kernel == "matmul":
        left, right, actual = (np.frombuffer(each, np.float16).astype(np.float32) for each in (a, b, out))
        expected = left.reshape(SIDE, -1) @ right.reshape(-1, SIDE)
    else:
        left, right = (
            (np.frombuffer(each, np.uint16).astype(np.uint32) << 16).view(np.float32) for each in (a, b)
        )
        expected = left.reshape(128, 64) @ right.reshape(-1, 64, 64)[:-1].sum(0)
        actual = np.frombuffer(out, np.float32)
    return float(np.abs(actual.reshape(-1, *expected.shape) - expected).max() / np.abs(expected).max())


def show(launch: Launch) -> None:
    views = {2: "f16x8192" if launch.kernel == "matmul" else "f32x64"}
    outcome = unrace.confirm(launch, views=views)
    print(
        f"== {launch.ptx_name}, grid {launch.grid}",
        render_confirmations(outcome),
        *outcome.report.failures,
        sep="\n",
    )
    racy = Listing(launch.ptx)
    repaired = Listing(edited(racy.text, Search(launch).run(), keep_lines=True))
    replay = Replay(launch)
    found = outcome.confirmations[0]
    # Where plain repeats already fail, the smallest plan is empty; the first aimed one is run as well.
    plans: list[Plan] = list(dict.fromkeys([found.plan, plans_for(found.finding, launch, racy)[0]]))
    for plan in plans:
        hashes = set(replay.run(Trial(rewrite(repaired, plan)), HASHED_RUNS))
        error = relative_error(replay)
        wrong = sum(each not in hashes for each in replay.run(Trial(rewrite(racy, plan)), 200))
        verbs = " + ".join(each.verb for each in plan) or "no plan"
        print(
            f"{verbs}: racy wrong in {wrong} of 200; "
            f"repaired gives {len(hashes)} hash in {HASHED_RUNS}, error {error:.1e}"
        )
    steered = replay.run(Trial(launch.ptx, ptxas_options=("--sanitize=threadsteer",)), 200)
    print(f"threadsteer: wrong in {sum(each not in hashes for each in steered)} of 200", flush=True)


def microseconds(replay: Replay, forms: list[str]) -> list[float]:
    """The median time of each form. They take turns, so that a drift in the clock rate hits all alike."""
    driver = replay.driver
    start, end = (driver.handle("cuEventCreate", 0) for _ in range(2))
    times: list[list[float]] = [[] for _ in forms]
    for turn in range(ROUNDS * len(forms)):
        which = (turn + turn // len(forms)) % len(forms)
        trial = Trial(forms[which])
        function = replay.function(trial)
        for launch in range(5):
            if launch == 1:  # The first keeps the GPU busy while the others are queued.
                driver.call("cuEventRecord", start, 0)
            driver.launch(function, replay.shape(trial), replay.memory.parameters)
        driver.call("cuEventRecord", end, 0)
        driver.synchronize()
        times[which].append(250 * driver.call("cuEventElapsedTime", start, end))
    return [statistics.median(each) for each in times]


def time_repair(racy: Launch, compilers: Launch, large: Launch) -> None:
    repaired = unrace.fix(racy).ptx
    assert repaired
    for launch in (racy, large):
        before, after, theirs = microseconds(Replay(launch), [racy.ptx, repaired, compilers.ptx])
        scalars = [each for each in launch.args.values() if isinstance(each, int)]
        print(
            f"{racy.ptx_name} {scalars}: racy {before:.1f} us, "
            f"repaired {after:.1f} ({after / before - 1:+.1%}), "
            f"compiler's {theirs:.1f} ({after / theirs - 1:+.1%})",
            flush=True,
        )


def main(part: str = "") -> None:
    if part != "time":
        for ctas in (528, 1):
            show(shared_operand("3.6.0", ctas))
        for name in ("barrier-removed", "fence-removed"):
            show(matmul(name))
    if part != "show":
        racy = shared_operand("3.6.0")
        time_repair(racy, shared_operand("3.9.0"), shared_operand("3.6.0", steps=512))
        for name in ("barrier-removed", "fence-removed"):
            time_repair(matmul(name), matmul("triton3.6.0"), matmul(name, 8200))


if __name__ == "__main__":
    main(*sys.argv[1:])
