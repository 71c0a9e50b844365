"""The time of whole calls: on the GPU, summed over every kernel and copy, on a cold L2; and on the host."""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

_MARGIN_SECONDS = 0.005  # The profiler drops kernels that its clock puts just outside the session.
_FLUSH_BYTES = 256 << 20
_FLUSH_KERNEL = "FillFunctor<short>"  # No timed call fills 16-bit integers, so this marks where each begins.


Calls = Mapping[Hashable, Callable[[], object]]


def median_microseconds(calls: Calls, *, rounds: int = 30, repeats: int = 3) -> dict[Hashable, float]:
    return medians_by_group({None: calls}, rounds=rounds, repeats=repeats)[None]


def medians_by_group(
    groups: Mapping[Any, Calls], *, rounds: int, repeats: int
) -> dict[Any, dict[Hashable, float]]:
    """Under load the card's clock sinks and then swings about.

    So a group's calls take short turns in a shuffled order, of which the first quarter is not counted.
    """
    flush = torch.empty(_FLUSH_BYTES // 2, dtype=torch.int16, device="cuda")
    order = [
        (group, name)
        for group, calls in groups.items()
        for name in _turns(calls, rounds)
        for _ in range(repeats)
    ]
    for call in itertools.chain(*(calls.values() for calls in groups.values())):
        call()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        time.sleep(_MARGIN_SECONDS)
        for group, name in order:
            flush.fill_(1)
            groups[group][name]()
        torch.cuda.synchronize()
        time.sleep(_MARGIN_SECONDS)
    samples: dict[Any, dict[Hashable, list[float]]] = {
        group: {name: [] for name in groups[group]} for group in groups
    }
    for (group, name), microseconds in zip(order, _between_flushes(profiler), strict=True):
        samples[group][name].append(microseconds)
    return {
        group: {name: statistics.median(times[len(times) // 4 :]) for name, times in own.items()}
        for group, own in samples.items()
    }


def _turns(calls: Calls, rounds: int) -> list[Hashable]:
    shuffler = random.Random(0)
    return [name for _ in range(rounds) for name in shuffler.sample(list(calls), len(calls))]


def _between_flushes(profiler: profile) -> list[float]:
    events = [
        each for each in profiler.profiler.kineto_results.events() if each.device_type() == DeviceType.CUDA
    ]
    totals: list[float] = []
    for event in sorted(events, key=lambda each: each.start_ns()):
        if _FLUSH_KERNEL in event.name():
            totals.append(0.0)
        else:
            totals[-1] += event.duration_ns() / 1000
    return totals


def host_microseconds(calls: Calls, repeats: int = 20, rounds: int = 9) -> dict[Hashable, float]:
    """Until an eager call returns. Each result outlives the next call, so its address keeps changing.

    The calls take turns, as the machine's pace drifts. A turn's first call follows a wait for the GPU, finds
    the CPU's caches cold, and is not counted. Run this before any profiler, which slows all later calls.
    """
    samples: dict[Hashable, list[float]] = {name: [] for name in calls}
    for name in _turns(calls, rounds):
        call = calls[name]
        torch.cuda.synchronize()
        _result = call()
        start = time.perf_counter()
        for _ in range(repeats):
            _result = call()
        samples[name].append((time.perf_counter() - start) / repeats * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}
