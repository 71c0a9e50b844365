import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.checker.support import check, errors
from unrace.checker.slicing.loops import CountedLoop
from unrace.ir.ops import Operation

LOAD = """setp.eq.u32 %p1, %t, 0; @%p1 mbarrier.init.shared.b64 [bars], 1; bar.sync 0;
    @%p1 mbarrier.arrive.expect_tx.shared.b64 _, [bars], 256;
    @%p1 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [%data], 256, [bars];"""
TEST = "mbarrier.test_wait.parity.shared.b64 %p2, [bars], 0;"
COUNT = "add.u32 %r1, %r1, 1; setp.lt.u32 %p3, %r1, 3;"
READ = "ld.shared.u32 %r9, [%own];"


@pytest.mark.parametrize(
    ("poll", "is_wait"),
    [
        (f"A: {TEST} @!%p2 bra A;", True),
        (f"A: {TEST} selp.u32 %r2, 1, 0, %p2; nanosleep.u32 9; setp.eq.u32 %p4, %r2, 0; @%p4 bra A;", True),
        (f"A: {TEST} vote.sync.all.pred %p4, %p2, -1; @!%p4 bra A;", True),
        (f"A: {TEST} @%p2 bra B; {TEST} @!%p2 bra A; B:", True),
        (f"A: {TEST} @%p2 bra B; {COUNT} @%p3 bra A; trap; B:", True),
        (f"A: {TEST} @%p2 bra B; {COUNT} @%p3 bra A; B: {TEST} @!%p2 bra B;", True),
        (f"A: {TEST} @%p2 bra B; {COUNT} @%p3 bra A; B:", False),
        (f"A: {TEST} {COUNT} and.pred %p4, %p3, !%p2; @%p4 bra A;", False),
        (f"A: {TEST} @%p2 bra A;", False),
    ],
)
def test_only_a_poll_that_never_gives_up_is_a_wait(poll, is_wait):
    result = check(f"{LOAD} mov.u32 %r1, 0; {poll} {READ}")
    assert (errors(result), result.gaps) == (set() if is_wait else {"unfinished-write"}, ())


def test_a_poll_that_ends_on_either_of_two_barriers_is_not_clean():
    other = "mbarrier.test_wait.parity.shared.b64 %p3, [bars+8], 1;"
    setup = "setp.eq.u32 %p1, %t, 0; @%p1 mbarrier.init.shared.b64 [bars+8], 1;"
    assert check(f"{setup} {LOAD} A: {TEST} @%p2 bra B; {other} @!%p3 bra A; B: {READ}").verdict != "clean"


@pytest.mark.parametrize(
    "loop",
    [
        "A: bra A;",
        "A: bar.sync 0; bra A;",
        "A: setp.lt.u32 %p2, %t, 4096; @%p2 bra A;",
        "setp.eq.u32 %p2, %t, 7; @!%p2 bra B; A: bra A; B:",
    ],
)
def test_a_loop_that_repeats_its_state_is_a_hang(loop):
    assert errors(check(loop)) == {"hang"}


@pytest.mark.parametrize("work", ["", "st.shared.u32 [%own], %r1;"])
@pytest.mark.parametrize(("bound", "found"), [(8, set()), (7, {"hang"})])
def test_a_counter_that_steps_over_its_bound_is_a_hang(work, bound, found):
    loop = f"A: {work} add.u32 %r1, %r1, 2; setp.ne.u32 %p1, %r1, %r2; @%p1 bra A;"
    result = check(f"ld.param.u32 %r2, [n]; mov.u32 %r1, 0; {loop}", args={"n": bound})
    assert (errors(result), result.gaps) == (found, ())


def test_a_long_loop_that_only_counts_is_not_run():
    loop = "A: add.u32 %r1, %r1, 4; setp.ne.u32 %p1, %r1, %r2; @%p1 bra A;"
    assert check(f"ld.param.u32 %r2, [n]; mov.u32 %r1, 0; {loop}", args={"n": 1 << 30}).verdict == "clean"


def test_an_endless_loop_that_data_may_enter_is_incomplete():
    result = check("ld.global.u32 %r1, [%data]; setp.eq.u32 %p1, %r1, 0; @%p1 bra B; A: bra A; B:")
    assert "endless loop" in result.gaps[0].reason


def test_a_loop_on_data_is_assumed_to_end():
    result = check("ld.global.u32 %r1, [%data]; A: shr.u32 %r1, %r1, 1; setp.ne.u32 %p1, %r1, 0; @%p1 bra A;")
    assert result.verdict == "clean"
    assert any("come to an end" in assumption for assumption in result.coverage.assumptions)


halves = st.sampled_from([0, 1, 2, 0x7FFE, 0x7FFF, 0x8000, 0x8001, 0xFFFE, 0xFFFF]) | st.integers(0, 0xFFFF)


@given(
    st.sampled_from(["eq", "ne", "lt", "le", "gt", "ge"]),
    st.sampled_from("su"),
    st.tuples(st.booleans(), st.booleans()),
    st.tuples(
        halves, halves, st.builds(lambda odd, shift: odd << shift & 0xFFFF, halves, st.integers(4, 16))
    ),
)
def test_whether_a_counted_loop_ends_agrees_with_running_it(relation, sign, flags, values):
    (counter_is_first, leaves_if), (counter, bound, step) = flags, values
    loop = CountedLoop(Operation("setp", (sign + "16",), (relation,)), *flags, "i", "n", "step")

    def leaves(value):
        pair = [(each ^ 0x8000) - 0x8000 if sign == "s" else each for each in (value & 0xFFFF, bound)]
        return getattr(operator, relation)(*pair[:: 1 if counter_is_first else -1]) == leaves_if

    assert bool(loop.ends(counter, bound, step)) == any(leaves(counter + at * step) for at in range(4096))


@pytest.mark.parametrize(("again", "found"), [("%p2", set()), ("%p3", {"read-write-race"})])
def test_a_poll_of_a_flag_can_give_up_before_another_warp_sets_it(again, found):
    body = f"""setp.ne.u32 %p0, %t, 0; @!%p0 st.shared.u32 [tile], 0; bar.sync 0; @%p0 bra SET;
    st.shared.u32 [tile+4], 7; st.release.cta.shared.u32 [tile], 1;
    SET: setp.ne.u32 %p1, %t, 32; @%p1 ret; mov.u32 %r2, 0;
    POLL: ld.acquire.cta.shared.u32 %r1, [tile]; setp.eq.u32 %p2, %r1, 0; add.u32 %r2, %r2, 1;
    setp.lt.and.u32 %p3, %r2, 3, %p2; @{again} bra POLL;
    ld.shared.u32 %r3, [tile+4]; st.global.u32 [%out], %r3;"""
    assert errors(check(body)) == found


def test_a_counter_that_wraps_below_its_bound_is_a_hang():
    step = "add.u32 %r1, %r1, 8; and.b32 %r1, %r1, 0xFFFF; setp.lt.u32 %p1, %r1, 70000;"
    assert errors(check(f"mov.u32 %r1, 0; A: {step} @%p1 bra A;", threads=1)) == {"hang"}


@pytest.mark.parametrize(("step", "verdict"), [("0f3F800000", "clean"), ("0f33000000", "hazard")])
def test_a_loop_on_a_float_counter_must_end(step, verdict):
    """Adding 2^-25 leaves 1.0 as it is."""
    body = (
        f"mov.f32 %f1, 0f3F800000; A: add.f32 %f1, %f1, {step}; setp.lt.f32 %p1, %f1, 0f42C80000; @%p1 bra A;"
    )
    assert check(body).verdict == verdict
