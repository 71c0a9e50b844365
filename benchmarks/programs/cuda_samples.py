"""Runs built cuda-samples with no GPU: does each pass its own check, and what is its verdict?

    python -m benchmarks.programs.cuda_samples BUILD_FOLDER [NAME[=ARGUMENTS] ...]

Configure them with CMAKE_CUDA_RUNTIME_LIBRARY=Shared, and build them under `unrace run`.
"""

import argparse
import contextlib
import os
import time
from pathlib import Path

import unrace


def outcome(program: Path, arguments: list[str], budget_s: float) -> tuple[bool, str]:
    began = time.monotonic()
    with contextlib.chdir(program.parent), open(f"{program.name}.log", "w") as log:
        report = unrace.run(program, arguments, arch="sm_90", jobs=1, time_budget=budget_s, stdout=log)
    stops = [gap.reason for each in report for gap in each.gaps if each.kernel == "<program>"]
    passes = not (report.failures or report.partial) and not any("stop" in each for each in stops)
    reasons = [*report.failures, *(each.code for each in report.findings if each.severity == "error")]
    reasons += [gap.reason for each in report for gap in each.gaps]
    summary = f"{report.verdict:10} {len(report.results):4} results {time.monotonic() - began:5.0f} s"
    return passes, f"{summary}  {'; '.join(dict.fromkeys(reasons))[:300]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--time-budget", type=float, default=300)
    options = parser.parse_intermixed_args()
    built = (each for each in options.folder.resolve().rglob("*") if each.name == each.parent.name)
    programs = {each.name: each for each in sorted(built) if each.is_file() and os.access(each, os.X_OK)}
    passed = 0
    for name, _, arguments in (each.partition("=") for each in options.names or programs):
        passes, summary = outcome(programs[name], arguments.split(), options.time_budget)
        passed += passes
        print(f"{name:30} {'passes' if passes else 'FAILS':6} {summary}", flush=True)
    print(f"{passed} of {len(options.names or programs)} pass their own checks")


if __name__ == "__main__":
    main()
