"""The calls of tests/cases/kernels.py that give the files in cases.json."""

import json
import re
from pathlib import Path

import triton

from tests.cases import kernels
from unrace import TensorSpec

CASES = Path(kernels.__file__).with_name("cases.json")
_NAME = re.compile(r"ptx/([a-z-]+?)(?:-sm(\d+))?(?:-bv(\d+)-w(\d)-s(\d))?-triton([\d.]+)\.ptx")


def cases():
    """Those compiled from source, by name without the Triton release. The installed release's entry wins."""
    named = [
        (found, case) for case in json.loads(CASES.read_text()) if (found := _NAME.fullmatch(case["file"]))
    ]
    named.sort(key=lambda pair: pair[0][6] == triton.__version__)
    return {Path(case["file"]).stem.rpartition("-")[0]: {**case, "triton": found[6]} for found, case in named}


def call_of(case):
    """The kernel, its grid, its arguments and its keywords, `arch` included."""
    name, arch, block, warps, stages, _ = _NAME.fullmatch(case["file"]).groups()
    grid, scalars = tuple(map(int, case["grid"].split(","))), list(case["args"].values())
    meta = {"arch": f"sm_{arch or 90}"}
    if name == "recurrence":
        tokens = (4, *scalars, 32)
        tensors = [TensorSpec((*tokens, 128), "bfloat16") for _ in range(4)]
        tensors += [
            TensorSpec(tokens, "float32"),
            TensorSpec((4, scalars[0] // 64, 32, 128, 128), "bfloat16"),
        ]
        meta |= {"HEADS": 32, "BV": int(block), "num_warps": int(warps), "num_stages": int(stages)}
    elif name == "matmul":
        n, k = scalars
        tensors = [TensorSpec(shape, "float16") for shape in ((grid[0] * 128, k), (k, n), (grid[0] * 128, n))]
        meta |= {"BM": 128, "BN": n // grid[1], "BK": 64, "num_warps": n // grid[1] // 32, "num_stages": 3}
    else:
        tensors = [TensorSpec(shape, "bfloat16") for shape in ((128, 64), (scalars[0] + 1, 64, 64))]
        tensors.append(TensorSpec((grid[0], 128, 64), "float32"))
        meta["num_warps"] = 8
    return getattr(kernels, name.replace("-", "_")), grid, (*tensors, *scalars), meta


def agrees(case, result):
    """Whether `result` has the case's verdict and, for a hazard, one of its pairs of lines."""
    named = [{access.line for access in finding.accesses} for finding in result.errors]
    has_lines = "lines" not in case or any(set(pair) in named for pair in case["lines"])
    return result.verdict == case["expect"] and has_lines
