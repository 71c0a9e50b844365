"""Times many plans of many shapes on a Hopper GPU, and fits the cost models to those times on any machine.

    python -m benchmarks.kernels.tuning measure times.jsonl
    python -m benchmarks.kernels.tuning fit times.jsonl

`fit` prints the rates for gemm_rates.py and prenorm.py, and the time that their choices would lose.
"""

import argparse
import itertools
import json
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.kernels import problems, shapes
from benchmarks.kernels.building import build_kernels
from benchmarks.kernels.timing import median_microseconds
from unrace import kernels
from unrace.kernels import operators
from unrace.kernels.hopper import gemm_choice, gemm_costs, launching, prenorm, swapped

SM_COUNT = 132
MOST_PLANS, SLOWEST = 48, 1.7  # of a shape; and as a multiple of the fastest, by the present model
MOST_FLOPS = 5e11


class Trial(NamedTuple):
    """The arguments of a function in `problems`."""

    operation: str
    sizes: tuple[Any, ...]

    def problem(self, device: str) -> problems.Problem:
        if self.operation == "prenorm":
            return problems.prenorm(*self.sizes, device=device)
        return getattr(problems, self.operation)(*self.sizes[:3], torch.bfloat16, self.sizes[3], device)

    @property
    def chooser(self) -> tuple[Any, str]:
        return (prenorm, "choose_plan") if self.operation == "prenorm" else (gemm_choice, "choose")

    def question(self) -> tuple[Any, ...]:
        """What the planner is asked, without the number of SMs."""
        spy = patch.object(*self.chooser, wraps=getattr(*self.chooser))
        with spy as asked, patch.object(launching, "ptx_of", str), kernels.record(sm_count=SM_COUNT):
            self.problem("meta")()
        return asked.call_args.args[:-1]

    def plans(self) -> list[Any]:
        """The likeliest first."""
        question = self.question()
        if self.operation == "prenorm":
            plans, model = prenorm.candidates(SM_COUNT), prenorm.nanoseconds
        else:
            plans, model = gemm_choice.candidates(*question, SM_COUNT), gemm_costs.nanoseconds
        times = {plan: model(*question, plan, SM_COUNT) for plan in plans}
        return sorted((plan for plan in times if times[plan] < SLOWEST * min(times.values())), key=times.get)

    def planned(self, problem: problems.Problem, plan: Any) -> Callable[[], Any]:
        """A call that keeps this plan."""
        own: dict[Any, Any] = {}

        def call() -> Any:
            operators._plans, others = own, operators._plans
            try:
                return problem()
            finally:
                operators._plans = others

        with patch.object(*self.chooser, lambda *_: plan):
            call()
        return call


def trials() -> Iterator[Trial]:
    """The models' layers and a random draw, but not the benchmark's held-out one."""
    draw = random.Random(0)
    for operation, choices in (
        ("matmul", ["nt", "nt", "nn", "nn", "tn", "tt"]),
        ("blockscale", [True, False]),
    ):
        drawn = [
            (*each.sizes, *each.options.values())
            for each in getattr(shapes, operation)()
            if not each.is_held_out
        ]
        for index in range(170 if operation == "matmul" else 90):
            multiple = 8 if operation == "matmul" and index % 3 == 0 else 64
            (m, n, k), choice = shapes.random_gemm(draw, multiple, multiple), draw.choice(choices)
            m = shapes.log_uniform(draw, 32, 1500) if index % 2 else m
            drawn.append((m + -m % 8 if choice in ("tn", "tt") else m, n, k, choice))
        yield from (
            Trial(operation, sizes) for sizes in drawn if 2 * sizes[0] * sizes[1] * sizes[2] < MOST_FLOPS
        )
    depths = [(7168, None), (7168, 16), (16384, 4), (28672, None), (28672, 16)]
    for m, (k, splits) in itertools.product([13, 64, 137, 256, 512, 1024, 2048, 3000, 8192], depths):
        yield Trial("prenorm", (m, 24, k, splits))


def measure(path: Path) -> None:
    """Also holds every plan of a GEMM to the reference, and to the bits of the others."""
    chosen = {trial: trial.plans()[:MOST_PLANS] for trial in trials()}
    unlike = {
        (trial.operation, trial.sizes[3], getattr(plan, "tile", plan[0])): (trial, plan)
        for trial, plans in chosen.items()
        for plan in plans
    }
    build_kernels(
        (partial(trial.planned, trial.problem("meta"), plan) for trial, plan in unlike.values()), SM_COUNT
    )
    for trial, plans in chosen.items():
        problem = trial.problem("cuda")
        calls = {str(plan): trial.planned(problem, plan) for plan in plans}
        first = problem()[0].clone()
        assert problems.relative_error(first, problem.expected()[0]) <= problem.tolerances[0], trial
        for name, call in calls.items() if trial.operation != "prenorm" else ():
            (result,) = call()
            assert torch.equal(result, first), (trial, name)
            result.fill_(torch.nan)
        with path.open("a") as lines:
            print(json.dumps([*trial, median_microseconds(calls, rounds=4, repeats=1)]), file=lines)


class Sample(NamedTuple):
    question: tuple[Any, ...]
    plan: Any
    nanoseconds: float
    weight: float


def _samples(operation: str, sizes: Sequence[Any], microseconds: dict[str, float]) -> list[Sample]:
    """A plan counts for less the further it is from the shape's fastest."""
    question, best = Trial(operation, tuple(sizes)).question(), min(microseconds.values())
    plans = (
        prenorm.candidates(SM_COUNT)
        if operation == "prenorm"
        else gemm_choice.candidates(*question, SM_COUNT)
    )
    timed = {plan: microseconds[str(plan)] for plan in plans if str(plan) in microseconds}
    return [
        Sample(question, plan, 1000 * time, (best / time) ** 5 / len(timed) ** 0.5)
        for plan, time in timed.items()
    ]


def least_squares(
    predict: Callable[[Any], Any], start: Sequence[float], samples: Sequence[Sample]
) -> list[float]:
    """Levenberg-Marquardt on logarithms. What the samples say nothing about stays where it started."""
    wanted, weights = (
        np.log([each.nanoseconds for each in samples]),
        np.sqrt([each.weight for each in samples]),
    )
    x = first = np.log(start)

    def residuals(x: Any) -> Any:
        return np.concatenate([weights * (np.log(predict(np.exp(x))) - wanted), 0.03 * (x - first)])

    damping, identity = 0.01, np.eye(len(x))
    for _ in range(60):
        now = residuals(x)
        slopes = np.stack([(residuals(x + 1e-4 * unit) - now) / 1e-4 for unit in identity], 1)
        step = np.linalg.solve(slopes.T @ slopes + damping * identity, -slopes.T @ now).clip(-0.7, 0.7)
        is_better = np.square(residuals(x + step)).sum() < now @ now
        x, damping = (x + step, damping / 3) if is_better else (x, damping * 4)
    return [float(f"{value:.3g}") for value in np.exp(x)]


def _fit_gemm(key: tuple[bool, bool], samples: Sequence[Sample]) -> gemm_costs.Rates:
    own = [each for each in samples if (each.question[0].is_fp8, isinstance(each.plan, swapped.Plan)) == key]
    table = np.array([gemm_costs.demands(*each.question, each.plan, SM_COUNT) for each in own], float)
    demands, present = gemm_costs.Demands(*table.T), gemm_costs.RATES[key]

    def rates(values: Sequence[float]) -> gemm_costs.Rates:
        return gemm_costs.Rates(gemm_costs.Demands(*values[:-1]), values[-1])

    return rates(
        least_squares(lambda x: rates(x).nanoseconds(demands), [*present.costs, present.sharpness], own)
    )


def _fit_prenorm(tiling: prenorm.Tiling, samples: Sequence[Sample]) -> prenorm.Cost:
    own = [each for each in samples if each.plan[0] == tiling]

    def predict(values: Sequence[float]) -> list[float]:
        priced = replace(tiling, cost=prenorm.Cost(*values))
        return [prenorm.nanoseconds(*each.question, (priced, each.plan[1]), SM_COUNT) for each in own]

    return prenorm.Cost(*least_squares(predict, tiling.cost, own))


def fit(path: Path) -> None:
    records = [(record[0], _samples(*record)) for record in map(json.loads, path.read_text().splitlines())]
    of_gemms = [(operation, samples) for operation, samples in records if operation != "prenorm"]
    for key in gemm_costs.RATES:
        gemm_costs.RATES[key] = _fit_gemm(key, [each for _, samples in of_gemms for each in samples])
    costs, sharpness = zip(*gemm_costs.RATES.values(), strict=True)
    for name, row in zip(gemm_costs.Demands._fields, zip(*costs, strict=True), strict=True):
        print(f'    "{name}": {row},')
    print("SHARPNESS =", sharpness)
    of_prenorm = [each for operation, samples in records if operation == "prenorm" for each in samples]
    for tiling in prenorm.TILINGS:
        print(tiling, "->", _fit_prenorm(tiling, of_prenorm))
    for operation in ("matmul", "blockscale"):
        losses = [_chosen_over_best(samples) for name, samples in of_gemms if name == operation]
        mean = statistics.geometric_mean(losses)
        print(
            f"{operation}: the chosen plan's time over the best's, mean {mean:.3f}, worst {max(losses):.2f}"
        )


def _chosen_over_best(samples: Sequence[Sample]) -> float:
    chosen = min(samples, key=lambda each: gemm_costs.nanoseconds(*each.question, each.plan, SM_COUNT))
    return chosen.nanoseconds / min(each.nanoseconds for each in samples)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.kernels.tuning", description=__doc__.split("\n")[0]
    )
    parser.add_argument("step", choices=["measure", "fit"])
    parser.add_argument("times", type=Path, help="the file that `measure` adds to and `fit` reads")
    options = parser.parse_args()
    if options.step == "fit" and not options.times.is_file():
        parser.error(f"{options.times} does not exist; `measure` writes it")
    if options.step == "measure" and not (
        torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    ):
        parser.error("measuring needs a Hopper GPU (H100 or H200)")
    {"measure": measure, "fit": fit}[options.step](options.times)


if __name__ == "__main__":
    main()
