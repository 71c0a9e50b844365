"""Times `unrace run` on the programs in benchmarks/programs, each from an empty cache and then again.

    python benchmarks/run_programs.py [NAME...] [--save DIR] [--jobs N] [--keep-cache]

Needs torch and Triton, and for the libraries `pip install fla-core==0.6.0 liger-kernel`. fla-core refuses
its backward on sm_90 before Triton 3.7.1. Memory is the peak of the sum over all the run's processes.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

PROGRAMS = Path(__file__).with_name("programs")
_PUT_BACK = ("--kernel", "chunk_gated_delta_rule_fwd_kernel_h*", "--vary", "num_warps=4,8")
RUNS = {
    "recurrence": ("recurrence_matrix.py", "--arch", "sm_103"),
    "fla-sm_80": ("fla_delta_rule.py", "--arch", "sm_80"),
    "fla-sm_90": ("fla_delta_rule.py", "--arch", "sm_90"),
    "fla-sm_103": ("fla_delta_rule.py", "--arch", "sm_103"),
    "fla-excluded": ("fla_delta_rule.py", "--arch", "sm_103", *_PUT_BACK),
    "liger": ("liger_operations.py", "--arch", "sm_80,sm_90,sm_103"),
}


def resident_bytes(pid: int) -> int:
    """Of a process and its descendants."""
    total = 0
    with suppress(OSError):
        total += int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize()
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(resident_bytes(int(child)) for child in children.read_text().split())
    return total


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(name: str, options: list[str], environment: dict[str, str], output: Path) -> str:
    program, *own = RUNS[name]
    command = [
        sys.executable,
        "-m",
        "unrace",
        "run",
        *own,
        *options,
        "-o",
        str(output),
        str(PROGRAMS / program),
    ]
    started, cpu, peak = time.monotonic(), cpu_seconds(), 0
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, resident_bytes(process.pid))
            time.sleep(0.1)
    cost = f"{time.monotonic() - started:.0f} s, {cpu_seconds() - cpu:.0f} s of CPU, {peak / 1e6:.0f} MB"
    report = json.loads(output.read_text())
    verdicts = Counter(result["verdict"] for result in report["results"])
    kernels = {result["kernel"] for result in report["results"]}
    return (
        f"exit {process.returncode}; {len(kernels)} kernels, {dict(verdicts)}; {cost}; {report['notes'][-1]}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(RUNS))
    parser.add_argument("--save", type=Path, help="Keep each run's report and launches here.")
    parser.add_argument("--jobs", default="2")
    parser.add_argument("--keep-cache", action="store_true", help="Start from your own cache.")
    given = parser.parse_args()
    for name in given.names or RUNS:
        with tempfile.TemporaryDirectory() as folder:
            environment = {**os.environ, **({} if given.keep_cache else {"UNRACE_CACHE_DIR": folder})}
            options = ["--jobs", given.jobs, *(["--save", str(given.save / name)] if given.save else [])]
            output = (given.save or Path(folder)) / f"{name}.json"
            for attempt in ("first", "second"):
                print(f"{name}, {attempt} run: {measure(name, options, environment, output)}", flush=True)


if __name__ == "__main__":
    main()
