"""Divergence, calls, memory that carries values, and grids."""

import struct

import pytest

from tests.checker.support import check, codes, errors, line_of
from unrace.model.launch import Buffer

EXCHANGE = "st.shared.u32 [%own], %t; {} ld.shared.u32 %r1, [%other];"
LOOP = """
ld.param.u32 %r2, [n]; mov.u32 %r3, 0;
LOOP: st.shared.u32 [%own], %r3; bar.sync 0; ld.shared.u32 %r1, [%other];
setp.ne.u32 %p1, %r3, {skipped}; @%p1 bar.sync 0;
add.u32 %r3, %r3, 1; setp.lt.u32 %p2, %r3, %r2; @%p2 bra LOOP;
"""


def test_a_fault_in_one_late_iteration_is_found():
    (finding,) = check(LOOP.format(skipped=700), args={"n": 1061}).findings
    assert finding.code == "read-write-race"
    assert "iteration 701" in finding.accesses[1].detail
    assert check(LOOP.format(skipped=1061), args={"n": 1061}).verdict == "clean"


def test_a_fault_in_the_last_cta_of_a_million_is_found():
    result = check(EXCHANGE.format("setp.ne.u32 %p1, %cta, 999999; @%p1 bar.sync 0;"), ctas=1_000_000)
    assert result.errors[0].accesses[0].ctas == (999_999,)
    assert result.coverage.ctas_covered == 1_000_000


def test_a_grid_that_the_slice_ignores_is_one_class():
    coverage = check(EXCHANGE.format("bar.sync 0;"), ctas=2**31 - 1).coverage
    assert (coverage.classes, coverage.ctas_covered) == (1, 2**31 - 1)


def test_addresses_that_vary_by_thread_and_cta_are_sorted_into_classes():
    body = (
        "add.u32 %r1, %t, %cta; and.b32 %r1, %r1, 63; mad.lo.u32 %r1, %r1, 4, %tile; st.shared.u32 [%r1], %t;"
    )
    result = check(body, ctas=10_000)
    assert result.verdict == "clean"
    assert result.coverage.ctas_covered == 10_000


@pytest.mark.parametrize(("count", "ctas"), [(40, ()), (7, (7,))])
def test_a_warp_wide_search_is_done_for_every_cta_at_once(count, ctas):
    search = f"""and.b32 %r2, %t, 31; setp.lt.u32 %p1, %r2, %cta; vote.sync.ballot.b32 %r3, %p1, -1;
    popc.b32 %r4, %r3; add.u32 %r5, %r4, %r2; shfl.sync.idx.b32 %r6, %r5, 3, 31, -1;
    setp.ne.u32 %p2, %r6, {count + 3}; @%p2 bar.sync 0;"""
    result = check(EXCHANGE.format(search), ctas=500, threads=128)
    assert tuple(cta for finding in result.errors for cta in finding.accesses[0].ctas) == ctas
    assert result.coverage.classes == 1 + len(ctas)


def test_one_barrier_can_be_reached_from_different_instructions_by_parts_of_a_warp():
    sides = "and.b32 %r2, %t, 1; setp.eq.u32 %p1, %r2, 0; @%p1 bra EVEN; {0} bra DONE; EVEN: {0} DONE:"
    assert check(EXCHANGE.format(sides.format("barrier.sync 0;"))).verdict == "clean"
    assert errors(check(EXCHANGE.format(sides.format("bar.warp.sync -1;")))) == {"read-write-race"}


def test_a_warp_barrier_orders_only_the_lanes_in_its_mask():
    body = """and.b32 %r2, %t, 16; shl.b32 %r3, 0xffff, %r2; xor.b32 %r4, %own, {};
    st.shared.u32 [%own], %t; bar.warp.sync %r3; ld.shared.u32 %r1, [%r4];"""
    assert check(body.format(4)).verdict == "clean"
    assert errors(check(body.format(64))) == {"read-write-race"}


def test_lanes_leave_a_loop_at_different_times():
    body = """mov.u32 %r2, 0; LOOP: add.u32 %r2, %r2, 4; shl.b32 %r3, %t, 2; setp.le.u32 %p1, %r2, %r3;
    @%p1 bra LOOP;
    add.u32 %r2, %r2, %tile; st.shared.u32 [%r2], %t;"""
    assert not check(body).findings


def test_exited_threads_release_only_a_barrier_with_no_count():
    body = "setp.ge.u32 %p1, %t, 32; @%p1 ret; bar.sync {};"
    assert check(body.format("1")).verdict == "clean"
    assert errors(check(body.format("1, 64"))) == {"hang"}


def test_a_warp_may_arrive_twice_in_one_round():
    assert check("bar.arrive 1, 64; bar.sync 1, 64;", threads=32).verdict == "clean"


def test_an_arrival_that_does_not_wait_can_complete_its_own_round():
    body = """setp.eq.u32 %p1, %warp, 1; @%p1 bra OTHER; bar.sync 1, 64; bar.sync 1, 64; ret;
    OTHER: bar.arrive 1, 64; bar.sync 1, 64;"""
    assert errors(check(body)) == {"mixed-barrier-rounds"}


def test_a_reducing_barrier_gives_its_result():
    vote = "setp.lt.u32 %p1, %t, 5; bar.red.popc.u32 %r2, 1, %p1; setp.eq.u32 %p2, %r2, {};"
    assert check(vote.format(5) + EXCHANGE.format("@%p2 bar.sync 0;")).verdict == "clean"
    assert check(vote.format(6) + EXCHANGE.format("@%p2 bar.sync 0;")).verdict == "hazard"


@pytest.mark.parametrize(("step", "verdict"), [("bar.sync 0;", "clean"), ("", "hazard")])
def test_calls_and_generic_addresses_are_followed(step, verdict):
    prelude = f""".func (.param .b32 result) put(.param .b64 place, .param .b32 value) {{
      .reg .b64 %a; .reg .b32 %v; ld.param.u64 %a, [place]; ld.param.u32 %v, [value];
      st.u32 [%a], %v; {step} st.param.b32 [result], 128; ret; }}"""
    body = """cvt.u64.u32 %rd1, %own; cvta.shared.u64 %rd2, %rd1;
    { .param .b64 a; .param .b32 b; .param .b32 c; st.param.b64 [a], %rd2; st.param.b32 [b], %t;
      call.uni (c), put, (a, b); ld.param.b32 %r2, [c]; }
    xor.b32 %r3, %own, %r2; ld.shared.u32 %r1, [%r3];"""
    assert check(body, prelude=prelude).verdict == verdict


def test_a_recursive_call_is_a_gap():
    result = check("call.uni again;", prelude=".func again() { call.uni again; ret; }")
    assert "recursive" in result.gaps[0].reason


@pytest.mark.parametrize(("stored", "verdict"), [("%own", "clean"), ("%other", "hazard")])
def test_an_address_survives_local_memory(stored, verdict):
    body = f""".local .align 4 .b8 stack[16]; mov.u64 %rd1, stack; cvta.local.u64 %rd2, %rd1;
    st.u32 [%rd2+4], {stored}; st.shared.u32 [%own], %t; ld.local.u32 %r2, [%rd1+4];
    ld.shared.u32 %r1, [%r2];"""
    assert check(body).verdict == verdict


@pytest.mark.parametrize(("skipped", "verdict"), [(9, "clean"), (2, "hazard")])
def test_a_trip_count_passes_from_a_buffer_through_shared_memory(skipped, verdict):
    count = """mul.wide.u32 %rd1, %cta, 4; add.u64 %rd1, %rd1, %data; setp.eq.u32 %p5, %t, 0;
    @%p5 ld.global.u32 %r9, [%rd1]; @%p5 st.shared.u32 [bars], %r9; bar.sync 0; ld.shared.u32 %r2, [bars];"""
    body = LOOP.format(skipped=skipped).replace("ld.param.u32 %r2, [n];", count)
    result = check(body, ctas=3, args={0: Buffer(data=struct.pack("3i", 1, 2, 4))})
    assert result.verdict == verdict
    assert result.coverage.classes == 3


def test_a_tile_counter_in_global_memory_hands_out_every_tile():
    body = """setp.eq.u32 %p1, %t, 0;
    LOOP: @%p1 atom.global.add.u32 %r2, [%data], 1; @%p1 st.shared.u32 [bars], %r2; bar.sync 0;
    ld.shared.u32 %r3, [bars]; setp.ne.u32 %p3, %r3, {}; @%p3 bar.sync 0; setp.lt.u32 %p2, %r3, 40;
    @%p2 bra LOOP;"""
    assert check(body.format(99), ctas=4).verdict == "clean"
    assert errors(check(body.format(37), ctas=4)) == {"read-write-race"}


@pytest.mark.parametrize(("order", "verdict"), [("acquire", "clean"), ("relaxed", "hazard")])
def test_a_flag_in_shared_memory_orders_when_it_is_acquired(order, verdict):
    body = f"""setp.eq.u32 %p1, %t, 0; setp.eq.u32 %p2, %t, 32; @%p1 st.shared.u32 [bars], 0; bar.sync 0;
    @%p2 st.shared.u32 [tile], %t; @%p2 st.release.cta.shared.u32 [bars], 1; @!%p1 ret;
    SPIN: ld.{order}.cta.shared.u32 %r2, [bars]; setp.eq.u32 %p3, %r2, 0; @%p3 bra SPIN;
    ld.shared.u32 %r1, [tile];"""
    assert check(body).verdict == verdict
    assert errors(check(body.replace("[bars], 1", "[bars], 0"))) == {"hang"}


def test_a_peek_may_say_no():
    setup = """setp.eq.u32 %p1, %t, 0; @%p1 mbarrier.init.shared.b64 [bars], 64; bar.sync 0;
    st.shared.u32 [%own], %t;
    mbarrier.arrive.shared.b64 _, [bars]; mbarrier.try_wait.parity.shared.b64 %p2, [bars], 0;"""
    spin = "@%p2 bra GO; SPIN: mbarrier.try_wait.parity.shared.b64 %p3, [bars], 0; @!%p3 bra SPIN; GO:"
    read = "ld.shared.u32 %r1, [%other];"
    assert check(setup + spin + read).verdict == "clean"
    assert errors(check(setup + read)) == {"read-write-race"}
    assert check(setup + "@%p2 " + read).verdict == "incomplete"


def test_an_overwritten_mbarrier_is_reported():
    body = (
        "mbarrier.init.shared.b64 [bars], 1; st.shared.u32 [bars+4], 0; mbarrier.arrive.shared.b64 _, [bars];"
    )
    assert codes(check(body, threads=1)) == {"mbarrier-misuse"}


def test_a_relaxed_cluster_barrier_inside_one_cta_is_a_warning():
    result = check(EXCHANGE.format("barrier.cluster.arrive.relaxed; barrier.cluster.wait;"))
    assert [(f.code, f.severity) for f in result.findings] == [("read-write-race", "warning")]


@pytest.mark.parametrize(
    ("between", "severities"),
    [
        ("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;", []),
        ("barrier.cluster.arrive.relaxed; barrier.cluster.wait;", ["warning"]),
        ("", ["error"]),
    ],
)
def test_an_init_that_only_a_relaxed_cluster_barrier_follows_is_a_warning(between, severities):
    body = f"""barrier.cluster.arrive.relaxed; barrier.cluster.wait;
    setp.eq.u32 %p1, %t, 0; @%p1 mbarrier.init.shared.b64 [bars], 64; {between}
    mbarrier.arrive.shared.b64 _, [bars];"""
    assert [f.severity for f in check(body).findings if f.code == "mbarrier-misuse"] == severities


def test_a_hang_names_the_line_and_what_is_missing():
    body = "setp.lt.u32 %p1, %t, 32; @%p1 bra A;\nbar.sync 1, 64; ret;\nA: bar.sync 2, 64;"
    (hang,) = check(body).findings
    assert {access.line for access in hang.accesses} == {line_of(f"bar.sync {id}", body) for id in (1, 2)}
    assert {(wait.waiter, wait.missing, wait.awaited) for wait in hang.waits} == {
        ("warp 0 of CTA 0", "32 of 64 threads never came", ("warp 1 of CTA 0",)),
        ("warp 1 of CTA 0", "32 of 64 threads never came", ("warp 0 of CTA 0",)),
    }
