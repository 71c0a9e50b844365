"""A pytest plugin that runs a seeded sample of a project's small tests, and writes down each outcome.

    PYTHONPATH=benchmarks/programs pytest -p suite_sample --sample 100 --outcomes card.json TESTS
    PYTHONPATH=benchmarks/programs pytest -p suite_sample --sample 100 --outcomes sm_90.json \\
        --unrace-arch sm_90 TESTS
    python benchmarks/programs/suite_sample.py card.json sm_90.json
"""

import collections
import hashlib
import json
import math
import sys
from pathlib import Path

import pytest

outcomes = {}


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, default=100)
    parser.addoption("--largest", type=int, default=1 << 17, help="bound on the product of a test's integers")
    parser.addoption("--shard", default="0/1", help="I/N runs every Nth test of the sample, from the Ith")
    parser.addoption("--outcomes", type=Path)
    parser.addoption("--only", type=Path, help="outcomes on the card; tests that it lacks are left out")


def size(value):
    if isinstance(value, tuple | list):
        return math.prod(map(size, value))
    return max(1, abs(value)) if isinstance(value, int) else 1


def pytest_collection_modifyitems(config, items):
    """Test functions take turns, so that one with many parameters does not fill the sample."""
    turns, ranked = collections.Counter(), []
    for item in sorted(items, key=lambda item: hashlib.sha256(item.nodeid.encode()).digest()):
        values = list(getattr(getattr(item, "callspec", None), "params", {}).values())
        if 1 < size(values) <= config.option.largest:
            turns[function := item.nodeid.partition("[")[0]] += 1
            ranked.append((turns[function], len(ranked), item))
    first, step = map(int, config.option.shard.split("/"))
    chosen = {item for *_, item in sorted(ranked)[first : config.option.sample : step]}
    if config.option.only:
        finished = json.loads(config.option.only.read_text())
        chosen = {item for item in chosen if item.nodeid in finished}
    items[:] = [item for item in items if item in chosen]


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        crash = getattr(report.longrepr, "reprcrash", None)
        outcomes[report.nodeid] = [
            report.outcome,
            str(crash.message if crash else report.longrepr or "")[:600],
        ]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Written after each test, so that a run which is cut short keeps what it has."""
    yield
    if item.config.option.outcomes:
        item.config.option.outcomes.write_text(json.dumps(outcomes, indent=1))
    return True


def compare(card_path, cpu_path):
    card, cpu = (json.loads(Path(each).read_text()) for each in (card_path, cpu_path))
    ran = [test for test in card if test in cpu and card[test][0] != "skipped"]
    for test in ran:
        if card[test][0] != cpu[test][0]:
            why = (cpu[test][1] or card[test][1])[:200]
            print(f"{test}: {card[test][0]} on the card, {cpu[test][0]} here: {why!r}")
    print(dict(collections.Counter(f"{card[test][0]}/{cpu[test][0]}" for test in ran)))
    print(f"the same for {sum(card[test][0] == cpu[test][0] for test in ran)} of {len(ran)}")


if __name__ == "__main__":
    compare(*sys.argv[1:])
