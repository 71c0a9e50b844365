"""A loop that each CTA goes round once more than the one before."""

import pytest

from tests.checker.support import check, errors
from unrace import Buffer

CTAS = 120
# `%r1` counts the trips, and `%r3` is the thread's word of a ring of three stages.
LOOP = """mov.u32 %r1, 0; mul.wide.u32 %rd1, %t, 4; add.u64 %rd1, %rd1, %data;
    TRIP: rem.u32 %r2, %r1, 3; mad.lo.u32 %r3, %r2, 256, %own; xor.b32 %r4, %r3, 128;
    ld.global.u32 %r5, [%rd1]; st.shared.u32 [%r3], %r5; bar.sync 0; ld.shared.u32 %r6, [%r4];
    add.u64 %rd1, %rd1, 256; add.u32 %r1, %r1, 1; setp.le.u32 %p1, %r1, %cta; @%p1 bra TRIP;"""


def check_loop(after, rows=CTAS):
    return check(LOOP + after, ctas=CTAS, args={0: Buffer(size_bytes=256 * rows)})


def test_a_few_runs_cover_every_trip_count():
    result = check_loop("")
    assert (result.verdict, result.coverage.ctas_covered) == ("clean", CTAS)
    assert result.coverage.classes < CTAS // 4


@pytest.mark.parametrize("trips", [2, 14, 57, 58, 59, 119, 120])
def test_a_race_after_one_trip_count_is_found(trips):
    (race,) = check_loop(f"setp.eq.u32 %p2, %r1, {trips}; @%p2 st.shared.u32 [%r3], 0;").findings
    assert race.accesses[0].ctas == (trips - 1,)


@pytest.mark.parametrize("stage", range(3))
def test_a_race_with_the_stage_that_was_last_is_found(stage):
    after = f"setp.eq.u32 %p2, %cta, 70; @%p2 st.shared.u32 [%own+{256 * stage}], 0;"
    assert errors(check_loop(after)) == ({"read-write-race"} if stage == 70 % 3 else set())


def test_a_cta_that_has_left_makes_no_more_accesses():
    after = "sub.u64 %rd2, %rd1, %data; add.u64 %rd2, %rd2, %out; st.global.u32 [%rd2], %cta;"
    assert check_loop(after).verdict == "clean"
    (stray,) = check_loop("", rows=CTAS - 1).findings
    assert (stray.code, stray.accesses[0].ctas) == ("out-of-bounds", (CTAS - 1,))
