"""Stops, limits and control flow, on hand-written PTX."""

import os
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.executor.running import bound, run_snippet, snippet
from unrace import Buffer, InputError, Launch
from unrace.executor import DeviceMemory, Fault, TooLong, Undefined, allocate, estimate_seconds, execute

SPIN = "AGAIN: ld.volatile.global.u32 x, [start]; setp.eq.u32 p, x, 0; @p bra AGAIN;"
TILE = ".shared .align 16 .b8 tile[128]; .local .align 4 .b8 own[16];"


@pytest.mark.parametrize(
    "instruction",
    [
        "frobnicate.b32 x, x",
        "add.bogus.u32 x, x, 1",
        "tex.1d.v4.s32.s32 {x, a, b, c}, [t, {x}]",
        "mov.u32 x, %pm0",
        "call missing",
        "ld.global.v2.u32 {x, a, b}, [start]",
    ],
)
def test_what_has_no_definition_stops_the_run_at_its_line_only_if_it_is_reached(instruction):
    with pytest.raises(Undefined) as stopped:
        run_snippet(f"setp.eq.u32 p, tid, 7; @p {instruction};")
    assert (stopped.value.ptx_line, str(stopped.value)[:9]) == (8, "<ptx>:8: ")
    assert run_snippet(f"setp.eq.u32 p, tid, 77; @p {instruction};").tolist() == list(range(32))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "st.global.u32 [at+4], x;",
            r"thread \(31, 0, 0\) .* out of bounds: 4 bytes at byte 128 of arg0, which has 128",
        ),
        ("ld.global.u32 x, [at+-4];", r"thread \(0, 0, 0\) .* byte -4 of arg0"),
        ("red.global.add.u32 [at+4], 1;", "byte 128 of arg0"),
        ("ld.u32 x, [0];", "address 0x0, which is in no buffer"),
        ("ld.global.u64 y, [at];", r"thread \(1, 0, 0\) .* not aligned to 8"),
        (
            "mad.lo.u32 a, tid, 8, tile; st.shared.u32 [a], x;",
            r"thread \(16, 0, 0\) .* byte 128 of shared memory",
        ),
        ("ld.shared.u32 x, [tile+-4];", "byte -4 of shared memory"),
        ("ld.local.u32 x, [own+16];", "byte 16 of local memory"),
        ("cp.async.ca.shared.global [tile], [start+128], 16;", "byte 128 of arg0"),
    ],
)
def test_a_stray_access_stops_the_run_and_touches_nothing_outside(body, message):
    surroundings, memory = allocate(384), DeviceMemory()
    memory.add("arg0", surroundings[128:256])
    with pytest.raises(Fault, match=message) as stopped:
        execute(Launch(snippet(body, declarations=TILE), block=(32, 1, 1), args={0: Buffer("arg0")}), memory)
    assert stopped.value.kind == "stray"
    assert not surroundings.any()


def test_an_address_that_a_guard_turns_off_may_be_anything():
    body = "setp.lt.u32 p, tid, 31; @p ld.global.u32 x, [at+4];"
    assert run_snippet(body).tolist() == [*range(1, 32), 31]


def test_memory_that_was_never_written_reads_as_nan():
    assert np.isnan(run_snippet("ld.shared.f32 x, [tile];", declarations=TILE).view(np.float32)).all()


def test_pointers_in_memory_are_found_through_the_callback():
    other = allocate(4, b"\x2a")
    launch, _, _ = bound(
        snippet("ld.global.u64 far, [start]; bar.sync 0; ld.global.u32 x, [far];"), np.zeros(1)
    )
    memory = DeviceMemory(lambda address: (0x5000, other) if address == 0x5000 else None)
    memory.add("arg0", data := allocate(128, b"\x00\x50"))
    execute(launch, memory)
    assert set(data.view(np.uint32)) == {42}


@pytest.mark.parametrize(
    ("body", "awaited"),
    [
        (SPIN, "for memory that no running thread changes"),
        ("bar.sync 3, 64;", "at barrier 3"),
        (
            "setp.eq.u32 p, tid, 0; @p mbarrier.init.shared.b64 [tile], 40; bar.sync 0;"
            "mbarrier.arrive.shared.b64 s, [tile];"
            "AGAIN: mbarrier.try_wait.shared.b64 p, [tile], s; @!p bra AGAIN;",
            "on the mbarrier at byte 0 .* 8 of 40 arrivals never came",
        ),
    ],
)
def test_a_hang_stops_the_run_and_says_what_is_awaited(body, awaited):
    with pytest.raises(Fault, match=f"<ptx>:8: .* waits {awaited}") as stopped:
        run_snippet(body, declarations=TILE)
    assert stopped.value.kind == "hang"


def test_an_early_cta_can_wait_for_one_of_a_later_wave():
    body = f"""setp.eq.u32 p, index, 40959; @p st.volatile.global.u32 [start], 9;
        setp.ne.u32 p, cta, 0; @p ret; {SPIN}"""
    assert set(run_snippet(body, ctas=40, threads=1024)[:1024]) == {9}


def test_lanes_meet_at_different_warp_barriers():
    body = """xor.b32 other, tid, 1; mad.lo.u32 from, other, 4, tile; mad.lo.u32 to, tid, 4, tile;
        and.b32 t, tid, 1;
        setp.eq.u32 p, t, 0; @p bra EVEN; st.shared.u32 [to], x; bar.warp.sync -1;
        ld.shared.u32 x, [from]; bra END;
        EVEN: st.shared.u32 [to], x; bar.warp.sync -1; ld.shared.u32 x, [from]; END:"""
    assert run_snippet(body, declarations=TILE).tolist() == [lane ^ 1 for lane in range(32)]


def test_a_transposed_load_of_bytes_gives_each_lane_four_rows_of_two_columns():
    body = """mad.lo.u32 to, tid, 8, rows; mul.lo.u32 x, tid, 0x08080808; add.u32 a, x, 0x03020100;
        add.u32 b, x, 0x07060504; st.shared.v2.u32 [to], {a, b}; bar.sync 0; mad.lo.u32 to, tid, 16, rows;
        ldmatrix.sync.aligned.m16n16.x1.trans.shared.b8 {a, x}, [to];"""
    found = run_snippet(body, target="sm_100a", declarations=".shared .align 16 .b8 rows[256];")
    assert (found.view(np.uint8).reshape(8, 16) == np.arange(256).reshape(16, 16).T[8:]).all()


def test_a_jump_table_sends_each_thread_its_own_way():
    body = """rem.u32 t, tid, 3; WAYS: .branchtargets A, B, END; brx.idx t, WAYS;
        A: add.u32 x, x, 100; B: add.u32 x, x, 1000; END:"""
    assert run_snippet(body).tolist() == [n + (1100, 1000, 0)[n % 3] for n in range(32)]


def test_clusters_steal_the_work_of_those_that_have_not_started():
    body = """setp.eq.u32 first, tid, 0; @first mbarrier.init.shared.b64 [tile+16], 1; mov.u32 phase, 0;
        WORK: mad.lo.u32 index, cta, 1024, tid; mad.wide.u32 at, index, 4, start;
        red.global.add.u32 [at], 1; bar.sync 0;
        @first mbarrier.arrive.expect_tx.shared.b64 _, [tile+16], 16;
        @first clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128
            [tile], [tile+16];
        WAIT: mbarrier.try_wait.parity.shared.b64 p, [tile+16], phase; @!p bra WAIT; xor.b32 phase, phase, 1;
        ld.shared.b128 answer, [tile];
        clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, answer; @!p ret;
        clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 cta, answer; bra WORK;"""
    data = run_snippet(
        body, np.zeros(50 * 1024, np.uint32), ctas=50, threads=1024, target="sm_100a", declarations=TILE
    )
    assert set(data) == {1}


# A statement adds, branches on a bit of `x`, or loops as many times as two bits of the thread's `index` say.
STATEMENTS = st.recursive(
    st.integers(1, 999),
    lambda inner: st.tuples(
        st.sampled_from(["if", "loop"]), st.integers(0, 7), st.lists(inner, max_size=3), inner
    ),
    max_leaves=12,
)


def as_ptx(statement, name):
    if isinstance(statement, int):
        return f"mad.lo.u32 x, x, 5, {statement};" + "xor.b32 x, x, 1;" * (statement % 2 * 40)
    kind, bit, inner, last = statement
    body, last = (
        "".join(as_ptx(each, f"{name}_{at}") for at, each in enumerate(inner)),
        as_ptx(last, name + "_z"),
    )
    if kind == "if":
        return f"""bfe.u32 t, x, {bit}, 1; setp.eq.u32 p, t, 0; @p bra E{name}; {body} bra J{name};
            E{name}: {last} J{name}:"""
    loop = f"""L{name}: setp.eq.u32 p, n{name}, 0; @p bra J{name};
        {body} sub.u32 n{name}, n{name}, 1; bra L{name};"""
    return f"bfe.u32 n{name}, index, {bit}, 2; {loop} J{name}: {last}"


def evaluated(statement, x, index):
    if isinstance(statement, int):
        return (5 * x + statement) % 2**32
    kind, bit, inner, last = statement
    for each in (inner if x >> bit & 1 else [last]) if kind == "if" else [*inner * (index >> bit & 3), last]:
        x = evaluated(each, x, index)
    return x


@settings(max_examples=30)
@given(st.lists(STATEMENTS, min_size=1, max_size=3))
def test_divergent_threads_compute_what_each_would_alone(statements):
    body = (
        "".join(as_ptx(each, f"s{at}") for at, each in enumerate(statements))
        + "shfl.sync.bfly.b32 x, x, 1, 31, -1;"
    )
    expected = list(range(384))
    for statement in statements:
        expected = [evaluated(statement, x, index) for index, x in enumerate(expected)]
    assert run_snippet(body, ctas=4, threads=96).tolist() == [expected[index ^ 1] for index in range(384)]


def test_progress_counts_finished_ctas():
    calls = []
    run_snippet("", ctas=48, threads=1024, progress=lambda *counts: calls.append(counts))
    assert calls == [(16, 48), (32, 48), (48, 48)]


@pytest.fixture
def always_shared(monkeypatch):
    monkeypatch.setattr("unrace.executor.launches._SHARED_FROM_SECONDS", 0)
    forks, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(1) or fork())
    return forks


def test_workers_give_the_same_results_and_progress(always_shared):
    calls = []
    data = run_snippet(
        "mad.lo.u32 x, x, 3, cta;", ctas=80, threads=1024, jobs=3, progress=lambda done, _: calls.append(done)
    )
    assert (data == 3 * np.arange(80 * 1024) + np.arange(80).repeat(1024)).all()
    assert (len(always_shared), calls[-1], calls) == (3, 80, sorted(calls))


def test_a_fault_in_a_worker_stops_the_run(always_shared):
    with pytest.raises(Fault, match=r"<ptx>:8: .* of CTA \(79, 0, 0\) is out of bounds") as stopped:
        run_snippet("ld.global.u32 x, [at+4];", ctas=80, threads=1024, jobs=2)
    assert (len(always_shared), stopped.value.kind) == (2, "stray")


def test_ctas_that_can_see_each_other_stay_in_one_process(always_shared):
    data = run_snippet("red.global.add.u32 [start], 1; ret;", ctas=80, threads=1024, jobs=2)
    assert (data[0], always_shared) == (80 * 1024, [])


def test_a_launch_past_the_limit_stops_with_an_estimate():
    launch, memory, _ = bound(
        snippet("").replace("mad.wide.u32 at, index", "mad.wide.u32 at, tid"),
        np.zeros(512),
        ctas=10**9,
        threads=1024,
    )
    with pytest.raises(TooLong, match="would take about") as stopped:
        execute(launch, memory, limit_seconds=1, jobs=1)
    assert pickle.loads(pickle.dumps(stopped.value)).estimate_seconds > 1


def test_an_endless_loop_stops_at_the_limit():
    with pytest.raises(TooLong, match="more than"):
        run_snippet("AGAIN: add.u32 x, x, 1; bra AGAIN;", limit_seconds=0.02)


def test_an_estimate_leaves_memory_as_it_was():
    launch, memory, (data,) = bound(
        snippet("atom.global.add.u32 x, [start], 1;"), np.arange(64, dtype=np.uint32), ctas=2
    )
    assert estimate_seconds(launch, memory) > 0
    assert data.tolist() == list(range(64))


def test_a_missing_argument_is_named():
    with pytest.raises(InputError, match=r"without parameter 0 \(data\)"):
        execute(Launch(snippet(""), block=(32, 1, 1)), DeviceMemory())


def test_a_multimem_address_has_the_one_gpu_behind_it():
    body = """multimem.red.relaxed.sys.global.add.u32 [at], 5;
        multimem.ld_reduce.relaxed.sys.global.max.u32 x, [at];"""
    assert run_snippet(body).tolist() == list(range(5, 37))
