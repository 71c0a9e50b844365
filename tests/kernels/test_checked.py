"""Every configuration that can be selected compiles with no GPU, and the checker finds nothing in it."""

import itertools
from functools import partial
from importlib.util import find_spec

import pytest

torch = pytest.importorskip("torch")

import unrace  # noqa: E402
from benchmarks.kernels.problems import FP8, blockscale, k_grouped, matmul, prenorm, recurrence  # noqa: E402
from tests.kernels import variants  # noqa: E402
from unrace import kernels  # noqa: E402
from unrace.kernels.hopper.gemm import choice  # noqa: E402
from unrace.kernels.hopper.gemm.persistent import Tiling  # noqa: E402

FP16, BF16 = HALVES = torch.float16, torch.bfloat16


def launches_of(make, arch="sm_90", sm_count=2, device="meta"):
    """With few SMs each CTA takes several tiles, and its ring goes round."""
    with kernels.record(arch, sm_count=sm_count) as launches:
        make(device=device)()
    assert launches
    return launches


def assert_clean(launches, **options):
    report = unrace.check(launches, **options)
    assert [(each.verdict, each.findings) for each in report.results] == [("clean", ())] * len(launches), (
        unrace.render(report, "text")
    )


@pytest.mark.nvcc
class TestTuned:
    @pytest.mark.parametrize("variant", variants.ALL, ids=str)
    def test_every_variant(self, variant, monkeypatch):
        variant.force(monkeypatch)
        if find_spec("cuda.bindings") and find_spec("nvidia"):  # NVRTC takes half of nvcc's time.
            monkeypatch.setattr("unrace.binaries.tools.candidates", lambda _: [])
        assert_clean(launches_of(variant.make, sm_count=variant.sm_count, device=variant.absent_device))

    @pytest.mark.parametrize(
        ("m", "n", "ks", "dtype"), [(1408, 1408, [384, 256], BF16), (192, 3072, [128, 256], FP8)]
    )
    def test_multicast_at_the_shapes_that_hang_deepgemm(self, m, n, ks, dtype, monkeypatch):
        monkeypatch.setattr(choice, "choose_grouped", lambda *_: Tiling(128, 2))
        (launch,) = launches_of(partial(k_grouped, m, n, ks, dtype, "d"), sm_count=132)
        assert launch.cluster == (2, 1, 1) and ".multicast::cluster" in launch.ptx
        assert_clean([launch])

    def test_prenorm_in_the_largest_cluster_and_as_a_dependent_launch(self, monkeypatch):
        monkeypatch.setattr("unrace.kernels.prenorm_gemm._uses_pdl", True)
        (launch,) = launches_of(partial(prenorm, 13, 8, 28672), sm_count=132)
        assert launch.cluster == (16, 1, 1) and launch.dependent_launch
        assert_clean([launch])


PORTABLE = {
    "matmul": partial(matmul, 128, 128, 320),
    "k_grouped_bf16": partial(k_grouped, 128, 128, [320]),
    "blockscale": partial(blockscale, 128, 128, 640),
    "k_grouped_fp8": partial(k_grouped, 128, 128, [640], FP8),
    "prenorm": partial(prenorm, 13, 24, 640, 2),
    "recurrence": partial(recurrence, 1, [200, 70], 1),
}
# Argument patterns for which Triton compiles other code.
SPECIALISED = {
    "matmul_odd": partial(matmul, 100, 131, 333, BF16, "tt"),
    "blockscale_plain": partial(blockscale, 77, 131, 600, FP16, False),
    "recurrence_long_keys": partial(
        recurrence, 1, 70, 1, 256, 40, gates=("g", "gk"), chunk_size=32, v_first=True
    ),
    "recurrence_short_keys": partial(recurrence, 1, 200, 1, 64, 64, FP16, gates=(), states=False),
}


class TestPortable:
    @pytest.fixture(autouse=True)
    def _needs_triton(self):
        pytest.importorskip("triton")

    @pytest.mark.parametrize(
        ("name", "arch"),
        [
            pair
            for pair in itertools.product(PORTABLE, ["sm_80", "sm_100", "sm_103"])
            if pair not in [("blockscale", "sm_80"), ("k_grouped_fp8", "sm_80")]
        ],
    )
    def test_is_clean(self, name, arch):
        assert_clean(launches_of(PORTABLE[name], arch, device="cpu"))

    @pytest.mark.parametrize("name", SPECIALISED)
    def test_other_specialisations_are_clean(self, name):
        assert_clean(launches_of(SPECIALISED[name], "sm_103"))

    @pytest.mark.parametrize(
        "make",
        [partial(prenorm, 13, 24, 200), partial(k_grouped, 128, 67, [256])],
        ids=["prenorm", "k_grouped"],
    )
    def test_serves_hopper_where_the_tuned_kernels_do_not(self, make, monkeypatch):
        monkeypatch.setattr("unrace.kernels.prenorm_gemm._uses_pdl", True)
        (launch,) = launches_of(make)
        assert launch.kernel.startswith("portable_")
        assert_clean([launch])

    def test_the_recurrence_keeps_four_warps_and_its_pipeline_on_a_b300(self):
        (launch,) = launches_of(PORTABLE["recurrence"], "sm_103", device="cpu")
        assert (launch.block, launch.config["num_stages"]) == ((128, 1, 1), 2)
        assert "tcgen05.mma" in launch.ptx and "cp.async.cg" in launch.ptx

    @pytest.mark.parametrize("shuffled", [True, False])
    def test_blockscale_has_no_packed_fp32_on_gfx950(self, shuffled):
        (launch,) = launches_of(partial(blockscale, 8192, 512, 4096, shuffled=shuffled), "gfx950")
        assert "v_mfma" in launch.ptx
        assert not any(f"v_pk_{operation}_f32" in launch.ptx for operation in ("fma", "mul", "add"))
        assert_clean([launch])
