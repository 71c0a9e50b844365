"""Comparing runs of a whole program, launch by launch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from unrace.gpu.outcomes import Divergence, Stress


@dataclass(frozen=True)
class Record:
    """One launch. `inputs` hashes its code, its arguments and the buffers that they point into.

    `outputs` has a hash of each of those buffers afterwards, and `parameters` the first that points there.
    """

    kernel: str
    grid: tuple[int, ...]
    inputs: bytes
    outputs: tuple[int, ...]
    parameters: tuple[int, ...]


def compare_runs(device: str, runs: Sequence[Sequence[Record]]) -> Stress:
    """Launches are paired by their inputs, not their position: an autotuner's launches vary in number."""
    outputs: dict[bytes, set[tuple[int, ...]]] = {}
    for record in (record for run in runs for record in run):
        outputs.setdefault(record.inputs, set()).add(record.outputs)
    differing = (
        (position, record)
        for run in runs
        for position, record in enumerate(run, 1)
        if len(outputs[record.inputs]) > 1
    )
    divergence = None
    if first := min(differing, key=lambda entry: entry[0], default=None):
        position, record = first
        columns = zip(record.parameters, *outputs[record.inputs], strict=True)
        parameters = tuple(dict.fromkeys(parameter for parameter, *hashes in columns if len(set(hashes)) > 1))
        divergence = Divergence(record.kernel, position, record.grid, parameters)
    seen = Counter(record.inputs for run in runs for record in run)
    compared = sum(seen[record.inputs] > 1 for record in runs[0])
    return Stress(device, divergence=divergence, launches=len(runs[0]), compared=compared)
