"""An ordinary test of a Triton kernel, written for a GPU. `pytest --unrace-arch sm_90` needs none."""

import pytest
import torch
import triton
import triton.language as tl


@triton.jit
def softmax(x, out, columns, BLOCK: tl.constexpr):
    at = tl.program_id(0) * columns + tl.arange(0, BLOCK)
    live = tl.arange(0, BLOCK) < columns
    row = tl.load(x + at, live, other=-float("inf"))
    powers = tl.exp(row - tl.max(row))
    tl.store(out + at, powers / tl.sum(powers), live)


@pytest.mark.parametrize("columns", [256, 1000])
def test_softmax(columns):
    x = torch.randn(8, columns, device="cuda")
    out = torch.empty_like(x)
    softmax[(8,)](x, out, columns, BLOCK=triton.next_power_of_2(columns))
    torch.testing.assert_close(out, x.softmax(1))
