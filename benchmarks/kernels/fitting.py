"""Fits the cost models to the times of `trials`."""

import itertools
import json
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.kernels.trials import SM_COUNT, Trial, candidates
from unrace.kernels.hopper import prenorm
from unrace.kernels.hopper.gemm import costs, rates


class Sample(NamedTuple):
    shape: int
    question: tuple[Any, ...]
    plan: Any
    nanoseconds: float
    weight: float


def _samples(
    shape: int, operation: str, sizes: Sequence[Any], microseconds: dict[str, float]
) -> list[Sample]:
    """A plan counts for less the further it is from the shape's fastest. So do short calls, being noisier."""
    question, best = Trial(operation, tuple(sizes)).question(), min(microseconds.values())
    timed = {
        plan: microseconds[str(plan)] for plan in candidates(operation, question) if str(plan) in microseconds
    }
    return [
        Sample(shape, question, plan, 1000 * time, (best / time) ** 5 * (best / 10 / len(timed)) ** 0.5)
        for plan, time in timed.items()
    ]


def least_squares(
    predict: Callable[[Any], Any], start: Sequence[float], samples: Sequence[Sample], forgiven: float = 0
) -> list[float]:
    """Levenberg-Marquardt on logarithms. What the samples say nothing about stays where it started.

    An error that all of a shape's plans share changes no choice, so a part of it may be `forgiven`.
    """
    shapes, _, _, times, weights = zip(*samples, strict=True)
    shape, wanted, weight = np.unique(shapes, return_inverse=True)[1], np.log(times), np.array(weights)
    x = first = np.log(start)

    def residuals(x: Any) -> Any:
        errors = np.log(predict(np.exp(x))) - wanted
        errors -= forgiven * (np.bincount(shape, errors * weight) / np.bincount(shape, weight))[shape]
        return np.concatenate([np.sqrt(weight) * errors, 0.05 * (x - first)])

    damping, identity = 0.01, np.eye(len(x))
    for _ in range(20):
        now = residuals(x)
        slopes = np.stack([(residuals(x + 1e-4 * unit) - now) / 1e-4 for unit in identity], 1)
        step = np.linalg.solve(slopes.T @ slopes + damping * identity, -slopes.T @ now).clip(-0.7, 0.7)
        is_better = np.square(residuals(x + step)).sum() < now @ now
        x, damping = (x + step, damping / 3) if is_better else (x, damping * 4)
    return [float(f"{value:.3g}") for value in np.exp(x)]


def _demands(samples: Sequence[Sample]) -> costs.Demands:
    """Those of many shapes, joined."""
    parts: dict[str, dict[str, list[Any]]] = {}
    for _, alike in itertools.groupby(samples, lambda each: (each.shape, getattr(each.plan, "swaps", None))):
        own = list(alike)
        for unit, amounts in costs.demands(*own[0].question, [each.plan for each in own], SM_COUNT).items():
            for name, amount in amounts.items():
                parts.setdefault(unit, {}).setdefault(name, []).append(np.broadcast_to(amount, len(own)))
    return {unit: {name: np.concatenate(each) for name, each in parts[unit].items()} for unit in parts}


def _fit_gemm(is_fp8: bool, samples: Sequence[Sample]) -> None:
    """Rewrites one column of the rates. The two kernels are fitted together, as they compete."""
    tables = rates.PERSISTENT, rates.SWAPPED
    own = [[each for each in samples if costs.rates_for(each.plan) is table] for table in tables]
    demands = list(map(_demands, own))
    places = [(unit, name) for table in tables for unit in table.values() for name in unit]

    def predict(values: Sequence[float]) -> Any:
        for (unit, name), value in zip(places, values, strict=True):
            unit[name] = (unit[name][0], value) if is_fp8 else (value, unit[name][1])
        return np.concatenate([costs.priced(*pair, is_fp8) for pair in zip(demands, tables, strict=True)])

    start = [unit[name][is_fp8] for unit, name in places]
    predict(least_squares(predict, start, [*own[0], *own[1]], forgiven=0.7))


def _fit_prenorm(tiling: prenorm.Tiling, samples: Sequence[Sample]) -> prenorm.Cost:
    own = [each for each in samples if each.plan[0] == tiling]

    def predict(values: Sequence[float]) -> list[float]:
        priced = replace(tiling, cost=prenorm.Cost(*values))
        return [prenorm.nanoseconds(*each.question, (priced, each.plan[1]), SM_COUNT) for each in own]

    return prenorm.Cost(*least_squares(predict, tiling.cost, own))


def _chosen_over_best(samples: Sequence[Sample]) -> float:
    times = costs.nanoseconds(*samples[0].question, [each.plan for each in samples], SM_COUNT)
    return samples[times.index(min(times))].nanoseconds / min(each.nanoseconds for each in samples)


def fit(path: Path) -> None:
    shapes: dict[str, list[list[Sample]]] = {"matmul": [], "blockscale": [], "prenorm": []}
    for index, record in enumerate(map(json.loads, path.read_text().splitlines())):
        shapes[record[0]].append(_samples(index, *record))
    for operation in ("matmul", "blockscale"):
        _fit_gemm(operation == "blockscale", [*itertools.chain(*shapes[operation])])
    print(f"PERSISTENT: Rates = {rates.PERSISTENT}\nSWAPPED: Rates = {rates.SWAPPED}")
    for tiling in prenorm.TILINGS:
        print(tiling, "->", _fit_prenorm(tiling, [*itertools.chain(*shapes["prenorm"])]))
    for operation in ("matmul", "blockscale"):
        losses = [_chosen_over_best(samples) for samples in shapes[operation] if samples]
        mean = statistics.geometric_mean(losses)
        print(
            f"{operation}: the chosen plan's time over the best's, mean {mean:.3f}, worst {max(losses):.2f}"
        )
