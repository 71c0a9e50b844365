"""Small inputs and made-up reports for the tests of everything around the engine."""

from pathlib import Path

from unrace import Access, Coverage, Finding, Gap, Report, Result
from unrace.model.results import Step, Wait

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "cases"
RACY = CASES / "ptx" / "shared-operand-triton3.6.0.ptx"
SOUND = CASES / "ptx" / "shared-operand-triton3.9.0.ptx"
CASE_OPTIONS = ("--grid", "528", "--smem", "24576", "--arg", "3=8")

# Each thread stores to its own word and reads the one `shift` further on: a race unless `shift` is 0.
SHIFT_PTX = """\
.version 8.0
.target sm_90
.address_size 64
.visible .entry shift(.param .u64 out, .param .u32 distance)
.reqntid 64
{
    .reg .b32 %r<9>;
    .reg .b64 %rd<4>;
    .shared .align 4 .b8 tile[512];
    ld.param.u32 %r1, [distance];
    ld.param.u64 %rd1, [out];
    mov.u32 %r2, %tid.x;
    mov.u32 %r3, tile;
    mad.lo.s32 %r4, %r2, 4, %r3;
    st.shared.u32 [%r4], %r2;
    mad.lo.s32 %r5, %r1, 4, %r4;
    ld.shared.u32 %r6, [%r5];
    ret;
}
"""

REVERSE_CU = """\
__device__ __forceinline__ void put(float* tile, int at, float value) {
    tile[at] = value;
}
extern "C" __global__ void __launch_bounds__(64) reverse(float* in, float* out) {
    __shared__ float tile[64];
    put(tile, threadIdx.x, in[threadIdx.x]);
#ifdef FIXED
    __syncthreads();
#endif
    out[threadIdx.x] = tile[63 - threadIdx.x];
}
"""

MARKUP = '<script>document.title="run"</script> [x](y) {0} \x1b[31m &amp;'


def race(file=str(CASES / "kernels.py"), message="the tile is refilled while the tensor core reads it"):
    accesses = (
        Access(
            file, 77, "wgmma.mma_async", "read by warps 4-7, 8192 bytes", 210, (4, 5, 6, 7), (0,), ("warps",)
        ),
        Access(file, 80, "cp.async", "", 260, (0, 1, 2, 3), (0,)),
    )
    timeline = (
        Step("warps 4-7", "wgmma.commit_group", file, 77, 211),
        Step("tensor core", "wgmma.mma_async", file, 77, 210, marks=0),
        Step("warps 0-3", "bar.sync", file, 78, 230),
        Step("warps 0-3", "cp.async", file, 80, 260, marks=1),
    )
    return Finding(
        "operand-overwritten", "race", "error", message, accesses, "add a `bar.sync`", timeline=timeline
    )


def hang(file=str(CASES / "kernels.py")):
    waits = (
        Wait("warps 0-3 of CTA 129", "mbarrier full[0]", "9216 bytes never came", ("warp 4 of CTA 128",)),
        Wait("warp 4 of CTA 128", "mbarrier empty[0]", "1 of 2 arrivals never came", ("CTA 129",)),
    )
    return Finding(
        "hang", "hang", "error", "no warp can move", (Access(file, 79, "mbarrier.try_wait"),), waits=waits
    )


def mixed_report():
    """A matrix of configurations with a race and a gap, and a second kernel that hangs."""
    coverage = Coverage(("shared memory",), ("pointers do not alias",), ("races between CTAs",), 528, 528, 1)
    gap = Gap("this address depends on loaded data", str(CASES / "kernels.py"), 36, 99)
    tuned = tuple(
        Result(
            "tuned",
            "sm_90",
            (race(),) if warps == 8 else (),
            (gap,) if (warps, stages) == (16, 3) else (),
            coverage,
            {"BV": 32, "num_warps": warps, "num_stages": stages},
        )
        for warps in (4, 8, 16)
        for stages in (2, 3)
    )
    return Report((*tuned, Result("grouped", "sm_90", (hang(),), coverage=coverage)))


def hostile_report():
    """Markup, link syntax and terminal escapes wherever a user's text can appear."""
    result = Result(
        MARKUP, "sm_90", (race(MARKUP, MARKUP),), (Gap(MARKUP, MARKUP, 1),), config={MARKUP: MARKUP}
    )
    return Report((result,), (MARKUP,), (MARKUP,))
