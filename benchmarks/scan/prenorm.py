"""DeepGEMM's prenorm GEMM (its issue 449) under every ptxas at hand. Needs nvcc and `sgl-deep-gemm` 0.2.5.

    python -m benchmarks.scan.prenorm [--ptxas PROGRAM]...

The last column has the issue's fix, a wait after each commit, put into the PTX.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import unrace
from benchmarks.scorecard.sources.deepgemm import prenorm

COMMIT = "wgmma.commit_group.sync.aligned;"


def outcome(result: unrace.Result) -> str:
    codes = {each.code for each in result.findings}
    if result.verdict != "clean":
        return result.verdict
    if "latent-register-hazard" not in codes:
        return "no finding"
    return "latent, serialised" if "wgmma-serialized" in codes else "latent, absent"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ptxas", action="append", help="default: all")
    assemblers = parser.parse_args().ptxas or ["all"]
    with tempfile.TemporaryDirectory() as scratch:
        shipped, fixed = Path(scratch, "shipped.ptx"), Path(scratch, "fixed.ptx")
        for row, (k, splits) in enumerate(itertools.product((7168, 7680, 28672), (1, 16))):
            ptx = prenorm("sm90", 137, k, splits)[0].ptx
            shipped.write_text(ptx)
            fixed.write_text(ptx.replace(COMMIT, COMMIT + " wgmma.wait_group.sync.aligned 0;"))
            results = [*unrace.scan(shipped, ptxas=assemblers), *unrace.scan(fixed)]
            if row == 0:
                print(
                    f"{'k':>6} {'splits':>6}",
                    *(f"{each.config['ptxas']:<18}" for each in results[:-1]),
                    "fixed",
                )
            print(f"{k:>6} {splits:>6}", *(f"{outcome(each):<18}" for each in results), flush=True)


if __name__ == "__main__":
    main()
