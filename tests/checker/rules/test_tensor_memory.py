"""What each tcgen05 operation touches, found by overwriting one cell while it is in flight."""

import pytest

from tests.checker.support import check, codes, errors

SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
WAIT = "SPIN: mbarrier.try_wait.parity.shared.b64 %p9, [bars], 0; @!%p9 bra SPIN;"
PUT = "tcgen05.st.sync.aligned.16x64b.x1.b32 [%r1+{}], {{%t}}; tcgen05.wait::st.sync.aligned;".format
GET = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r5}, [%r1];"
F16 = 8 << 24 | 4 << 17 | 1 << 4  # M = 128, N = 32
FP4 = 1 << 27 | 4 << 17 | 1 << 10 | 1 << 7
UPPER_HALF = 16 << 16


def run(work, *, ctas=1, columns=128, target="sm_103a"):
    """One warp, with its tensor memory's address in `%r1`, and a matrix descriptor in `%rd1`."""
    body = f"""setp.eq.u32 %p1, %t, 0; @%p1 mbarrier.init.shared.b64 [bars], 1; {SYNC}
    tcgen05.alloc.GROUP.sync.aligned.shared::cta.b32 [bars+8], {columns}; {SYNC} ld.shared.u32 %r1, [bars+8];
    shr.u32 %r2, %tile, 4; and.b32 %r2, %r2, 16383; cvt.u64.u32 %rd1, %r2; or.b64 %rd1, %rd1, 0x402000080000;
    setp.eq.and.u32 %p2, %cta, 0, %p1; {work} {SYNC} tcgen05.dealloc.GROUP.sync.aligned.b32 %r1, {columns};"""
    body = body.replace("GROUP", f"cta_group::{ctas}")
    return check(body, threads=32, ctas=ctas, cluster=(ctas, 1, 1), target=target)


def touches(instruction, cell, ctas=1):
    """Whether it touches lanes 0 to 15, or 16 to 31, of two columns."""
    commit = "tcgen05.commit.GROUP.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [bars],"
    result = run(f"@%p2 {instruction} @%p2 {commit} {(1 << ctas) - 1}; {PUT(cell)} {WAIT}", ctas=ctas)
    assert not result.gaps
    return bool(errors(result) & {"unfinished-write", "operand-overwritten"})


def sparse(kind, descriptor):
    return f"tcgen05.mma.sp.GROUP.kind::{kind} [%r1], %rd1, %rd1, [%r1+65], {descriptor | 4}, 0;"


def scaled(descriptor, block="block16"):
    operands = f"[%r1], %rd1, %rd1, {descriptor}, [%r1+64], [%r1+96], 0;"
    return f"tcgen05.mma.GROUP.kind::mxf4nvf4.block_scale.{block} {operands}"


@pytest.mark.parametrize(
    ("instruction", "inside", "outside"),
    [
        (sparse("f16", F16), 64, 66),
        (sparse("f16", F16 | 1), 66, 64),
        (sparse("f8f6f4", F16), 66, 67),
        (scaled(FP4), 66, 68),
        (scaled(FP4 | 1 << 31), 68, 72),
        (scaled(FP4 | 1 << 31), 100, 98),
        (scaled(FP4 | 1 << 31, "block32"), 64, 68),
        (scaled(FP4 | 1 << 31 | 2 << 29, "block32"), 68, 72),
        (f"tcgen05.mma.GROUP.kind::f16 [%r1], %rd1, %rd1, {F16}, {{0xFFFF, 0, 0, 0}}, 0;", UPPER_HALF, 0),
        ("tcgen05.shift.GROUP.down [%r1+32];", 38, 40),
        ("tcgen05.cp.GROUP.4x256b [%r1+0x1F0000], %rd1;", UPPER_HALF + 6, 6),
    ],
)
def test_an_operand_lies_where_the_manual_puts_it(instruction, inside, outside):
    assert (touches(instruction, inside), touches(instruction, outside)) == (True, False)


def test_a_sparse_pair_takes_half_the_lanes_and_all_the_columns():
    dense = f"tcgen05.mma.GROUP.kind::f16 [%r1], %rd1, %rd1, {F16}, 0;"
    assert [touches(sparse("f16", F16), cell, 2) for cell in (24, UPPER_HALF)] == [True, False]
    assert [touches(dense, cell, 2) for cell in (24, UPPER_HALF)] == [False, True]


@pytest.mark.parametrize(
    ("use", "is_over"),
    [
        ("", False),
        ("add.u32 %r6, %r5, 1;", False),
        ("st.shared.u32 [%own], %t;", False),
        ("add.u32 %r6, %r5, 1; st.shared.u32 [%own], %r6;", True),
        ("mov.u32 %r5, 0; st.shared.u32 [%own], %r5;", False),
        ("tcgen05.wait::ld.sync.aligned;", True),
    ],
)
def test_a_load_is_over_only_at_a_wait_or_a_dependent_store(use, is_over):
    assert (run(f"{PUT(0)} {GET} {use}").verdict == "clean") == is_over


SECOND = "tcgen05.alloc.GROUP.sync.aligned.shared::cta.b32 [bars+12], 32; ld.shared.u32 %r3, [bars+12];"
FREE_SECOND = "tcgen05.dealloc.GROUP.sync.aligned.b32 %r3, 32;"


@pytest.mark.parametrize(
    ("work", "problem"),
    [
        (PUT(31), "are not allocated"),
        (PUT(511), "are not allocated"),
        (f"{SECOND} {PUT(31)} {FREE_SECOND}", "past the end of their allocation"),
        (PUT(32 << 16), "reaches only quarter 0"),
        (
            f"@%p2 tcgen05.mma.GROUP.kind::f16 [%r1+{UPPER_HALF}], %rd1, %rd1, {F16}, 0;",
            "cannot start at lane",
        ),
        ("add.u32 %r1, %r1, %t;" + PUT(0), "different tensor-memory addresses"),
    ],
)
def test_an_access_stays_inside_its_allocation(work, problem):
    assert any(problem in finding.message for finding in run(work, columns=32).errors)


def test_a_free_must_name_an_allocation():
    result = run("add.u32 %r3, %r1, 32;" + FREE_SECOND)
    assert any("no allocation starts" in finding.message for finding in result.errors)


@pytest.mark.parametrize(
    ("early", "late", "verdict", "found"),
    [
        (SYNC, SYNC, "clean", set()),
        (SYNC, "", "clean", set()),
        ("", SYNC, "clean", {"peer-not-started"}),
        ("", "", "hazard", {"peer-not-started"}),
    ],
)
def test_a_paired_allocation_needs_a_cluster_barrier(early, late, verdict, found):
    body = f"""{early} tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [bars], 32; bar.sync 0;
    ld.shared.u32 %r1, [bars]; {late} tcgen05.dealloc.cta_group::2.sync.aligned.b32 %r1, 32;"""
    result = check(body, threads=32, ctas=2, cluster=(2, 1, 1), target="sm_100a")
    assert (result.verdict, codes(result)) == (verdict, found)


@pytest.mark.parametrize(("more", "found"), [(32, set()), (64, set()), (128, {"tensor-memory-misuse"})])
def test_a_later_allocation_may_not_be_larger(more, found):
    work = f"""tcgen05.alloc.GROUP.sync.aligned.shared::cta.b32 [bars+16], {more}; {SYNC}
    ld.shared.u32 %r3, [bars+16]; tcgen05.dealloc.GROUP.sync.aligned.b32 %r3, {more};"""
    assert codes(run(work, columns=64)) == found
