"""Times many plans of many shapes on a Hopper GPU."""

import itertools
import json
import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from benchmarks.kernels import problems, shapes
from benchmarks.kernels.building import build_kernels
from benchmarks.kernels.timing import medians_by_group
from unrace import kernels
from unrace.kernels import operators
from unrace.kernels.hopper import launching, prenorm
from unrace.kernels.hopper.gemm import choice, costs, persistent

SM_COUNT = 132
MOST_PLANS, SLOWEST = 22, 1.6  # of a shape; and as a multiple of the fastest, by the present model
DRAWN = {"matmul": 800, "blockscale": 220}
MOST_FLOPS = 6e11
SHAPES_AT_ONCE = 16  # in one session of the profiler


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
        return (prenorm, "choose_plan") if self.operation == "prenorm" else (choice, "choose")

    def question(self) -> tuple[Any, ...]:
        """What the planner is asked, without the number of SMs."""
        spy = patch.object(*self.chooser, wraps=getattr(*self.chooser))
        with spy as asked, patch.object(launching, "ptx_of", str), kernels.record(sm_count=SM_COUNT):
            self.problem("meta")()
        return asked.call_args.args[:-1]

    def plans(self) -> list[Any]:
        """The likeliest first, but in a shaken order, so that the fit also sees what the model misjudges."""
        question, draw = self.question(), random.Random(str(self))
        plans = candidates(self.operation, question)
        if self.operation == "prenorm":
            times = [prenorm.nanoseconds(*question, plan, SM_COUNT) for plan in plans]
        else:
            times = costs.nanoseconds(*question, plans, SM_COUNT)
        best = min(times)
        likely = {plan: time for plan, time in zip(plans, times, strict=True) if time < SLOWEST * best}
        return sorted(likely, key=lambda plan: likely[plan] > best and likely[plan] * draw.gauss(1, 0.05))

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


def candidates(operation: str, question: tuple[Any, ...]) -> list[Any]:
    if operation == "prenorm":
        return list(prenorm.candidates(SM_COUNT))
    return list(choice.candidates(*question, SM_COUNT))


def _drawn(operation: str, layout: Any, draw: random.Random) -> tuple[Any, ...]:
    """Half have a middling number of rows, where the choice is hardest. No operand needs a copy."""
    multiple = draw.choice([8, 64, 128] if operation == "matmul" else [64, 128])
    m, n, k = shapes.random_gemm(draw, multiple, multiple)
    m = shapes.log_uniform(draw, 32, 3000) if draw.random() < 0.5 else m
    n = shapes.log_uniform(draw, 64, 1536, multiple) if draw.random() < 0.15 else n
    k = shapes.log_uniform(draw, 64, 512, multiple) if draw.random() < 0.08 else k
    is_odd = layout in ("nt", "tt", False) and draw.random() < 0.06
    return m + -m % 8 if layout in ("tn", "tt") else m, n + is_odd, k, layout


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
        drawn += (_drawn(operation, draw.choice(choices), draw) for _ in range(DRAWN[operation]))
        yield from (
            Trial(operation, sizes) for sizes in drawn if 2 * sizes[0] * sizes[1] * sizes[2] < MOST_FLOPS
        )
    depths = [(7168, None), (7168, 16), (16384, 4), (28672, None), (28672, 16)]
    for m, (k, splits) in itertools.product([13, 64, 137, 256, 512, 1024, 2048, 3000, 8192], depths):
        yield Trial("prenorm", (m, 24, k, splits))


def measure(path: Path) -> None:
    chosen = {trial: trial.plans()[:MOST_PLANS] for trial in trials()}
    unlike = {
        (trial.operation, trial.sizes[3], _compiled_in(plan)): (trial, plan)
        for trial, plans in chosen.items()
        for plan in plans
    }
    build_kernels(
        (partial(trial.planned, trial.problem("meta"), plan) for trial, plan in unlike.values()), SM_COUNT
    )
    waiting = iter(chosen.items())
    while batch := {
        trial: _checked(trial, plans) for trial, plans in itertools.islice(waiting, SHAPES_AT_ONCE)
    }:
        with path.open("a") as lines:
            for trial, times in medians_by_group(batch, rounds=6, repeats=1).items():
                print(json.dumps([*trial, times]), file=lines)


def _compiled_in(plan: Any) -> Any:
    return (plan.block_m, plan.block_n, plan.swaps) if isinstance(plan, persistent.Tiling) else plan[0]


def _checked(trial: Trial, plans: Sequence[Any]) -> dict[Hashable, Callable[[], Any]]:
    """A call for each plan. Those of a GEMM are held to the reference, and to each other's bits."""
    problem = trial.problem("cuda")
    calls: dict[Hashable, Callable[[], Any]] = {str(plan): trial.planned(problem, plan) for plan in plans}
    first = calls[str(plans[0])]()[0].clone()
    assert problems.relative_error(first, problem.expected()[0]) <= problem.tolerances[0], trial
    for name, call in calls.items() if trial.operation != "prenorm" else ():
        (result,) = call()
        assert torch.equal(result, first), (trial, name)
        result.fill_(torch.nan)
    return calls
