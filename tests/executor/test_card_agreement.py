"""The same probes run on the CPU and on a GPU. Without one, they are held to what an H200 gave."""

import pytest

from benchmarks.execution.probes import comparing
from benchmarks.execution.probes.running import on_cpu


def disagreements(results):
    probes = map(comparing.probe_named, results)
    return [each.name for each in probes if comparing.excess(each, on_cpu(each), results[each.name]) > 1]


def test_the_cpu_gives_what_the_card_gave():
    recorded = comparing.load(comparing.SAMPLE)
    assert len(recorded) > 400
    assert disagreements(recorded) == []


def test_a_wrong_result_is_noticed():
    recorded = comparing.load(comparing.SAMPLE)
    exact, inexact = (next(name for name in recorded if name.startswith(stem)) for stem in ("fma.", "sin."))
    assert disagreements({exact: bytes(8), inexact: bytes(1024)}) == [exact, inexact]


@pytest.mark.gpu
def test_the_cpu_gives_what_this_card_gives():
    results = comparing.record(comparing.all_names())
    assert len(results) > 2000
    assert disagreements(results) == []
