"""Times many plans of many shapes on a Hopper GPU, and fits the cost models to those times on any machine.

    python -m benchmarks.kernels.tuning measure times.jsonl
    python -m benchmarks.kernels.tuning fit times.jsonl

`fit` prints the rates for gemm/rates.py and prenorm.py, and the time that their choices would lose.
"""

import argparse
from pathlib import Path

import torch

from benchmarks.kernels.fitting import fit
from benchmarks.kernels.trials import measure


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.kernels.tuning", description=__doc__.split("\n")[0]
    )
    parser.add_argument("step", choices=["measure", "fit"])
    parser.add_argument("times", type=Path, help="the file that `measure` adds to and `fit` reads")
    options = parser.parse_args()
    if options.step == "fit" and not options.times.is_file():
        parser.error(f"{options.times} does not exist; `measure` writes it")
    if options.step == "measure" and not (
        torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    ):
        parser.error("measuring needs a Hopper GPU (H100 or H200)")
    {"measure": measure, "fit": fit}[options.step](options.times)


if __name__ == "__main__":
    main()
