"""The time of whole calls: on the GPU, summed over every kernel and copy, on a cold L2; and on the host."""

import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

_MARGIN_SECONDS = 0.005  # The profiler drops kernels that its clock puts just outside the session.
_FLUSH_BYTES = 256 << 20
_FLUSH_KERNEL = "FillFunctor<short>"  # No timed call fills 16-bit integers, so this marks where each begins.


def median_microseconds(
    calls: Mapping[Hashable, Callable[[], object]], *, rounds: int = 30, repeats: int = 3
) -> dict[Hashable, float]:
    """Under load the card's clock sinks and then swings about.

    So the calls take short turns in a shuffled order, and the first quarter of the turns is not counted.
    """
    flush = torch.empty(_FLUSH_BYTES // 2, dtype=torch.int16, device="cuda")
    shuffler = random.Random(0)
    turns = [name for _ in range(rounds) for name in shuffler.sample(list(calls), len(calls))]
    order = [name for name in turns for _ in range(repeats)]
    for call in calls.values():
        call()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        time.sleep(_MARGIN_SECONDS)
        for name in order:
            flush.fill_(1)
            calls[name]()
        torch.cuda.synchronize()
        time.sleep(_MARGIN_SECONDS)
    samples: dict[Hashable, list[float]] = {name: [] for name in calls}
    for name, microseconds in zip(order, _between_flushes(profiler), strict=True):
        samples[name].append(microseconds)
    return {name: statistics.median(times[len(times) // 4 :]) for name, times in samples.items()}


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


def host_microseconds(call: Callable[[], object], calls: int = 20, rounds: int = 5) -> float:
    """Until an eager call returns. Each result outlives the next call, so its address keeps changing."""
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            _result = call()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(times)
