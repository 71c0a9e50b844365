from pathlib import Path

import pytest

from tests.checker import support
from tests.checker.cuda_files import check_cuda, kernels_in

SOURCE = Path(__file__).with_name("unwritten.cu")


def check(name):
    return check_cuda(SOURCE, name, threads=128 if "warpgroup" in name else 64, args={3: 48})


@pytest.mark.nvcc
@pytest.mark.parametrize("name", kernels_in(SOURCE))
def test_each_kernel_gets_the_verdict_in_its_name(name):
    result = check(name)
    assert result.verdict == name.partition("_")[0], (result.findings, result.gaps)
    assert (
        {finding.code for finding in result.findings} == {"uninitialized-read"}
        if result.errors
        else not result.findings
    )


@pytest.mark.nvcc
def test_the_finding_names_the_read_and_then_the_use():
    (finding,) = check("hazard_passed_on").findings
    assert [access.opcode for access in finding.accesses] == ["ld.shared.f32", "st.global.f32"]
    assert finding.accesses[0].warps == (1,)


@pytest.mark.parametrize(("accumulates", "expected"), [(0, set()), (1, {"uninitialized-read"})])
def test_the_first_product_must_not_add_to_its_accumulator(accumulates, expected):
    shape = 1 << 4 | 2 << 7 | 2 << 10 | 1 << 17 | 8 << 24
    body = f"""setp.eq.u32 %p1, %t, 0; setp.eq.u32 %p2, %warp, 0; @%p1 mbarrier.init.shared.b64 [bars], 1;
    @%p2 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [bars+8], 32; mad.lo.u32 %r2, %t, 32, %tile;
    st.shared.v4.u32 [%r2], {{0, 0, 0, 0}}; st.shared.v4.u32 [%r2+16], {{0, 0, 0, 0}};
    fence.proxy.async; bar.sync 0; ld.shared.u32 %r1, [bars+8]; setp.ne.u32 %p3, {accumulates}, 0;
    cvt.u64.u32 %rd1, %tile; shr.u64 %rd1, %rd1, 4; or.b64 %rd1, %rd1, {1 << 46 | 16 << 32 | 8 << 16};
    @%p1 tcgen05.mma.cta_group::1.kind::tf32 [%r1], %rd1, %rd1, {shape}, %p3;
    @%p1 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [bars];
    SPIN: mbarrier.try_wait.parity.shared.b64 %p9, [bars], 0; @!%p9 bra SPIN;
    tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%r3}}, [%r1]; tcgen05.wait::ld.sync.aligned;
    mul.wide.u32 %rd2, %t, 4; add.u64 %rd2, %rd2, %out; st.global.u32 [%rd2], %r3;
    bar.sync 0; @%p2 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r1, 32;"""
    result = support.check(body, threads=128, target="sm_100a")
    assert (support.codes(result), result.gaps) == (expected, ())
