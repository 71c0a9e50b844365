import pytest

from tests.scanner.samples import AGAIN, COMMIT, PTX_HEADER_LINES, STORE, load, mma, ptx, wait
from unrace.isa.ptx.parser import parse
from unrace.scanner.launches import source_hazards

REDEFINED, ALLOCATION, ACCUMULATOR = "an A fragment", "only register", "an accumulator"
COPY = "mov.b32 %a0, %b0;"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([mma(), COMMIT, wait(), load("a"), STORE], None),
        ([mma(), COMMIT, load("a"), wait()], (REDEFINED, 0, 2)),
        ([mma(), wait(), load("a")], (REDEFINED, 0, 2)),
        ([mma(), COMMIT, "add.u32 %left, %a0, 1;", wait()], None),
        (["LOOP:", load("a"), wait(), mma(), COMMIT, AGAIN, wait()], (REDEFINED, 3, 1)),
        (["LOOP:", wait(), load("a"), mma(), COMMIT, AGAIN, wait()], None),
        (["LOOP:", load("a"), mma(), COMMIT, wait(1), AGAIN, wait()], (REDEFINED, 2, 1)),
        ([mma(), COMMIT, COMMIT, wait(1), load("a")], None),
        ([mma(), COMMIT, "@%more bra PAST;", wait(), "PAST:", load("a")], (REDEFINED, 0, 5)),
        (["@%more bra A;", mma(), COMMIT, "A:", "@%more bra B;", wait(), "B:", load("a")], None),
        ([mma(), COMMIT, "ret;", load("a")], None),
        ([mma(), COMMIT, load("b"), wait(), mma("b"), COMMIT, wait()], (ALLOCATION, 0, 2)),
        ([mma(), load("b"), mma("b"), COMMIT, wait()], None),
        ([mma(), COMMIT, load("b"), wait(), mma("b"), mma(), COMMIT, wait()], None),
        (["LOOP:", COPY, mma(), COMMIT, load("b"), wait(), AGAIN], (ALLOCATION, 2, 4)),
        ([mma(), COMMIT, STORE, wait()], (ACCUMULATOR, 0, 2)),
        ([mma(), COMMIT, wait(1), "mov.b32 %d1, 0;"], (ACCUMULATOR, 0, 3)),
        ([mma(), COMMIT, mma(), COMMIT, wait(), STORE], None),
        ([mma(), COMMIT, mma("d", "e"), COMMIT, wait()], (ACCUMULATOR, 0, 2)),
        ([mma(), COMMIT, "mov.b32 %e0, %d0;", wait(), "st.global.b32 [%data], %e0;"], None),
        ([mma(), COMMIT, "mov.b32 %e0, %d0;", "st.global.b32 [%data], %e0;", wait()], (ACCUMULATOR, 0, 3)),
    ],
)
def test_the_register_rule_on_ptx(lines, expected):
    findings = source_hazards(parse(ptx(*lines), "kernel.ptx"), "kernel")
    if expected is None:
        assert not findings
        return
    (finding,) = findings
    assert (finding.code, finding.severity) == ("latent-register-hazard", "warning")
    assert finding.message.startswith(expected[0])
    assert [each.ptx_line - PTX_HEADER_LINES - 1 for each in finding.accesses] == list(expected[1:])
