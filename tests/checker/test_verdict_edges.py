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


def unless_equal(register, value):
    """A race, where the register does not hold the value."""
    return f"setp.ne.u32 %p8, {register}, {value}; @%p8 st.shared.u32 [tile+4096], %t;"


@pytest.mark.parametrize(
    ("body", "value"),
    [
        ("setp.lt.u32 %p1, %t, 64; bar.red.and.pred %p2, 0, %p1; selp.u32 %r1, 1, 0, %p2;", 1),
        ("setp.lt.u32 %p1, %t, 63; bar.red.and.pred %p2, 0, %p1; selp.u32 %r1, 1, 0, %p2;", 0),
        ("cvta.shared.u64 %rd1, tile; isspacep.shared %p2, %rd1; selp.u32 %r1, 1, 0, %p2;", 1),
        ("isspacep.shared %p2, %out; selp.u32 %r1, 1, 0, %p2;", 0),
        ("mov.u32 %r2, 0x01020304; prmt.b32 %r1, %r2, %t, 0x0123;", 0x04030201),
    ],
)
def test_a_value_that_steers_the_run_is_computed(body, value):
    assert is_silent(check(f"{body} {unless_equal('%r1', value)}"))
    assert check(f"{body} {unless_equal('%r1', value ^ 1)}").verdict == "hazard"


def test_a_shared_counter_wraps_at_its_limit():
    body = f"""{FIRST} @%p1 st.shared.u32 [bars], 0; bar.sync 0; @%p1 atom.shared.dec.u32 %r2, [bars], 5;
    bar.sync 0; ld.shared.u32 %r1, [bars];"""
    assert check(body + unless_equal("%r1", 5)).verdict == "clean"
    assert check(body + unless_equal("%r1", 4)).verdict == "hazard"


def test_a_vote_on_unknown_data_is_unknown():
    body = """mad.wide.u32 %rd1, %t, 4, %data; ld.global.u32 %r2, [%rd1]; setp.eq.u32 %p1, %r2, 0;
    vote.sync.any.pred %p2, %p1, -1; @%p2 bar.sync 0; bar.sync 1;"""
    assert check(body).verdict == "incomplete"


def test_a_warp_barrier_stops_waiting_for_lanes_that_exit():
    body = """setp.lt.u32 %p1, %t, 16; @%p1 bra STAY; bar.warp.sync 0xffff0000; ret;
    STAY: st.shared.u32 [%own], %t; {} xor.b32 %r2, %own, 4; ld.shared.u32 %r1, [%r2];"""
    assert check(body.format("bar.warp.sync 0xffffffff;"), threads=32).verdict == "clean"
    assert check(body.format(""), threads=32).verdict == "hazard"


def test_a_wait_takes_the_phase_from_the_state_of_an_arrival():
    meet = (
        "mbarrier.arrive.shared.b64 %rd{0}, [bars]; W{0}: mbarrier.try_wait.shared.b64 %p2, [bars], %rd{1};"
    )
    meet += "@!%p2 bra W{0};"
    start = f"{FIRST} @%p1 mbarrier.init.shared.b64 [bars], 64; bar.sync 0; {meet.format(1, 1)}"
    exchange = "st.shared.u32 [%own], %t; {} ld.shared.u32 %r1, [%other];"
    assert is_silent(check(start + exchange.format(meet.format(2, 2))))
    assert check(start + exchange.format(meet.format(2, 1))).verdict != "clean"


def test_a_copy_between_ctas_reads_its_source_until_it_lands():
    body = """mbarrier.init.shared.b64 [bars], 1; mbarrier.arrive.expect_tx.shared.b64 _, [bars], 16;
    st.shared.v4.u32 [tile], {{1, 2, 3, 4}}; fence.proxy.async; barrier.cluster.arrive; barrier.cluster.wait;
    xor.b32 %r2, %cta, 1; mapa.shared::cluster.u32 %r3, %tile, %r2;
    mov.u32 %r4, bars; mapa.shared::cluster.u32 %r4, %r4, %r2;
    cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%r3+64], [tile], 16, [%r4];
    st.shared.u32 [tile+{}], 5; W: mbarrier.try_wait.parity.shared.b64 %p2, [bars], 0; @!%p2 bra W;
    barrier.cluster.arrive; barrier.cluster.wait;"""
    pair = {"threads": 1, "ctas": 2, "cluster": (2, 1, 1)}
    assert is_silent(check(body.format(16), **pair))
    assert check(body.format(12), **pair).verdict == "hazard"


@pytest.mark.parametrize(("arrival", "count"), [("arrive.noinc", 2), ("arrive", 1)])
def test_an_arrival_after_copies_is_counted_only_with_noinc(arrival, count):
    body = f"""mbarrier.init.shared.b64 [bars], {{}}; cp.async.ca.shared.global [tile], [%data], 4;
    cp.async.mbarrier.{arrival}.shared.b64 [bars]; mbarrier.arrive.shared.b64 _, [bars];
    W: mbarrier.try_wait.parity.shared.b64 %p2, [bars], 0; @!%p2 bra W; ld.shared.u32 %r1, [tile];"""
    assert is_silent(check(body.format(count), threads=1))
    assert check(body.format(count + 1), threads=1).verdict == "hazard"


@pytest.mark.parametrize(("ignores", "verdict"), [("eq", "clean"), ("ne", "hazard")])
def test_a_copy_that_ignores_its_source_does_not_read_it(ignores, verdict):
    body = f"""{FIRST} @%p1 st.global.u32 [%out], 7; setp.eq.u32 %p2, %t, 32; setp.{ignores}.u32 %p3, %t, 32;
    @%p2 cp.async.ca.shared.global [tile], [%out], 4, %p3; cp.async.wait_all;"""
    assert check(body).verdict == verdict


def test_a_matrix_load_reads_its_rows():
    body = """mad.lo.u32 %r2, %t, 16, %tile; st.shared.v4.u32 [%r2], {{%t, %t, %t, %t}}; {}
    xor.b32 %r3, %r2, 512; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{%r1}}, [%r3];
    mad.wide.u32 %rd1, %t, 4, %out; st.global.u32 [%rd1], %r1;"""
    assert is_silent(check(body.format("bar.sync 0;")))
    assert check(body.format("")).verdict == "hazard"


@pytest.mark.parametrize(
    ("column", "row", "meet"), [(8, 0, False), (0, 2, False), (4, 0, True), (0, 1, True)]
)
def test_tiles_of_two_ctas_race_only_where_their_boxes_meet(column, row, meet):
    """Each CTA stores a box of 8 by 2 by 1 elements; the second CTA's is moved."""
    fill = "".join(f"st.shared.v4.u32 [tile+{at}], {{%cta, %cta, %cta, %cta}};" for at in range(0, 64, 16))
    body = f"""{fill} fence.proxy.async; mad.lo.u32 %r2, %cta, {column}, 8; mul.lo.u32 %r3, %cta, {row};
    cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%out, {{%r2, %r3, 1}}], [tile];
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    rows = TensorMap(32, box=(8, 2, 1), shape=(32, 8, 2), strides_bytes=(128, 1024), buffer=Buffer("rows"))
    assert is_silent(check(body, threads=1, ctas=2, args={1: rows})) != meet


def test_a_generic_address_that_data_picks_may_lie_in_shared_memory():
    body = """ld.global.u32 %r2, [%data]; cvta.shared.u64 %rd1, tile; mad.wide.u32 %rd2, %r2, 4, %rd1;
    st.u32 [%rd2], %t;"""
    assert check(body).verdict != "clean"


def test_a_load_of_tensor_memory_is_not_finished_by_the_next_instruction():
    body = """setp.eq.u32 %p1, %warp, 0; setp.eq.u32 %p2, %warp, 4;
    @%p1 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [bars], 32; bar.sync 0;
    ld.shared.u32 %r1, [bars]; @%p1 tcgen05.st.sync.aligned.32x32b.x1.b32 [%r1], {{%t}};
    tcgen05.wait::st.sync.aligned; bar.sync 0; @%p2 tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%r2}}, [%r1]; {}
    bar.sync 0; @%p1 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r1, 32;"""
    options = {"threads": 160, "target": "sm_100a"}
    assert check(body.format("tcgen05.wait::ld.sync.aligned;"), **options).verdict == "clean"
    assert check(body.format("tcgen05.fence::before_thread_sync;"), **options).verdict == "hazard"
