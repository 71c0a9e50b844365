"""Pairs of kernels on either side of one rule, which mutants of the engine showed to be untested."""

import pytest

import unrace
from tests.checker.support import launch_of
from unrace import Buffer, TensorMap

ZEROS = Buffer("flags", size_bytes=64, data=bytes(64))
FIRST = "setp.eq.u32 %p1, %t, 0;"
FROM_MEMORY = "ld.global.u64 %rd1, [%data];"


def check(body, **options):
    (result,) = unrace.check(launch_of(body, **options), global_memory="full").results
    return result


def is_silent(result):
    return not (result.findings or result.gaps)


def handoff(publish, take):
    """CTA 0 stores a word and sets a flag; CTA 1 spins on the flag and loads the word."""
    body = f"""setp.eq.u32 %p1, %cta, 1; @%p1 bra SPIN; st.global.u32 [%out], 7; {publish} [%data], 1; ret;
    SPIN: {take} %r1, [%data]; setp.ne.u32 %p2, %r1, 1; @%p2 bra SPIN;
    ld.global.u32 %r2, [%out]; st.global.u32 [%out+4], %r2;"""
    return check(body, threads=1, ctas=2, args={0: ZEROS})


def test_a_flag_of_cta_scope_hands_nothing_to_another_cta():
    assert is_silent(handoff("st.release.gpu.global.u32", "ld.acquire.gpu.global.u32"))
    assert handoff("st.release.cta.global.u32", "ld.acquire.gpu.global.u32").findings
    assert handoff("st.release.gpu.global.u32", "ld.acquire.cta.global.u32").findings


def test_a_fence_before_a_flag_reaches_only_as_far_as_its_scope():
    store, load = "st.relaxed.gpu.global.u32", "ld.acquire.gpu.global.u32"
    assert is_silent(handoff(f"fence.acq_rel.gpu; {store}", load))
    assert handoff(f"fence.acq_rel.cta; {store}", load).findings


def test_a_global_store_through_a_pointer_from_memory_is_not_clean():
    store = "st.global.u32 [%rd1], %cta;"
    assert check(f"{FROM_MEMORY} {store}", threads=1, ctas=2).verdict != "clean"
    assert is_silent(check(f"mad.wide.u32 %rd1, %cta, 4, %out; {store}", threads=1, ctas=2))


@pytest.mark.parametrize(
    ("copy", "args"),
    [
        ("cp.async.bulk.global.shared::cta.bulk_group [%rd2], [tile], 16;", {}),
        (
            "cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%out, {%r3}], [tile];",
            {1: TensorMap(32, box=(4,), shape=(64,), buffer=Buffer("rows"))},
        ),
    ],
)
def test_a_bulk_store_to_a_place_read_from_memory_is_not_clean(copy, args):
    body = f"""st.shared.v4.u32 [tile], {{%cta, %cta, %cta, %cta}}; fence.proxy.async; shl.b32 %r3, %r2, 2;
    mad.wide.u32 %rd2, %r2, 16, %out; {copy} cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    unknown = "mad.wide.u32 %rd1, %cta, 4, %data; ld.global.u32 %r2, [%rd1];"
    assert check(f"{unknown} {body}", threads=1, ctas=2, args=args).verdict != "clean"
    assert is_silent(check(f"mov.u32 %r2, %cta; {body}", threads=1, ctas=2, args=args))


def test_a_flag_that_cannot_be_followed_may_order_two_ctas():
    body = f"""{FROM_MEMORY} setp.eq.u32 %p1, %cta, 1; @%p1 bra SPIN;
    st.global.u32 [%out], 7; st.release.gpu.global.u32 [%rd1], 1; ret;
    SPIN: ld.acquire.gpu.global.u32 %r1, [%rd1]; setp.ne.u32 %p2, %r1, 1; @%p2 bra SPIN;
    st.global.u32 [%out], 8;"""
    assert check(body, threads=1, ctas=2).verdict == "incomplete"


def test_a_global_race_on_a_path_that_may_be_impossible_is_no_error():
    body = """ld.global.u32 %r2, [%data]; setp.gt.s32 %p1, %r2, 0; setp.le.s32 %p2, %r2, 0;
    mad.wide.u32 %rd1, %t, 4, %out; xor.b32 %r3, %t, 32; mad.wide.u32 %rd2, %r3, 4, %out;
    st.global.u32 [%rd1], %t; @%p1 bar.sync 0; @%p2 bar.sync 1; st.global.u32 [%rd2], %t;"""
    assert check(body).verdict != "hazard"
