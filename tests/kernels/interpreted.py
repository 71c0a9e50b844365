"""Prints how far the portable kernels are from their tolerances. Run with TRITON_INTERPRET=1.

The interpreter has no BF16 arithmetic, so FP16 stands in.
"""

import json

import torch
from triton.runtime import interpreter

from benchmarks.kernels.problems import (
    FP8,
    blockscale,
    k_grouped,
    matmul,
    prenorm,
    recurrence,
    relative_error,
)

FP16 = torch.float16
CPU = {"device": "cpu"}
PROBLEMS = {
    "matmul": matmul(130, 67, 70, layout="tn", **CPU),
    "blockscale_shuffled": blockscale(5, 144, 160, FP16, **CPU),
    "blockscale_plain": blockscale(5, 131, 130, FP16, shuffled=False, **CPU),
    "k_grouped_fp8": k_grouped(9, 7, [128, 0, 256], FP8, "d", **CPU),
    "prenorm": prenorm(33, 35, 300, 3, **CPU),
    "recurrence_joined": recurrence(1, [70, 0, 1], 2, 24, 72, FP16, key_heads=1, **CPU),
    "recurrence_v_first": recurrence(
        2, 40, 1, 16, 8, FP16, gates=("g", "gk"), chunk_size=16, v_first=True, **CPU
    ),
}


def allow_loops_over_arguments():
    """Triton 3.6 calls int() on arrays of one element, which NumPy 2.4 refuses."""
    patch = interpreter._patch_lang_tensor

    def patched(tensor, *rest):
        patch(tensor, *rest)
        tensor.__index__ = lambda self: self.handle.data.item()

    interpreter._patch_lang_tensor = patched


def shares_of_tolerance(problem):
    triples = zip(problem(), problem.expected(), problem.tolerances, strict=True)
    return [relative_error(result, expected) / tolerance for result, expected, tolerance in triples]


if __name__ == "__main__":
    allow_loops_over_arguments()
    torch.use_deterministic_algorithms(True)  # New tensors hold NaN.
    print(json.dumps({name: shares_of_tolerance(problem) for name, problem in PROBLEMS.items()}))
