"""A repair is made for one size, and then checked at others."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import unrace
from tests.checker.support import launch_of
from unrace.card.replay.assembling import assemble

BELOW_N = "ld.param.u32 %r9, [n]; setp.ge.u32 %p1, %t, %r9;"
SWAP = "\nst.shared.u32 [%own], %t; xor.b32 %r2, %own, {};\nld.shared.u32 %r1, [%r2];\n"
FILL = "st.shared.u32 [%own], 0; bar.sync 0;"
OUTPUT = "bar.sync 0; mad.wide.u32 %rd1, %t, 4, %out; st.global.u32 [%rd1], %r1;"


def sized(body, n):
    return launch_of(body, threads=128, args={2: n})


def verdicts(fix, launch, sizes):
    return {unrace.check(replace(launch, ptx=fix.ptx, args={2: n})).results[0].verdict for n in sizes}


@settings(max_examples=10)
@given(st.integers(2, 128), st.sampled_from([4, 128]))
def test_a_barrier_under_a_bound_on_the_thread_is_reached_by_all(n, distance):
    launch = sized(f"{FILL} {BELOW_N} @%p1 bra DONE; {SWAP.format(distance)} DONE: {OUTPUT}", n)
    fix = unrace.fix(launch)

    if fix.changes:
        assert re.search(r"bra (unrace_join_\d+);.*\1:\s+bar.sync 0;\s+@%p1 bra DONE;", fix.ptx, re.DOTALL)
        assert verdicts(fix, launch, (1, 16, 33, 100, 128)) == {"clean"}
    assert bool(fix.changes) == (distance == 4 or n > 32)


def test_the_taken_side_of_an_if_and_else_is_interrupted_too():
    body = f"""{FILL} {BELOW_N} @!%p1 bra THEN; bra.uni ELSE; THEN: {SWAP.format(4)} bra.uni DONE;
    ELSE: mov.u32 %r1, 0; DONE: {OUTPUT}"""
    launch = sized(body, 16)
    fix = unrace.fix(launch)

    assert verdicts(fix, launch, (1, 16, 33, 128)) == {"clean"}
    assert assemble(fix.ptx, "kernel", "sm_90a")


def test_a_loop_whose_trips_differ_between_threads_gets_no_barrier():
    """At this size every thread makes one trip, so a barrier would pass the check."""
    body = f"""{FILL} ld.param.u32 %r9, [n]; mov.u32 %r8, %t;
    LOOP: {SWAP.format(128)} add.u32 %r8, %r8, 128; setp.lt.u32 %p1, %r8, %r9; @%p1 bra LOOP; {OUTPUT}"""
    fix = unrace.fix(sized(body, 128))
    assert fix.ptx is None and "safe at every size" in fix.reason


def test_threads_that_have_left_do_not_keep_a_barrier_out():
    launch = sized(f"{FILL} {BELOW_N} @%p1 ret; {SWAP.format(128)}", 64)
    fix = unrace.fix(launch)
    assert [change.description for change in fix.changes] == ["insert `bar.sync 0;` before ld.shared"]


def test_a_race_that_only_a_second_trip_has_is_repaired_with_the_first():
    body = f"""ld.param.u32 %r9, [n]; mov.u32 %r8, 0; LOOP: {SWAP.format(128).replace("%t", "%r8")}
    add.u32 %r8, %r8, 1; setp.lt.u32 %p1, %r8, %r9; @%p1 bra LOOP; {OUTPUT}"""
    launch = sized(body, 1)
    fix = unrace.fix(launch)
    assert len(fix.changes) == 2 and verdicts(fix, launch, (1, 2, 5)) == {"clean"}


def test_a_warp_barrier_is_not_enough_where_the_size_picks_the_partner():
    body = """ld.param.u32 %r9, [n]; shl.b32 %r9, %r9, 2; xor.b32 %r2, %own, %r9;
    st.shared.u32 [%own], %t;\nld.shared.u32 %r1, [%r2];"""
    launch = sized(body, 1)
    assert verdicts(unrace.fix(launch), launch, (1, 64)) == {"clean"}


@pytest.mark.parametrize(("guard", "is_repaired"), [("%p2", True), ("%p3", False)])
def test_a_copy_that_some_size_skips_gets_no_wait(guard, is_repaired):
    body = f"""ld.param.u32 %r9, [n]; setp.eq.u32 %p2, %t, 0; setp.gt.and.u32 %p3, %r9, 1000, %p2;
    @%p2 mbarrier.init.shared.b64 [bars], 1; bar.sync 0;
    @{guard} mbarrier.arrive.expect_tx.shared.b64 _, [bars], 512;
    @{guard} cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [%data], 512, [bars];
    ld.shared.u32 %r1, [%own]; {OUTPUT}"""
    assert (unrace.fix(sized(body, 4096)).ptx is not None) == is_repaired
