from collections import Counter
from random import Random

import pytest

from tests.checker.support import codes, errors, launch_of
from tests.ordering.schedules import random_program, search, to_ptx
from unrace.checker.launch_check import check_launch

PAIRING = {"phase-overrun", "early-phase", "mixed-barrier-rounds"}


@pytest.mark.parametrize("seed", range(4))
def test_one_run_decides_what_a_search_of_every_schedule_finds(seed):
    random, tally = Random(seed), Counter()
    for _ in range(120):
        program = random_program(random)
        truth = search(program)
        result = check_launch(launch_of(to_ptx(program), threads=32 * len(program.warps)))
        found = errors(result)
        assert not result.gaps, program
        assert bool(found) == (truth.race or truth.hang or truth.depends_on_timing), (program, found, truth)
        if not truth.depends_on_timing and not truth.hang:
            assert not found & {"hang", *PAIRING}, (program, found)
        tally[bool(found)] += 1
    assert min(tally[True], tally[False]) >= 25


@pytest.mark.parametrize("seed", range(3))
def test_shortcuts_change_nothing_in_loops_and_grids(seed):
    """Each program runs in a loop, with one operation left out in one iteration of one CTA."""
    random, verdicts = Random(seed), Counter()
    for _ in range(12):
        program = random_program(random)
        lines = to_ptx(program).splitlines()
        at = random.choice([at for at, line in enumerate(lines) if at > 3 and "NOT" not in line])
        when = f"mad.lo.u32 %r8, %cta, 100, %r9; setp.eq.u32 %p8, %r8, {random.choice([11, 209, 999])};"
        lines[at] = f"{when} @%p8 bra LEFT_OUT; {lines[at]} LEFT_OUT:"
        again = "barrier.sync 14; add.u32 %r9, %r9, 1; setp.lt.u32 %p9, %r9, 14; @%p9 bra AGAIN; ret;"
        body = "mov.u32 %r9, 0; AGAIN:" + "\n".join(lines).replace("ret;", "bra END;") + "END:" + again
        launch = launch_of(body, threads=32 * len(program.warps), ctas=3)
        fast, slow = (check_launch(launch, shortcuts=on) for on in (True, False))
        assert (fast.verdict, codes(fast)) == (slow.verdict, codes(slow)), body
        assert {f.ptx_pairs for f in fast.findings} == {f.ptx_pairs for f in slow.findings}, body
        verdicts[fast.verdict] += 1
    assert verdicts["clean"] and verdicts["hazard"]
