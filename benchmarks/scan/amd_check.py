"""Check the launches that `benchmarks.scan.amd_corpus` recorded: verdicts, and time beside the compiler's.

python -m benchmarks.scan.amd_check FOLDER [WORD...]
"""

import argparse
import statistics
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import unrace
from benchmarks.scorecard import corpus
from unrace.engine import judge


def launches(folder: Path, words: list[str]):
    for case in corpus.cases(folder):
        if not words or any(word in case.key for word in words):
            yield case, unrace.load_launch(case.path(folder))


def assembly_seconds(launch) -> float:
    """Recording stops at the listing, and a real compile goes on to a code object."""
    from triton._C.libtriton import llvm
    from triton.backends.amd.compiler import HIPBackend

    if "amdgcn-amd-amdhsa--" not in launch.ptx:  # from a newer Triton, which this one cannot assemble
        return 0.0
    llvm.init_targets()
    started = time.process_time()
    HIPBackend.make_hsaco(launch.ptx, {}, SimpleNamespace(arch=launch.arch))
    return time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="*", help="only the launches whose name has one of these")
    options = parser.parse_args()
    verdicts, ratios = Counter(), []
    for case, launch in launches(options.folder, options.words):
        started = time.process_time()
        result = judge(launch)
        seconds = time.process_time() - started
        verdicts[result.verdict] += 1
        compiled = case.compile_seconds + assembly_seconds(launch)
        ratios.append(seconds / compiled)
        print(
            f"{result.verdict:10} {seconds:5.2f} s, compiled in {compiled:5.2f} s  {case.key}",
            flush=True,
        )
        for each in result.findings:
            if each.severity != "note":
                print(
                    f"    {each.severity}[{each.code}]",
                    *(f"{one.opcode}:{one.ptx_line}" for one in each.accesses),
                )
        for gap in result.gaps[:2]:
            print(f"    line {gap.ptx_line}: {gap.reason}")
    print(dict(verdicts), f"median check / compile: {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()
