"""Saves what torch draws from a seed, or compares it with what was saved.

python benchmarks/programs/seeded_draws.py card.pt                        # on an H100 or H200
unrace run --arch sm_90 benchmarks/programs/seeded_draws.py card.pt       # anywhere
"""

import sys
from pathlib import Path

import torch

FLOATS = torch.float32, torch.float16, torch.bfloat16, torch.float64
RANGES = (0, 2), (-100, 100), (0, (1 << 28) - 1), (0, 1 << 28), (-(1 << 31), (1 << 31) - 1)


def draws():
    torch.manual_seed(42 << 32 | 7)
    for size in ((), (0,), (3, 5), (1000,), (1300, 1000)):
        for dtype in FLOATS:
            options = {"dtype": dtype, "device": "cuda"}
            yield f"randn {size} {dtype}", torch.randn(size, **options)
            yield f"rand {size} {dtype}", torch.rand(size, **options)
            yield f"uniform_ {size} {dtype}", torch.empty(size, **options).uniform_(-0.3, 7.1)
            yield f"normal_ {size} {dtype}", torch.empty(size, **options).normal_(2, 0.02)
        for ends in RANGES:
            for dtype in (torch.int32, torch.int64):
                yield f"randint {size} {ends} {dtype}", torch.randint(*ends, size, dtype=dtype, device="cuda")
    matrix = torch.zeros(40, 30, device="cuda")
    yield "transposed", torch.randn_like(matrix.T)
    yield "with gaps", matrix[::2, 1::3].T.uniform_().clone()
    yield "normal", torch.normal(1.0, 3.0, (50,), device="cuda")
    yield "randint_like", torch.randint_like(matrix, 3, 9)
    yield "random_", torch.empty(99, dtype=torch.int8, device="cuda").random_(-5, 77)
    yield "wide", torch.randint(-(1 << 62), 1 << 62, (9,), device="cuda")
    yield "offset", torch.cuda.get_rng_state().view(torch.int64)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    drawn = {name: each.cpu().flatten()[:: 1 + each.numel() // 1400].clone() for name, each in draws()}
    if not path.exists():
        torch.save(drawn, path)
    for name, theirs in torch.load(path).items():
        if differing := int((drawn[name] != theirs).sum()):
            most = (drawn[name].double() - theirs.double()).abs().max()
            print(f"{name}: {differing} of {len(theirs)} differ, by at most {most:.2g}")
