"""The memory model between CTAs: scopes, fences, locks, counters and residency."""

from pathlib import Path

import pytest

from tests.checker.cuda_files import check_cuda, kernels_in
from tests.checker.support import check, errors
from unrace import Buffer, Launch
from unrace.checker.launch_check import check_launch
from unrace.checker.whole_grid import signalling
from unrace.sources.nvcc import compile_cuda

SOURCE = Path(__file__).with_name("hand_offs.cu")
pytestmark = pytest.mark.nvcc


@pytest.mark.parametrize("name", kernels_in(SOURCE))
def test_each_kernel_gets_the_verdict_in_its_name(name):
    result = check_cuda(SOURCE, name, threads=64, ctas=2)
    assert result.verdict == name.partition("_")[0], (result.findings, result.gaps)
    assert result.errors or not result.findings


@pytest.mark.parametrize(("ctas", "expected"), [(4, set()), (5, {"hang"})])
def test_a_grid_barrier_needs_every_cta_resident(ctas, expected):
    result = check_cuda(SOURCE, "clean_grid_sync", threads=1024, ctas=ctas, sm_count=2)
    assert errors(result) == expected


@pytest.mark.parametrize(("ctas", "expected"), [(8, set()), (9, {"hang"})])
def test_a_cooperative_launch_must_fit(ctas, expected):
    assert errors(check("", threads=1024, ctas=ctas, sm_count=4, cooperative=True)) == expected


@pytest.mark.parametrize(("define", "verdict"), [(["FIXED"], "clean"), ([], "hazard")])
def test_a_status_is_followed_beside_unknown_data(define, verdict):
    ptx = compile_cuda(SOURCE.with_name("look_back.cu"), "sm_90a", define=define)
    result = check_launch(Launch(ptx, grid=(3, 1, 1), block=(64, 1, 1)))
    assert (result.verdict, result.gaps) == (verdict, ())


def test_two_ctas_may_meet_on_each_others_mbarriers():
    body = """mbarrier.init.shared.b64 [bars], 2; barrier.cluster.arrive; barrier.cluster.wait;
    xor.b32 %r1, %cta, 1; mov.u32 %r2, bars; mapa.shared::cluster.u32 %r2, %r2, %r1; mov.u32 %r3, 0;
    ROUND: {} and.b32 %r4, %r3, 1;
    SPIN: mbarrier.try_wait.parity.shared.b64 %p1, [bars], %r4; @!%p1 bra SPIN;
    add.u32 %r3, %r3, 1; setp.lt.u32 %p2, %r3, 4; @%p2 bra ROUND;
    barrier.cluster.arrive; barrier.cluster.wait;"""
    own, peer = "mbarrier.arrive.shared.b64 _, [bars];", "mbarrier.arrive.shared::cluster.b64 _, [%r2];"
    pair = {"threads": 1, "ctas": 2, "cluster": (2, 1, 1)}
    assert not check(body.format(own + peer), **pair).findings
    assert "early-phase" in errors(check(body.format(peer + own), **pair))


def test_a_lane_may_overtake_its_neighbour_at_a_lock():
    body = """setp.eq.u32 %p1, %t, 1; @%p1 st.shared.u32 [tile], 7; @%p1 st.release.cta.global.u32 [%data], 0;
    @%p1 ret; SPIN: atom.acquire.cta.global.cas.b32 %r1, [%data], 0, 1; setp.ne.u32 %p2, %r1, 0;
    @%p2 bra SPIN; ld.shared.u32 %r2, [tile]; st.global.u32 [%out], %r2;"""
    assert "read-write-race" in errors(check(body, threads=2))


def test_any_cta_may_draw_any_number():
    body = """atom.global.add.u32 %r1, [%data], 1; setp.eq.u32 %p1, %cta, 1; @%p1 st.global.u32 [%out], 7;
    setp.eq.and.u32 %p2, %r1, 1, !%p1; @%p2 ld.global.u32 %r2, [%out]; @%p2 st.shared.u32 [tile], %r2;"""
    assert errors(check(body, threads=1, ctas=2)) == {"global-race"}


def test_a_read_behind_a_flag_that_stays_down_never_runs():
    body = """setp.eq.u32 %p1, %t, 32; @%p1 st.global.u32 [%out], 7; setp.ne.u32 %p1, %t, 0; @%p1 ret;
    ld.acquire.gpu.global.u32 %r1, [%data]; setp.eq.u32 %p2, %r1, 0; @%p2 ret;
    ld.global.u32 %r2, [%out]; st.shared.u32 [tile], %r2;"""
    assert check(body, args={0: Buffer(data=bytes(4))}).verdict == "clean"
    assert check(body, args={0: Buffer(data=b"\1\0\0\0")}).verdict == "hazard"


@pytest.mark.parametrize("name", ["clean_ticket_lock", "hazard_ticket_lock_with_no_acquire"])
def test_a_crowd_may_wait_at_one_flag(name):
    assert check_cuda(SOURCE, name, threads=1, ctas=40).verdict == name.partition("_")[0]


@pytest.mark.parametrize(("words", "verdict"), [(6400, "clean"), (6399, "incomplete")])
def test_tickets_stay_below_the_number_of_threads(words, verdict):
    args = {2: Buffer(size_bytes=4 * words)}
    assert check_cuda(SOURCE, "clean_compaction", threads=64, ctas=100, args=args).verdict == verdict


def test_too_many_ctas_that_signal_are_given_up_at_once(monkeypatch):
    monkeypatch.setattr(signalling, "MAX_STEPS", 1000)
    gaps = check_cuda(SOURCE, "clean_ticket_lock", threads=1, ctas=100).gaps
    assert any("too many to run together" in gap.reason for gap in gaps)


@pytest.mark.parametrize(("scope", "expected"), [("cluster", []), ("cta", ["mbarrier-of-narrow-scope"])])
def test_global_data_needs_an_mbarrier_of_cluster_scope(scope, expected):
    body = f"""mbarrier.init.shared.b64 [bars], 1; barrier.cluster.arrive; barrier.cluster.wait;
    setp.eq.u32 %p1, %cta, 0; @%p1 bra SPIN; mov.u32 %r2, bars; mapa.shared::cluster.u32 %r2, %r2, 0;
    st.global.u32 [%out], 7; mbarrier.arrive.release.{scope}.shared::cluster.b64 _, [%r2]; bra DONE;
    SPIN: mbarrier.try_wait.parity.acquire.cluster.shared.b64 %p2, [bars], 0; @!%p2 bra SPIN;
    ld.global.u32 %r1, [%out]; st.shared.u32 [tile], %r1;
    DONE: barrier.cluster.arrive; barrier.cluster.wait;"""
    result = check(body, threads=1, ctas=2, cluster=(2, 1, 1))
    assert [finding.tolerance for finding in result.findings] == expected


@pytest.mark.parametrize(("order", "verdict"), [("acquire", "clean"), ("relaxed", "incomplete")])
def test_only_an_acquired_flag_promises_what_another_holds(order, verdict):
    body = f"""setp.eq.u32 %p1, %cta, 0; @!%p1 bra SPIN;
    st.relaxed.gpu.global.u32 [%data], 1; st.release.gpu.global.u32 [%data+4], 1;
    st.global.u32 [%out], 1; ret;
    SPIN: ld.{order}.gpu.global.u32 %r1, [%data+4]; setp.eq.u32 %p2, %r1, 0; @%p2 bra SPIN;
    ld.relaxed.gpu.global.u32 %r1, [%data]; setp.eq.u32 %p2, %r1, 0; @%p2 st.global.u32 [%out], 2;"""
    assert check(body, threads=1, ctas=2).verdict == verdict


@pytest.mark.parametrize("counts_tiles", [False, True])
@pytest.mark.parametrize(("shift", "verdict"), [(0, "clean"), (1, "hazard")])
def test_stolen_tiles_are_compared_between_clusters(counts_tiles, shift, verdict):
    count = "atom.global.add.u32 %r9, [%data], 1; setp.eq.u32 %p3, %r9, 99; @%p3 st.global.u32 [%data+4], 0;"
    body = f""".reg .b128 %answer; mbarrier.init.shared.b64 [bars], 1; mov.u32 %r1, %cta; mov.u32 %r2, 0;
    TILE: mad.wide.u32 %rd1, %r1, 4, %out; st.global.u32 [%rd1], %cta; {count * counts_tiles}
    fence.proxy.async; mbarrier.arrive.expect_tx.shared.b64 _, [bars], 16;
    clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [tile], [bars];
    SPIN: mbarrier.try_wait.parity.shared.b64 %p1, [bars], %r2; @!%p1 bra SPIN; xor.b32 %r2, %r2, 1;
    ld.shared.b128 %answer, [tile]; clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 %p2, %answer;
    @!%p2 ret; clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %r1, %answer;
    sub.u32 %r1, %r1, {shift}; bra TILE;"""
    result = check(body, threads=1, ctas=6, target="sm_100a")
    assert (result.verdict, result.gaps) == (verdict, ())


@pytest.mark.parametrize(("first", "verdict"), [("{1}", "clean"), ("{0, 1}", "hazard")])
def test_an_initialiser_may_leave_out_its_zeros(first, verdict):
    body = """SPIN: atom.acquire.gpu.global.exch.b32 %r1, [permit], 0; setp.ne.u32 %p1, %r1, 1; @%p1 bra SPIN;
    st.global.u32 [%out], %cta; st.release.gpu.global.u32 [permit], 1;"""
    assert (
        check(body, prelude=f".global .align 4 .b8 permit[4] = {first};", threads=1, ctas=2).verdict
        == verdict
    )


def test_data_that_is_loaded_into_a_wide_register_leaves_room_for_a_status():
    body = """setp.eq.u32 %p1, %cta, 0; @!%p1 bra SPIN;
    ld.global.u32 %rd1, [%out]; or.b64 %rd1, %rd1, 0x100000000; st.volatile.global.u64 [%data], %rd1; ret;
    SPIN: ld.volatile.global.u64 %rd1, [%data]; shr.u64 %rd1, %rd1, 32;
    setp.eq.u64 %p2, %rd1, 0; @%p2 bra SPIN;"""
    assert check(body, threads=1, ctas=2).verdict == "clean"


@pytest.mark.parametrize(("fence", "verdict"), [("@%p1 membar.gl;", "clean"), ("", "hazard")])
def test_one_thread_may_poll_a_volatile_flag_for_its_cta(fence, verdict):
    body = f"""setp.eq.u32 %p1, %t, 0; setp.eq.u32 %p2, %cta, 0; @!%p2 bra SPIN;
    @%p1 st.global.u32 [%out], 1; membar.gl; @%p1 st.volatile.global.u32 [%data], 1; ret;
    SPIN: bar.sync 0; @%p1 ld.volatile.global.u32 %r1, [%data]; @%p1 st.shared.u32 [tile], %r1; {fence}
    bar.sync 0; ld.shared.u32 %r2, [tile]; setp.eq.u32 %p3, %r2, 0; @%p3 bra SPIN;
    ld.global.u32 %r3, [%out];"""
    assert check(body, ctas=2).verdict == verdict


def test_a_flag_that_is_not_acquired_leaves_its_warning_and_no_doubt():
    body = """setp.eq.u32 %p1, %cta, 0; @!%p1 bra SPIN;
    st.volatile.global.u32 [%data], 1; membar.gl; atom.global.exch.b32 %r1, [%data+4], 1; ret;
    SPIN: atom.global.exch.b32 %r1, [%data+4], 0; setp.eq.u32 %p2, %r1, 0; @%p2 bra SPIN;
    ld.volatile.global.u32 %r2, [%data]; atom.global.exch.b32 %r3, [%data+4], %r2;"""
    result = check(body, threads=1, ctas=2)
    assert (result.verdict, [each.tolerance for each in result.findings]) == ("clean", ["flag-not-acquired"])
