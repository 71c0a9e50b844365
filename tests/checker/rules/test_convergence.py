from pathlib import Path

import pytest

from tests.checker.cuda_files import check_cuda, kernels_in
from tests.checker.support import check, codes, errors

SOURCE = Path(__file__).with_name("convergence.cu")
CODES = {"hang", "barrier-misuse", "divergent-warp", "divergent-barrier", "undefined-lane"}
pytestmark = pytest.mark.nvcc


@pytest.mark.parametrize("name", kernels_in(SOURCE))
def test_each_kernel_gets_the_outcome_in_its_name(name):
    result = check_cuda(SOURCE, name, threads=128, ctas=2, args={2: 200})
    outcome = result.verdict if result.verdict != "clean" else "warning" if result.findings else "silent"
    assert outcome == name.partition("_")[0], (result.findings, result.gaps)
    assert {finding.code for finding in result.findings} <= CODES


def test_an_increase_may_not_name_fewer_registers_than_the_bounds_allow():
    assert errors(check_cuda(SOURCE, "grows_to_fewer", threads=384)) == {"register-misuse"}


@pytest.mark.parametrize(("apart", "found"), [("%warp, 4", set()), ("%warp, 1", {"divergent-warp"})])
def test_the_warps_of_a_warpgroup_give_one_descriptor(apart, found):
    body = f"""and.b32 %r1, {apart}; shr.u32 %r2, %tile, 4; mad.lo.u32 %r2, %r1, 64, %r2;
    cvt.u64.u32 %rd1, %r2; or.b64 %rd1, %rd1, 0x1000080000;
    wgmma.mma_async.sync.aligned.m64n8k8.f32.tf32.tf32 {{%f1, %f2, %f3, %f4}}, %rd1, %rd1, 1, 1, 1;
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"""
    assert codes(check(body, threads=256)) == found


@pytest.mark.parametrize("store", ["@%p2 STORE", "@!%p2 bra END; STORE END:"])
@pytest.mark.parametrize(("source", "found"), [(15, set()), (16, {"undefined-lane"})])
def test_an_undefined_lane_may_not_decide_a_store(store, source, found):
    body = f"""setp.ge.u32 %p1, %t, 16; @%p1 ret; ld.global.u32 %r1, [%data];
    shfl.sync.idx.b32 %r2, %r1, {source}, 31, 0xffff; setp.gt.u32 %p2, %r2, 7;
    {store.replace("STORE", "st.shared.u32 [%own], %t;")}"""
    assert codes(check(body, threads=32)) == found


def test_a_warning_does_not_hide_an_error_at_the_same_barrier():
    body = """and.b32 %r1, %t, 63; setp.eq.u32 %p1, %r1, 0; @%p1 bra PAST; mad.lo.u32 %r2, %warp, 32, 64;
    bar.sync 1, %r2; PAST: st.shared.u32 [%own], %t;"""
    assert check(body).verdict == "hazard"
