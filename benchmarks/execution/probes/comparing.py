"""Compares the CPU's results with a card's.

`python -m benchmarks.execution.probes.comparing record FILE.npz` runs every probe on a Hopper GPU. `...
compare FILE.npz` runs them on the CPU against that, and `... sample FILE.npz` keeps a small part for the
tests.
"""

import hashlib
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import ml_dtypes
import numpy as np

from benchmarks.execution.probes import arithmetic, collectives, tensor_copies
from benchmarks.execution.probes.running import Probe, assembled, on_card, on_cpu

SAMPLE = Path(__file__).with_name("h200.npz")
_NUMBERS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}


def all_names() -> list[str]:
    return [*arithmetic.names(), *collectives.probes(), *tensor_copies.probes()]


def probe_named(name: str) -> Probe:
    return (
        arithmetic.probe(name)
        if "/" in name
        else collectives.probes().get(name) or tensor_copies.probes()[name]
    )


def digest(result: bytes) -> bytes:
    return hashlib.sha256(result).digest()[:8]


def comparable(probe: Probe, result: bytes) -> bytes:
    """Which NaN comes out is not compared where a float64 goes in or comes out."""
    if probe.any_nan not in _NUMBERS:
        return result
    words = np.frombuffer(result, "<u8")
    with np.errstate(invalid="ignore"):
        is_nan = np.isnan(words.view(_NUMBERS[probe.any_nan]).reshape(len(words), -1)[:, 0])
    return np.where(is_nan, 2**64 - 1, words).tobytes()


def excess(probe: Probe, ours: bytes, theirs: bytes) -> float:
    """At most 1 if the results agree. `theirs` may be a digest, or, for an inexact probe, only the start."""
    if not probe.inexact:
        return 0 if digest(comparable(probe, ours)) in (theirs, digest(comparable(probe, theirs))) else np.inf
    relative, absolute = probe.bound
    with np.errstate(all="ignore"):
        a, b = (
            np.frombuffer(each[: len(theirs)], _NUMBERS[probe.inexact]).astype(float)
            for each in (ours, theirs)
        )
        allowed = absolute + (relative * np.abs(b) if relative >= 0 else -relative * np.abs(b).max())
        differences = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b) / allowed)
    return float(np.nan_to_num(differences, nan=np.inf, posinf=np.inf).max())


def _until_failure(work: list[tuple[Probe, bytes]]) -> list[bytes]:
    from unrace.card.driver import open_driver

    driver, results = open_driver(), []
    driver.use_first_device()
    for probe, cubin in work:
        try:
            results.append(on_card(driver, probe, cubin))
        except Exception as error:  # The context is lost, so the rest need a new process.
            print(f"{probe.name}: {error}", flush=True)
            return [*results, b""]
    return results


def record(names: list[str]) -> dict[str, bytes]:
    probes, results = [probe_named(name) for name in names], []
    with ThreadPoolExecutor() as pool:
        work = [pair for pair in zip(probes, pool.map(assembled, probes), strict=True) if pair[1]]
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        while len(results) < len(work) and results.count(b"") < 8:
            results += pool.submit(_until_failure, work[len(results) :]).result()
    return {probe.name: result for (probe, _), result in zip(work, results, strict=False) if result}


def save(path: Path, results: dict[str, bytes]) -> None:
    sizes, data = [len(each) for each in results.values()], np.frombuffer(b"".join(results.values()), "u1")
    np.savez_compressed(path, names=np.array(list(results), "S"), ends=np.cumsum(sizes), data=data)


def load(path: Path) -> dict[str, bytes]:
    with np.load(path) as saved:
        pieces = np.split(saved["data"], saved["ends"][:-1])
        results = {name.decode(): piece.tobytes() for name, piece in zip(saved["names"], pieces, strict=True)}
    return {
        name: result for name, result in results.items() if "/" not in name or arithmetic.is_defined(name)
    }


def compare(results: dict[str, bytes]) -> int:
    exact = bounded = 0
    for name, theirs in results.items():
        probe = probe_named(name)
        if (over := excess(probe, on_cpu(probe), theirs)) > 1:
            print(f"{name}: {f'{over:.3g} times the bound' if probe.inexact else 'differs'}")
        exact, bounded = (
            exact + (over <= 1 and not probe.inexact),
            bounded + (over <= 1 and bool(probe.inexact)),
        )
    print(f"of {len(results)} probes, {exact} agree bit for bit and {bounded} within their bounds")
    return exact + bounded != len(results)


def sample(results: dict[str, bytes]) -> dict[str, bytes]:
    """The first of each instruction and one in eight of the rest; of an exact result only its digest."""
    kept, seen = {}, set()
    for name, result in results.items():
        stem = name.partition(".")[0]
        if stem not in seen or digest(name.encode())[0] % (8 if "/" in name else 2) == 0:
            probe = probe_named(name)
            kept[name] = result[:1024] if probe.inexact else digest(comparable(probe, result))
        seen.add(stem)
    return kept


if __name__ == "__main__":
    action, file = sys.argv[1], Path(sys.argv[2])
    if action == "record":
        save(file, record(all_names()))
    elif action == "sample":
        save(SAMPLE, sample(load(file)))
    else:
        sys.exit(compare(load(file)))
