"""How fast `unrace check` is: beside SentryWard, beside Triton's cold compile, and on very long loops.

    pip install -e ".[dev]" sentryward==0.1.1
    python benchmarks/check_speed.py [peer] [compile] [long]

Times are CPU seconds, child processes included. Each check runs in a new process, so nothing is cached.
Neither Triton nor unrace is charged for its imports, except in the column for the whole command.
"""

import argparse
import compileall
import importlib.util
import itertools
import json
import multiprocessing
import os
import platform
import re
import resource
import runpy
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import unrace

CASES = Path(__file__).parent.parent / "tests" / "cases"
REAL_LENGTH = 67856
EMPTY_KERNEL = ".version 8.0\n.target sm_90\n.address_size 64\n.entry empty() .reqntid 32 { ret; }\n"
PARAMETERS = {
    "recurrence": {
        **dict.fromkeys(("k", "v", "w", "v_new"), "*bf16"),
        "g": "*fp32",
        "h": "*bf16",
        "T": "i32",
    },
    "matmul": {**dict.fromkeys("abc", "*fp16"), "N": "i32", "K": "i32"},
    "shared_operand": {"a": "*bf16", "b": "*bf16", "out": "*fp32", "steps": "i32"},
}


@dataclass(frozen=True)
class Case:
    """One configuration of a kernel in tests/cases/kernels.py, at the size of its case."""

    kernel: str
    capability: int
    constants: dict[str, int]
    warps: int
    stages: int
    grid: tuple[int, int, int]
    scalars: dict[int, int]

    def __str__(self) -> str:
        tile = f" BV={self.constants['BV']}" if "BV" in self.constants else ""
        return f"{self.kernel} sm_{self.capability}{tile} warps={self.warps} stages={self.stages}"


@dataclass(frozen=True)
class Check:
    seconds: float
    peak_mb: float
    verdict: str


def recurrence(capability: int, width: int, warps: int, stages: int) -> Case:
    grid = (128 // width, 128, 1)
    return Case("recurrence", capability, {"HEADS": 32, "BV": width}, warps, stages, grid, {6: 512})


def cases() -> Iterator[Case]:
    for settings in itertools.product([103], (32, 64), (2, 4, 8), (1, 2, 3, 4)):
        yield recurrence(*settings)
    yield from (recurrence(90, 32, 4, 2), recurrence(90, 32, 8, 3), recurrence(90, 64, 4, 2))
    for capability in (80, 100):
        yield Case(
            "matmul", capability, {"BM": 128, "BN": 128, "BK": 64}, 4, 3, (64, 64, 1), {3: 8192, 4: 512}
        )
    yield Case("matmul", 90, {"BM": 128, "BN": 256, "BK": 64}, 8, 3, (64, 32, 1), {3: 8192, 4: 520})
    yield Case("shared_operand", 90, {}, 8, 1, (528, 1, 1), {3: 8})


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    def spent() -> float:
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(usage.ru_utime + usage.ru_stime for usage in usages)

    start = spent()
    value = work()
    return spent() - start, value


def check_here(launch: unrace.Launch) -> Check:
    unrace.check(unrace.Launch(EMPTY_KERNEL))
    seconds, report = timed(lambda: unrace.check(launch))
    # ru_maxrss would start from the parent's peak.
    peak_kib = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return Check(seconds, int(peak_kib) * 1024 / 1e6, report.verdict)


def check(launch: unrace.Launch) -> Check:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(check_here, launch).result()


@cache
def kernels() -> dict[str, Any]:
    return runpy.run_path(str(CASES / "kernels.py"))


def compile_cold(case: Case) -> tuple[float, unrace.Launch]:
    """What Triton does at a kernel's first call, from source to cubin."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.experimental.gluon._runtime import GluonASTSource

    function, parameters = kernels()[case.kernel], PARAMETERS[case.kernel]
    aligned = {
        (position,): [["tt.divisibility", 16]]
        for position, name in enumerate(parameters)
        if name not in function.do_not_specialize and case.scalars.get(position, 0) % 16 == 0
    }
    source = (GluonASTSource if function.is_gluon() else triton.compiler.ASTSource)(
        function, parameters | dict.fromkeys(case.constants, "constexpr"), case.constants, aligned
    )
    options = {"num_warps": case.warps, "num_stages": case.stages}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITON_CACHE_DIR"] = folder
        seconds, built = timed(
            lambda: triton.compile(source, GPUTarget("cuda", case.capability, 32), options)
        )
    return seconds, unrace.Launch(
        built.asm["ptx"], grid=case.grid, smem=built.metadata.shared, args=case.scalars
    )


def row(*cells: object) -> None:
    print(
        "|",
        " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells),
        "|",
        flush=True,
    )


def heading(*titles: str) -> None:
    print()
    row(*titles)
    print("|" + "---|" * len(titles))


def command(*words: object) -> tuple[float, str]:
    line = [sys.executable, "-m", *map(str, words)]
    return timed(lambda: subprocess.run(line, capture_output=True, text=True).stdout)


def sentryward_input(launch: unrace.Launch) -> str:
    pointers = [position for position in range(7) if position not in launch.args]
    return json.dumps(
        {
            "schema": "spverify.kernel-input/v1",
            "launch": {
                "grid_dim": launch.grid,
                "block_dim": [128, 1, 1],
                "dynamic_shared_bytes": launch.smem,
            },
            "declarations": [
                {"parameter": at, "type": "pointer", "space": "global", "object": f"buffer{at}"}
                for at in pointers
            ],
            "arguments": [
                {"parameter": at, "type": "u32", "value": value} for at, value in launch.args.items()
            ],
        }
    )


def beside_sentryward() -> None:
    if not importlib.util.find_spec("sentryward"):
        sys.exit("the peer is missing: pip install sentryward==0.1.1")
    heading(
        "Matmul, one CTA, 8 iterations",
        "SentryWard s",
        "Check s",
        "Ratio",
        "Whole command s",
        "Ratio",
        "Verdicts",
    )
    for arch, smem in (("sm80", 65536), ("sm100", 98320)):
        ptx = CASES / "ptx" / f"matmul-{arch}-triton3.9.0.ptx"
        launch = unrace.load_launch(ptx, smem=smem, args={3: 8192, 4: 512})
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "input.json").write_text(sentryward_input(launch))
            theirs, answer = command("sentryward", ptx, "--input", Path(folder, "input.json"))
            unrace.save_launch(launch, Path(folder, "launch.json"))
            whole = statistics.median(
                command("unrace", "check", Path(folder, "launch.json"))[0] for _ in range(5)
            )
        checks = [check(launch) for _ in range(5)]
        ours = statistics.median(each.seconds for each in checks)
        verdicts = f"{json.loads(answer)['result']}, {checks[0].verdict}"
        row(arch, theirs, ours, round(theirs / ours), whole, round(theirs / whole), verdicts)


def beside_the_compiler() -> None:
    heading("Whole grid", "Cold compile s", "Check s", "Check / compile", "Verdict")
    ratios, times = [], []
    for case in cases():
        compiling, launch = compile_cold(case)
        checked = check(launch)
        ratios.append(checked.seconds / compiling)
        times.append(checked.seconds)
        row(case, compiling, checked.seconds, ratios[-1], checked.verdict)
    print(
        f"\n{len(ratios)} launches: median ratio {statistics.median(ratios):.2f}, highest {max(ratios):.2f}"
    )
    print(f"median check {statistics.median(times):.2f} s, slowest {max(times):.2f} s")


def at_full_length() -> None:
    heading("Whole grid", "T", "Cold compile s", "Check s", "Check / compile", "Peak MB", "Verdict")
    for case in (recurrence(103, 32, 4, 2), recurrence(103, 64, 2, 2), recurrence(90, 64, 4, 2)):
        compiling, launch = compile_cold(case)
        for length in (REAL_LENGTH, 10 * REAL_LENGTH):
            checked = check(replace(launch, args={6: length}))
            ratio = checked.seconds / compiling
            row(case, length, compiling, checked.seconds, ratio, round(checked.peak_mb), checked.verdict)


def main() -> None:
    parts = {"peer": beside_sentryward, "compile": beside_the_compiler, "long": at_full_length}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; default: all")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{processor[1] if processor else platform.machine()}, Python {platform.python_version()}")
    compileall.compile_dir(Path(unrace.__file__).parent, quiet=1)  # as an install does
    if chosen != ["peer"]:
        compile_cold(recurrence(90, 32, 2, 1))  # loads the compiler
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
