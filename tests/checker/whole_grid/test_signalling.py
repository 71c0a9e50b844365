"""Grids that fall into sets of CTAs which signal only to one another."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.checker.support import check, errors
from unrace.checker.whole_grid import signalling
from unrace.footprints.overlap import lowest_connected

NEIGHBOURS = "shr.u32 %r1, %cta, 2; and.b32 %r2, %cta, 3;"
INTERLEAVED = "rem.u32 %r1, %cta, SETS; div.u32 %r2, %cta, SETS;"
BACKWARDS = "sub.u32 %r2, 3, %r2;"


def take_turns(sets, layout=NEIGHBOURS, *, slip="", before="", **options):
    """The four CTAs of set `%r1` add to its sum in the order of `%r2`. `%p5` picks one of the sets."""
    body = f"""{layout.replace("SETS", str(sets))} setp.eq.u32 %p5, %r1, {sets - 2};
    mad.wide.u32 %rd1, %r1, 4, %data; mad.wide.u32 %rd2, %r1, 4, %out; mov.u64 %rd3, %rd2;
    mov.u32 %r3, %r2; add.u32 %r4, %r2, 1; setp.ne.u32 %p1, %t, 0; @%p1 ret; {slip} {before}
    SPIN: ld.acquire.gpu.global.u32 %r5, [%rd1]; setp.lt.u32 %p2, %r5, %r3; @%p2 bra SPIN;
    ld.global.u32 %r6, [%rd2]; add.u32 %r6, %r6, %cta; st.global.u32 [%rd3], %r6;
    st.release.gpu.global.u32 [%rd1], %r4;"""
    return check(body, ctas=4 * sets, **{"threads": 1} | options)


@pytest.mark.parametrize("layout", [NEIGHBOURS, INTERLEAVED], ids=["neighbours", "interleaved"])
@pytest.mark.parametrize(
    ("slip", "found"),
    [
        ("", set()),
        ("@%p5 shr.u32 %r3, %r3, 1;", {"global-race"}),
        ("@%p5 min.u32 %r4, %r4, 2;", {"hang"}),
        ("@%p5 add.u64 %rd3, %rd3, 4;", {"global-race"}),
        ("@%p5 add.u64 %rd3, %rd3, 4096;", set()),
    ],
    ids=["none", "waits too little", "signals too little", "strays into the next set", "writes elsewhere"],
)
def test_a_slip_in_one_set_is_found(layout, slip, found):
    result = take_turns(9, layout, slip=slip)
    assert (errors(result), result.gaps) == (found, ())


def test_sets_that_touch_the_same_bytes_at_other_times_are_told_apart():
    """Every set writes two words before its turn and reads one in it, but one set reads a neighbour's."""
    early = """mad.wide.u32 %rd4, %cta, 4, %out; st.global.u32 [%rd4+4096], %cta; sub.u32 %r7, 0, %r2;
    @%p5 sub.u32 %r7, 3, %r2; mad.wide.s32 %rd5, %r7, 4, %rd4; add.u64 %rd2, %rd5, 4096;"""
    assert errors(take_turns(9, before=early)) == {"global-race"}
    assert errors(take_turns(9, before=early.replace("@%p5 sub.u32 %r7, 3, %r2;", ""))) == set()


@pytest.mark.parametrize(
    ("layout", "found"),
    [(NEIGHBOURS + BACKWARDS, set()), (INTERLEAVED, set()), (INTERLEAVED + BACKWARDS, {"hang"})],
    ids=["neighbours wait for later ones", "others wait for earlier ones", "others wait for later ones"],
)
def test_sets_share_the_room_on_the_card(layout, found):
    result = take_turns(9, layout, threads=1024, sm_count=4)
    assert (errors(result), result.gaps) == (found, ())


def test_a_grid_too_large_to_run_together_is_decided_set_by_set(monkeypatch):
    monkeypatch.setattr(signalling, "MAX_STEPS", 10_000)
    assert take_turns(2000).verdict == "clean"
    assert take_turns(2000, "mov.u32 %r1, 0; mov.u32 %r2, %cta;").verdict == "incomplete"


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), max_size=14))
def test_each_number_is_led_by_the_lowest_that_it_is_connected_to(pairs):
    sets = [{number} for number in range(12)]
    for a, b in pairs:
        joined = sets[a] | sets[b]
        sets = [joined if number in joined else each for number, each in enumerate(sets)]
    assert lowest_connected(12, np.array(pairs, np.int64).reshape(-1, 2)).tolist() == [*map(min, sets)]
