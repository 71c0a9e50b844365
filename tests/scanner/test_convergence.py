import pytest

from tests.scanner.samples import found, sass

BARRIER, JOIN = "BAR.SYNC.DEFER_BLOCKING 0x0", "BSYNC B0"
FEW = "ISETP.GT.U32.AND P1, PT, R0, 0x3, PT"


def branching(test, *after, source="S2R R0, SR_TID.X"):
    return found(
        sass(
            source,
            test,
            "BSSY B0, `(.Lend)",
            "@P1 BRA `(.Ljoin)",
            "STS [R2], R0",
            ".Ljoin:",
            *after,
            ".Lend:",
        )
    )


@pytest.mark.parametrize("test", [FEW, "ISETP.NE.AND P1, PT, R0.reuse, RZ, PT", "ELECT P1, URZ, PT"])
def test_both_parts_of_a_warp_reach_the_barrier_before_they_join(test):
    assert branching(test, BARRIER, JOIN) == [("warp-split-at-barrier", "error", 3, 6)]
    assert branching(test, JOIN, BARRIER) == []
    assert branching(test, "WARPSYNC.ALL", BARRIER, JOIN) == []


def test_a_branch_that_whole_warps_take_is_no_fault():
    assert branching(FEW.replace("0x3", "0x1f"), BARRIER, JOIN) == []
    assert branching("ISETP.GE.AND P1, PT, R0, 0x80, PT", BARRIER, JOIN) == []
    assert branching(FEW, BARRIER, JOIN, source="S2R R0, SR_CTAID.X") == []
