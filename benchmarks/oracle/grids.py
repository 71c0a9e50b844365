"""Hold the verdicts on generated grids against a list of every access. Exits 1 if one differs."""

import argparse
import sys
from collections import Counter

from tests.oracle.grid_comparison import verdicts
from tests.oracle.grid_generator import generate


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.oracle.grids", description=__doc__)
    parser.add_argument("--kernels", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    counts: Counter[tuple[str, str]] = Counter()
    for seed in range(options.first, options.first + options.kernels):
        right, said = verdicts(program := generate(seed))
        counts[right, said] += 1
        if right != said:
            print(f"seed {seed} is {right}, and unrace says {said}: {program}", flush=True)
    print("| The list says | unrace says | Kernels |\n|---|---|---|")
    for (right, said), count in sorted(counts.items()):
        print(f"| {right} | {said} | {count} |")
    return int(any(right != said for right, said in counts))


if __name__ == "__main__":
    sys.exit(main())
