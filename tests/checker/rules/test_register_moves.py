from dataclasses import replace

import pytest

from tests.checker.support import codes, launch_of
from unrace.checker.launch_check import check_launch

SHRINK, GROW = (f"setmaxnreg.{way}.sync.aligned.u32 {{}};".format for way in ("dec", "inc"))


@pytest.mark.parametrize(
    ("producer", "consumer", "found"),
    [
        (SHRINK(40), GROW(216), set()),
        (SHRINK(48), GROW(216), {"hang"}),
        (SHRINK(80) + "bar.sync 1, 128;" + SHRINK(40), GROW(216), set()),
        (SHRINK(80) + SHRINK(40), GROW(216), {"partial-register-move"}),
        (
            f"setp.lt.u32 %p2, %t, 32; @%p2 {SHRINK(32)} @!%p2 {SHRINK(40)}",
            GROW(216),
            {"partial-register-move"},
        ),
        (SHRINK(40), GROW(120), {"register-misuse"}),
    ],
)
def test_two_warpgroups_trade_registers(producer, consumer, found):
    body = f"setp.lt.u32 %p1, %t, 128; @%p1 bra GIVE; {consumer} bra END; GIVE: {producer} END:"
    launch = launch_of(body, threads=256)
    ptx = launch.ptx.replace(".u32 n)", ".u32 n) .maxnreg 128")
    assert codes(check_launch(replace(launch, ptx=ptx))) == found
