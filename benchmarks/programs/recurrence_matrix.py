"""Looks for run-to-run differences in 24 configurations of the delta-rule recurrence, at a real size.

An ordinary CUDA program, whose tensors take 13 GB on a GPU.
`unrace run --arch sm_103 benchmarks/programs/recurrence_matrix.py` names the faulty ones with no GPU.
"""

import itertools
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "cases"))
from kernels import recurrence

BATCH, TOKENS, HEADS, WIDTH, REPEATS = 4, 67856, 32, 128, 10
SAMPLES = 1 << 24


def checksum(tensor: torch.Tensor) -> int:
    bits = tensor.view(torch.int16).flatten()
    sampled = bits[:: -(-len(bits) // SAMPLES)].long()
    return (sampled * (torch.arange(len(sampled), device="cuda") % 251 + 1)).sum().item()


def outcomes(block: int, warps: int, stages: int) -> int:
    k, v, w = (
        torch.randn(BATCH, TOKENS, HEADS, WIDTH, device="cuda", dtype=torch.bfloat16) for _ in range(3)
    )
    k, w = torch.nn.functional.normalize(k, dim=-1), w / 20
    gate = -torch.rand(BATCH, TOKENS, HEADS, device="cuda")
    seen = set()
    for _ in range(REPEATS):
        values, states = torch.empty_like(v), k.new_empty(BATCH, -(-TOKENS // 64), HEADS, WIDTH, WIDTH)
        recurrence[WIDTH // block, BATCH * HEADS](
            k, v, w, values, gate, states, TOKENS, HEADS, block, num_warps=warps, num_stages=stages
        )
        seen.add((checksum(values), checksum(states)))
    return len(seen)


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    for config in itertools.product((32, 64), (2, 4, 8), (1, 2, 3, 4)):
        different = outcomes(*config)
        if different > 1:
            print(f"BV, warps, stages = {config}: {different} different results in {REPEATS} runs")
