"""Checks the cases from their Triton source, with the installed Triton: `python -m benchmarks.triton_cases`.

Where cases.json has that release's PTX, the verdict must be the listed one. Releases from 3.9 on have neither
fault, so there all must be clean. Exits 1 on any difference.
"""

import sys

import triton

import unrace
from tests.programs.case_sources import agrees, call_of, cases


def main() -> int:
    is_repaired = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9)
    chosen = {
        name: case for name, case in cases().items() if is_repaired or case["triton"] == triton.__version__
    }
    wrong = 0
    for name, case in chosen.items():
        kernel, grid, args, meta = call_of(case)
        (result,) = unrace.check(kernel, grid, *args, **meta)
        is_right = agrees({"expect": "clean"} if is_repaired else case, result)
        wrong += not is_right
        print(f"{name:32} {result.verdict:10} {'' if is_right else 'WRONG'}", flush=True)
    print(f"Triton {triton.__version__}: {len(chosen) - wrong} of {len(chosen)} as expected")
    return int(wrong > 0 or not chosen)


if __name__ == "__main__":
    sys.exit(main())
