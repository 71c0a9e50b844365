"""Each tolerance beside its twin: the nearest kernel that it must not excuse."""

import runpy
from typing import NamedTuple

import pytest

from tests.checker.support import check
from unrace.checker.judging.tolerances import table
from unrace.model.launch import Buffer

ONE = "setp.eq.u32 %p1, %t, 0;"
INIT = "mbarrier.init.shared.b64 [bars], 1;"
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
RELAXED_SYNC = "barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
WAIT = "SPIN: mbarrier.try_wait.parity.shared.b64 %p9, [bars], 0; @!%p9 bra SPIN;"
EXPECT = "mbarrier.arrive.expect_tx.shared.b64 _, [bars], {};".format
LOAD = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [{}], [%data], 64, [{}];".format
STORE = "cp.async.bulk.global.shared::cta.bulk_group [%out], [tile], 16; cp.async.bulk.commit_group;"
COMMIT = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [{}];".format
PEER = "xor.b32 %r8, %cta, 1; mapa.shared::cluster.u32 %r9, %tile, %r8; mov.u32 %r10, bars;"
PEER += "mapa.shared::cluster.u32 %r10, %r10, %r8;"
PEERS_READ = "ld.acquire.cluster.shared::cluster.u32 %r1, [%r9];"
ANSWER = "st.relaxed.cluster.shared::cluster.u32 [%r10], 1;"
LANE = "and.b32 %r3, %t, 31; mad.lo.u32 %r4, %r3, 4, %tile;"
ALONE, PAIR, SM100 = {"threads": 1}, {"threads": 1, "ctas": 2, "cluster": (2, 1, 1)}, {"target": "sm_100a"}
TENSOR = """setp.eq.u32 %p1, %warp, 0; setp.eq.u32 %p2, %warp, 4;
    @%p1 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [bars], 32;
    bar.sync 0; ld.shared.u32 %r1, [bars]; @%p1 tcgen05.st.sync.aligned.32x32b.x1.b32 [%r1], {%t};
    bar.sync 0; <> tcgen05.wait::ld.sync.aligned;
    bar.sync 0; @%p1 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r1, 32;"""
TENSOR_LOAD = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r2}, [%r1];"
REFILL = f"""{ONE} @%p1 {INIT} fence.proxy.async; st.shared.u32 [%own], %t; fence.proxy.async; bar.sync 0;
    <> bar.sync 0; @%p1 {EXPECT(64)} @%p1 {LOAD("tile", "bars")} {WAIT}"""


class Pair(NamedTuple):
    """`<>` in `body` becomes `excused` or `twin`."""

    body: str
    excused: str
    twin: str
    options: dict = {}  # noqa: RUF012

    def grades(self, step):
        result = check(self.body.replace("<>", step), **self.options)
        return [(finding.severity, finding.tolerance) for finding in result.findings], result.verdict


PAIRS = {
    "init-by-many-threads": Pair(f"{INIT} <>", "", INIT, {"threads": 32}),
    "commit-after-inval": Pair(
        f"{INIT} {COMMIT('bars')} <>",
        "mbarrier.inval.shared.b64 [bars];",
        "st.shared.u32 [bars], 0;",
        ALONE | SM100,
    ),
    "use-after-own-warps-init": Pair(
        f"{ONE} setp.lt.u32 %p2, %t, <>; @%p2 {INIT} @%p1 mbarrier.arrive.shared.b64 _, [bars];", "32", "64"
    ),
    "init-before-relaxed-barrier": Pair(
        f"{ONE} @%p1 mbarrier.init.shared.b64 [bars], 64; <> mbarrier.arrive.shared.b64 _, [bars];",
        RELAXED_SYNC,
        "",
    ),
    "barrier-without-waiters": Pair("bar.<> 1, 64;", "arrive", "sync", {"threads": 128}),
    "own-tensor-store-loaded": Pair(
        TENSOR, "@%p1 " + TENSOR_LOAD, "@%p2 " + TENSOR_LOAD, {"threads": 160} | SM100
    ),
    "tensor-store-already-loaded": Pair(TENSOR, "@%p1 " + TENSOR_LOAD, "", {"threads": 160} | SM100),
    "distinct-tickets": Pair(
        f"""{ONE} @%p1 st.shared.u32 [bars], 0; bar.sync 0;
        mul.wide.u32 %rd1, %t, 4; add.u64 %rd1, %rd1, %data;
        ld.global.u32 %r1, [%rd1]; setp.eq.u32 %p2, %r1, 0; @%p2 bra DONE; atom.shared.add.u32 %r2, [bars], 1;
        mad.lo.u32 %r3, %r2, 8, %tile; st.shared.u32 [%r3], %t; st.shared.u32 [%r3+<>], %r1; DONE:""",
        "4",
        "8",
    ),
    "equal-values": Pair(f"{LANE} st.shared.u32 [%r4], <>;", "%r3", "%t"),
    "butterfly-reduction": Pair(
        """mul.wide.u32 %rd1, %t, 4; add.u64 %rd1, %rd1, %data; ld.global.f32 %f1, [%rd1];
        and.b32 %r4, %own, -8; shfl.sync.bfly.b32 %f2, %f1, 1, 31, -1; sub.f32 %f3, %f2, %f1;
        <> st.shared.f32 [%r4], %f3;""",
        "fma.rn.f32 %f3, %f3, 0f3F000000, %f1;",
        "",
    ),
    "spare-read": Pair(
        """and.b32 %r1, %t, 31; mul.wide.u32 %rd1, %r1, 4; add.u64 %rd1, %rd1, %data;
        setp.eq.u32 %p1, %warp, 0; ld.global.u32 %r2, [%rd1]; add.u32 %r3, %r2, 1;
        <> @%p1 st.global.u32 [%rd1], %r3;""",
        "",
        "mul.wide.u32 %rd2, %t, 4; add.u64 %rd2, %rd2, %out; st.global.u32 [%rd2], %r3;",
    ),
    "guess-for-a-swap": Pair(
        """ld.global.u32 %r1, [%data]; <> AGAIN: add.u32 %r2, %r1, %t;
        atom.global.cas.b32 %r3, [%data], %r1, %r2; setp.ne.u32 %p2, %r3, %r1;
        mov.u32 %r1, %r3; @%p2 bra AGAIN;""",
        "",
        "mul.wide.u32 %rd1, %t, 4; add.u64 %rd1, %rd1, %out; st.global.u32 [%rd1], %r1;",
    ),
    "flag-not-acquired": Pair(
        """setp.eq.u32 %p1, %cta, 1; @%p1 bra SPIN;
        st.global.u32 [%out], 7; fence.acq_rel.gpu; red.relaxed.gpu.global.add.s32 [%data], 1; ret;
        SPIN: <> setp.ne.u32 %p2, %r1, 1; @%p2 bra SPIN; ld.global.u32 %r2, [%out];""",
        "atom.global.cas.b32 %r1, [%data], 1, 0;",
        "ld.relaxed.gpu.global.b32 %r1, [%data];",
        {"threads": 1, "ctas": 2, "args": {0: Buffer(data=bytes(4))}},
    ),
    "mbarrier-of-narrow-scope": Pair(
        f"""{INIT} {CLUSTER_SYNC} {PEER} setp.eq.u32 %p1, %cta, 0; @%p1 bra READER;
        <> bra DONE; READER: {WAIT} ld.shared.u32 %r1, [tile]; st.global.u32 [%out], %r1;
        DONE: {CLUSTER_SYNC}""",
        "st.shared::cluster.u32 [%r9], 7; mbarrier.arrive.shared::cluster.b64 _, [%r10];",
        "mbarrier.arrive.shared::cluster.b64 _, [%r10]; st.shared::cluster.u32 [%r9], 7;",
        PAIR,
    ),
    "counter-after-bulk-store": Pair(
        f"""st.shared.v4.u32 [tile], {{0, 0, 0, 0}}; fence.proxy.async; {STORE}
        cp.async.bulk.wait_group.read 0; <>""",
        "atom.release.gpu.global.add.u32 %r1, [%data], 1;",
        "st.release.gpu.global.u32 [%data], 1;",
        ALONE,
    ),
    "flag-for-other-data": Pair(
        f"""st.shared.v4.u32 [tile], {{0, 0, 0, 0}}; fence.proxy.async; {STORE}
        cp.async.bulk.wait_group.read 0; st.release.gpu.global.u32 [%data], 1; <>""",
        "SPIN: ld.acquire.gpu.global.u32 %r1, [%data]; setp.eq.u32 %p1, %r1, 0; @%p1 bra SPIN;",
        "",
        ALONE,
    ),
    "exit-after-peers-answer": Pair(
        f"""{PEER} st.shared.u32 [tile], 0; st.shared.u32 [bars], 0; {CLUSTER_SYNC}
        setp.eq.u32 %p2, %cta, 0; @%p2 bra OWNER; <> ret;
        OWNER: ld.acquire.cluster.shared.u32 %r1, [bars]; setp.eq.u32 %p1, %r1, 0; @%p1 bra OWNER;""",
        PEERS_READ + ANSWER,
        ANSWER + PEERS_READ,
        PAIR,
    ),
    "relaxed-barrier-in-one-cta": Pair(
        "st.shared.u32 [%own], %t; <> ld.shared.u32 %r1, [%other];", RELAXED_SYNC, ""
    ),
    "copies-never-read": Pair(
        f"{INIT} {EXPECT(128)} {LOAD('tile', 'bars') * 2} {WAIT} <>", "", "ld.shared.u32 %r1, [tile];", ALONE
    ),
    "unused-mma-rows": Pair(
        f"""shr.u32 %r2, %tile, 4; cvt.u64.u32 %rd1, %r2; or.b64 %rd1, %rd1, 0x1000080000;
        wgmma.mma_async.sync.aligned.m64n8k8.f32.tf32.tf32 {{%f1, %f2, %f3, %f4}}, %rd1, %rd1, 1, 1, 1;
        {ONE} @%p1 st.shared.u32 [tile+1024], 0;
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
        setp.lt.u32 %p2, %warp, <>; @%p2 st.shared.f32 [%own+4096], %f1;""",
        "2",
        "3",
        {"threads": 128},
    ),
    "copy-then-async-read": Pair(
        f"<> {STORE} cp.async.bulk.wait_group 0;",
        "cp.async.cg.shared.global [tile], [%data], 16; cp.async.wait_all;",
        "st.shared.v4.u32 [tile], {0, 0, 0, 0};",
        ALONE,
    ),
    "finished-read-then-async-write": Pair(
        REFILL, "ld.shared.u32 %r1, [%own]; st.shared.u32 [%own+512], %r1;", "ld.shared.u32 %r1, [%own];"
    ),
    "read-then-async-write": Pair(REFILL, "ld.shared.u32 %r1, [%own];", "st.shared.u32 [%own], 0;"),
    "exit-before-peers-commit": Pair(
        f"{INIT} {CLUSTER_SYNC} {PEER} <>",
        COMMIT("%r10"),
        "mbarrier.arrive.shared::cluster.b64 _, [%r10];",
        PAIR | SM100,
    ),
    "exit-with-bulk-store": Pair(
        f"""st.shared.v4.u32 [tile+64], {{0, 0, 0, 0}}; fence.proxy.async; {INIT} {CLUSTER_SYNC} {PEER}
        mul.wide.u32 %rd1, %cta, 16; add.u64 %out, %out, %rd1; <>""",
        STORE.replace("tile", "tile+64"),
        "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
        " [%r9], [tile+64], 16, [%r10];",
        PAIR,
    ),
    "exit-with-bulk-load": Pair(
        f"{INIT} {EXPECT(64)} {CLUSTER_SYNC} {PEER} <>", LOAD("tile", "bars"), LOAD("%r9", "%r10"), PAIR
    ),
    "paired-allocation-at-start": Pair(
        """tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [bars], 32; bar.sync 0; <>
        ld.shared.u32 %r1, [bars]; tcgen05.dealloc.cta_group::2.sync.aligned.b32 %r1, 32;""",
        CLUSTER_SYNC,
        "",
        PAIR | SM100 | {"threads": 32},
    ),
    "exit-with-own-work": Pair(
        f"{CLUSTER_SYNC} {PEER} <>",
        "cp.async.cg.shared.global [tile], [%data], 16;",
        "st.shared::cluster.u32 [%r9], 0;",
        PAIR,
    ),
}
RANKS = {"silent": 0, "note": 1, "warning": 2, "error": 3}
each_tolerance = pytest.mark.parametrize("tolerance", table.TOLERANCES, ids=lambda each: each.name)


def is_worse(grades, verdict, outcome):
    return verdict != "clean" or any(RANKS[severity] > RANKS[outcome] for severity, _ in grades)


@each_tolerance
def test_it_alone_excuses_its_kernel(tolerance, monkeypatch):
    pair = PAIRS[tolerance.name]
    grades, verdict = pair.grades(pair.excused)
    assert verdict == "clean"
    assert tolerance.outcome == "silent" or (tolerance.outcome, tolerance.name) in grades

    others = [each for each in table.TOLERANCES if each.excuses != tolerance.excuses]
    monkeypatch.setattr(table, "TOLERANCES", others)
    assert pair.grades(pair.excused)[1] != "clean"


@each_tolerance
def test_it_does_not_excuse_its_twin(tolerance):
    pair = PAIRS[tolerance.name]
    assert is_worse(*pair.grades(pair.twin), tolerance.outcome)


def test_the_page_of_tolerances_is_current(root):
    generated = runpy.run_path(str(root / "docs" / "generate_tolerances.py"))["page"]()
    page = (root / "docs" / "tolerances.md").read_text(encoding="utf-8")
    assert page == generated, "run docs/generate_tolerances.py"


def test_threads_that_set_one_barrier_up_must_agree_on_its_count():
    body = "<> mbarrier.init.shared.b64 [bars], %r1;"
    assert Pair(body, "", "", {"threads": 32}).grades("add.u32 %r1, %warp, 1;") == ([], "clean")
    assert Pair(body, "", "", {"threads": 32}).grades("add.u32 %r1, %t, 1;")[1] == "hazard"


@pytest.mark.parametrize(("barrier", "verdict"), [("%r1", "clean"), ("bars+8", "hazard")])
def test_a_lane_may_use_at_once_only_the_barrier_that_it_set_up(barrier, verdict):
    body = f"""{ONE} mov.u32 %r1, bars; mad.lo.u32 %r1, %t, 8, %r1; mbarrier.init.shared.b64 [%r1], 1;
    @%p1 mbarrier.arrive.shared.b64 _, [{barrier}];"""
    assert check(body, threads=4).verdict == verdict


@pytest.mark.parametrize("skipper", ["%cta", "%r5"], ids=["another CTA", "a later iteration"])
@pytest.mark.parametrize(("instead", "verdict"), [("", "hazard"), ("@%p2 bar.sync 0;", "clean")])
def test_a_tolerance_must_hold_wherever_the_two_race(skipper, instead, verdict):
    body = f"""mov.u32 %r5, 0; LOOP: setp.eq.u32 %p2, {skipper}, 2; st.shared.u32 [%own], %t; {instead}
    @%p2 bra PAST; {RELAXED_SYNC} PAST: ld.shared.u32 %r1, [%other]; bar.sync 0;
    add.u32 %r5, %r5, 1; setp.lt.u32 %p3, %r5, 4; @%p3 bra LOOP;"""
    assert check(body, ctas=3).verdict == verdict


@pytest.mark.parametrize(("reader", "verdict"), [(2, "hazard"), (3, "clean")])
def test_copies_may_overlap_only_if_no_cta_reads_them(reader, verdict):
    body = f"""{INIT} {EXPECT(128)} {LOAD("tile", "bars") * 2} {WAIT}
    setp.eq.u32 %p2, %cta, {reader}; @%p2 ld.shared.u32 %r1, [tile];"""
    assert check(body, threads=1, ctas=3).verdict == verdict


@pytest.mark.parametrize(("between", "verdict"), [("bar.warp.sync -1;", "clean"), ("", "hazard")])
def test_spare_warps_may_read_a_row_that_one_warp_shifts_in_place(between, verdict):
    body = f"""and.b32 %r1, %t, 31; mul.wide.u32 %rd1, %r1, 4; add.u64 %rd1, %rd1, %data;
    setp.eq.u32 %p1, %warp, 0; ld.global.u32 %r2, [%rd1+4]; {between} @%p1 st.global.u32 [%rd1], %r2;"""
    assert check(body).verdict == verdict
