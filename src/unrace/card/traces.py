"""Comparing runs of a whole program, launch by launch."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from unrace.card.outcomes import Divergence, Stress


@dataclass(frozen=True)
class Record:
    """One launch. `inputs` hashes its code, scalars and buffers; `structs`, its other arguments.

    `outputs` has a hash of each buffer afterwards, and `parameters` the first that points into each.
    """

    kernel: str
    grid: tuple[int, ...]
    inputs: bytes
    structs: bytes
    outputs: tuple[int, ...]
    parameters: tuple[int, ...]


def compare_runs(device: str, runs: Sequence[Sequence[Record]]) -> Stress:
    """Launches are paired by their inputs, not their position: an autotuner's launches vary in number.

    A struct's padding holds whatever was on the stack. So a launch also pairs with one of another run
    whose inputs are the same apart from structs, if as many such launches came before each.
    """
    groups: dict[tuple[bytes, bytes | int], list[Record]] = defaultdict(list)
    entries = []
    for run in runs:
        earlier: Counter[bytes] = Counter()
        for position, record in enumerate(run, 1):
            exact, loose = (
                groups[record.inputs, record.structs],
                groups[record.inputs, earlier[record.inputs]],
            )
            exact.append(record)
            loose.append(record)
            earlier[record.inputs] += 1
            entries.append((position, record, exact, loose))
    compared = sum(len(exact) > 1 or len(loose) > 1 for _, _, exact, loose in entries[: len(runs[0])])
    outputs = {id(group): {each.outputs for each in group} for group in groups.values()}
    for position, record, exact, loose in sorted(entries, key=lambda entry: entry[0]):
        peers = exact if len(exact) >= len(runs) or len(outputs[id(exact)]) > 1 else loose
        if len(outputs[id(peers)]) > 1:
            columns = zip(record.parameters, *outputs[id(peers)], strict=True)
            parameters = tuple(dict.fromkeys(at for at, *hashes in columns if len(set(hashes)) > 1))
            found = Divergence(record.kernel, position, record.grid, parameters, certain=peers is exact)
            return Stress(device, (), found, len(runs[0]), compared)
    return Stress(device, (), None, len(runs[0]), compared)
