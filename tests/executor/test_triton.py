"""Triton's own code for each generation of tensor core, against torch."""

import json

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import unrace
from benchmarks.execution import kernels
from benchmarks.execution.launching import prepared
from tests.executor.running import bound
from unrace.executor import execute


@pytest.mark.parametrize("target", ["sm80-triton3.9.0", "sm90-triton3.6.0", "sm100-triton3.9.0"])
def test_a_matmul_with_a_ragged_k_is_exact_on_small_integers(root, target):
    cases = root / "tests" / "cases"
    case = next(each for each in json.loads((cases / "cases.json").read_text()) if target in each["file"])
    ptx, k = (cases / case["file"]).read_text(), 208 if "3.9" in target else 200
    columns = 8192 // int(case["grid"].split(",")[1])
    a, b = (np.random.default_rng(0).integers(-2, 3, shape).astype("f2") for shape in ((256, k), (k, 256)))
    threads = int(ptx.partition(".reqntid")[2].split()[0].rstrip(","))
    launch, memory, (*_, c) = bound(
        ptx,
        a,
        b,
        np.zeros((256, 256), "f2"),
        256,
        k,
        ctas=(2, 256 // columns, 1),
        threads=threads,
        smem=case["smem"],
    )
    execute(launch, memory)
    assert (c == a.astype("f") @ b.astype("f")).all()


@pytest.mark.parametrize(
    ("arch", "make"),
    [
        ("sm_80", lambda: kernels.softmax(5, 777)),
        ("sm_90", lambda: kernels.attention(2, 128, 32, (64, 32))),
        ("sm_100", lambda: kernels.attention(2, 128, 32, (64, 32))),
    ],
    ids=["softmax", "attention-wgmma", "attention-tcgen05"],
)
def test_a_tutorial_kernel_matches_torch(arch, make):
    case = make()
    execute(*prepared(*case[:4], arch))
    assert kernels.error_of(case) <= case.tolerance


@triton.jit
def scaled_product(a, b, a_scales, b_scales, out):
    rows, blocks = tl.arange(0, 128)[:, None], tl.arange(0, 4)[None, :]
    left = tl.make_tensor_descriptor(a, [100, 128], [128, 1], [128, 128]).load([0, 0])
    right = tl.load(b + rows * 64 + tl.arange(0, 64)[None, :])
    scales = tl.load(a_scales + rows * 4 + blocks), tl.load(b_scales + rows * 4 + blocks)
    total = tl.dot_scaled(left, scales[0], "e4m3", right.T, scales[1], "e2m1")
    tl.make_tensor_descriptor(out, [120, 128], [128, 1], [128, 128]).atomic_add([0, 0], total)


@pytest.mark.parametrize("arch", ["sm_100", "sm_120"])
def test_block_scales_and_tensor_maps_made_on_the_device(arch):
    torch.manual_seed(0)
    a, b = (
        torch.randint(-4, 5, (100, 128)).to(torch.float8_e4m3fn),
        torch.randint(256, (128, 64), dtype=torch.uint8),
    )
    scales, out = torch.randint(126, 129, (2, 128, 4), dtype=torch.uint8), torch.ones(120, 128)
    execute(*prepared(scaled_product, (1,), (a, b, scales[0].clone(), scales[1].clone(), out), {}, arch))
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    right = torch.cat([values, -values])[torch.stack([b & 15, b >> 4], 2).flatten(1).long()]
    factors = torch.exp2(scales - 127.0).repeat_interleave(32, 2)
    assert torch.equal(out[:100], 1 + (a.float() * factors[0, :100]) @ (right * factors[1]).T)
    assert (out[100:] == 1).all()


@triton.jit
def product_through_descriptors(a, b, out, k):
    left = tl.make_tensor_descriptor(a, [32, k], [k, 1], [32, 32])
    right = tl.make_tensor_descriptor(b, [k, 32], [32, 1], [32, 32])
    total = tl.zeros((32, 32), tl.float32)
    for step in range(tl.cdiv(k, 32)):
        total = tl.dot(left.load([0, 32 * step]), right.load([32 * step, 0]), total)
    tl.make_tensor_descriptor(out, [32, 32], [32, 1], [32, 32]).store([0, 0], total)


def test_a_map_made_on_the_device_is_known_though_its_zeros_come_from_a_loop_counter():
    tensors = torch.ones(32, 128).half(), torch.ones(128, 32).half(), torch.zeros(32, 32)
    launch, memory = prepared(product_through_descriptors, (1,), (*tensors, 128), {"num_stages": 4}, "sm_100")
    execute(launch, memory)
    assert (unrace.check(launch).verdict, tensors[2].unique().tolist()) == ("clean", [128])
