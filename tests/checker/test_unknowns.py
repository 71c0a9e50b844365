"""What the check cannot know: data, instructions, missing arguments and loops that do not end."""

import pytest

from tests.checker.support import check, codes, errors, launch_of, line_of
from unrace import Buffer
from unrace.checker.launch_check import GLOBAL_CHECK, check_launch
from unrace.checker.simt import scheduler
from unrace.model.errors import InputError

UNIFORM = "ld.global.u32 %r2, [%data]; setp.gt.s32 %p1, %r2, 0;"
PER_THREAD = (
    "mul.wide.u32 %rd1, %t, 4; add.u64 %rd1, %rd1, %data; ld.global.u32 %r2, [%rd1]; setp.gt.s32 %p1, %r2, 0;"
)
WRITE, READ = "st.shared.u32 [%own], %t;", "ld.shared.u32 %r1, [%other];"


def test_a_branch_on_data_that_touches_nothing_is_harmless():
    assert (
        check(f"{PER_THREAD} {WRITE} @%p1 bra SKIP; add.u32 %r5, %r2, 1; SKIP: bar.sync 0; {READ}").verdict
        == "clean"
    )


def test_both_sides_of_a_uniform_branch_are_covered():
    branch = f"{UNIFORM} {WRITE} @%p1 bra ELSE; bar.sync 0; bra DONE; ELSE: {{}} DONE: {READ}"
    assert check(branch.format("bar.sync 1;")).verdict == "clean"
    assert errors(check(branch.format("add.u32 %r5, %r5, 1;"))) == {"read-write-race"}


def test_one_unknown_predicate_decides_the_same_way_twice():
    assert (
        check(f"{UNIFORM} {WRITE} @%p1 bar.sync 0; not.pred %p2, %p1; @%p2 bar.sync 1; {READ}").verdict
        == "clean"
    )


def test_a_path_that_may_be_impossible_is_a_gap_and_not_an_error():
    result = check(f"{UNIFORM} setp.le.s32 %p2, %r2, 0; {WRITE} @%p1 bar.sync 0; @%p2 bar.sync 1; {READ}")
    assert result.verdict == "incomplete"


def test_an_access_under_data_can_still_race():
    body = f"{PER_THREAD} @!%p1 bra SKIP; {WRITE} SKIP: {{}} {READ}"
    assert errors(check(body.format(""))) == {"read-write-race"}
    assert check(body.format("bar.sync 0;")).verdict == "clean"


def test_the_known_half_of_a_condition_still_counts():
    body = f"{PER_THREAD} setp.eq.u32 %p2, %t, 0; and.pred %p3, %p1, %p2; @%p3 st.shared.u32 [tile], %t;"
    assert check(body).verdict == "clean"
    assert check(body.replace("@%p3", "@%p1")).verdict == "incomplete"


def test_a_loop_on_data_is_covered_once_it_repeats_itself():
    body = f"""LOOP: {WRITE} bar.sync 0; {READ} {{}} ld.global.u32 %r2, [%data];
    setp.eq.u32 %p1, %r2, 0; @%p1 bra LOOP;"""
    assert check(body.format("bar.sync 0;")).verdict == "clean"
    assert errors(check(body.format(""))) == {"read-write-race"}


@pytest.mark.parametrize(
    ("culprit", "reason"),
    [
        ("@%p1 bar.sync 0;", "which threads synchronise depends on the contents of data"),
        ("st.shared.u32 [%r2], %t;", "a shared-memory address depends on the contents of data"),
        ("frobnicate.shared.b32 [%own], %t;", "no rule for the instruction frobnicate"),
        ("frobnicate.sync.aligned;", "no rule for the instruction frobnicate"),
        ("tcgen05.spin.cta_group::1 [%r9];", "no rule for the instruction tcgen05.spin"),
    ],
)
def test_what_cannot_be_decided_is_a_gap_with_its_line(culprit, reason):
    body = f"{PER_THREAD}\n{culprit}"
    result = check(body)
    assert result.verdict == "incomplete"
    assert reason in result.gaps[0].reason
    assert result.gaps[0].line == line_of(culprit, body)


def test_an_unknown_opcode_or_modifier_is_incomplete_wherever_its_result_goes():
    assert check("frobnicate.b32 %r2, %t;").verdict == "incomplete"
    assert ".twice of st.shared" in check("st.shared.twice.b32 [%own], %t;").gaps[0].reason
    assert check("frobnicate.b32 %r2, %t; st.shared.u32 [%r2], %t;").verdict == "incomplete"


def test_a_loop_past_the_limit_is_a_gap(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_ITERATIONS", 1000)
    result = check(
        "mov.u32 %r2, 0; LOOP: bar.sync 0; add.u32 %r2, %r2, 2; setp.ne.u32 %p1, %r2, 7; @%p1 bra LOOP;"
    )
    assert "1,000 iterations" in result.gaps[0].reason
    assert result.coverage.ctas_covered == 0


def test_a_target_without_rules_is_incomplete():
    assert check("", target="sm_52").gaps[0].reason == "there are no rules for sm_52"


def test_a_scalar_is_asked_for_only_if_it_matters():
    load = "ld.param.u32 %r2, [n]; setp.lt.u32 %p1, %t, %r2;"
    with pytest.raises(InputError, match="--arg 2=VALUE"):
        check(f"{load} @%p1 {WRITE}")
    with pytest.raises(InputError, match="--arg 2=VALUE"):
        check(f"{load} @%p1 st.global.u32 [%out], %t;")
    assert check(f"{load} selp.u32 %r3, 1, 2, %p1; st.shared.u32 [%own], %r3;").verdict == "clean"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"kernel": "kernal"}, "has no kernel 'kernal'"),
        ({"threads": 2048}, "1 to 1024 threads"),
        ({"ctas": 0}, "grid of 0,1,1 is impossible"),
        ({"ctas": 3, "cluster": (2, 1, 1)}, "not a whole number of clusters"),
        ({"smem": 1 << 20}, "bytes of shared memory"),
        ({"arch": "sm_100"}, "compiled for sm_90a"),
        ({"args": {7: 1}}, "has no parameter 7"),
        ({"args": {2: 1 << 40}}, "takes 4 bytes"),
        ({"args": {2: 0.5}}, "it is an integer"),
    ],
)
def test_an_impossible_launch_is_refused(fields, cause):
    with pytest.raises(InputError, match=cause):
        check_launch(launch_of("", **fields))


LANE_ADDRESS = "and.b32 %r3, %t, 31; mad.lo.u32 %r4, %r3, 4, %tile;"
BY_LANE = "mul.wide.u32 %rd1, %r3, 4; add.u64 %rd1, %rd1, %data; ld.global.f32 %f1, [%rd1];"
PAIR_ADDRESS = (
    f"{PER_THREAD} mov.b32 %f1, %r2; shfl.sync.bfly.b32 %f2, %f1, 1, 31, -1; and.b32 %r4, %own, -8;"
)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"{LANE_ADDRESS} st.shared.u32 [%r4], %r3;", set()),
        (f"{LANE_ADDRESS} st.shared.u32 [%r4], %t;", {"write-write-race"}),
        (f"{LANE_ADDRESS} {BY_LANE} ex2.approx.f32 %f2, %f1; st.shared.f32 [%r4], %f2;", set()),
        (f"{LANE_ADDRESS} {PER_THREAD} st.shared.u32 [%r4], %r2;", {"write-write-race"}),
        (f"{PAIR_ADDRESS} add.f32 %f3, %f1, %f2; st.shared.f32 [%r4], %f3;", set()),
        (
            f"{PAIR_ADDRESS} setp.gt.f32 %p2, %f1, %f2;"
            "selp.f32 %f3, %f1, %f2, %p2; st.shared.f32 [%r4], %f3;",
            set(),
        ),
        (f"{PAIR_ADDRESS} sub.f32 %f3, %f1, %f2; st.shared.f32 [%r4], %f3;", {"write-write-race"}),
        ("st.shared.u32 [%own], 0; st.shared.u32 [%other], 0;", set()),
        ("st.shared.u32 [%own], 0; st.shared.u32 [%other], 1;", {"write-write-race"}),
    ],
)
def test_stores_race_only_if_their_values_can_differ(body, expected):
    assert codes(check(body)) == expected


def test_ctas_that_store_the_same_global_value_do_not_race():
    body = "setp.eq.u32 %p1, %t, 0; @%p1 st.global.u32 [%out], {};"
    same = check(body.format(7), ctas=8)
    assert not same.findings
    assert GLOBAL_CHECK in same.coverage.checks
    assert errors(check(body.format("%cta"), ctas=8)) == {"global-race"}


def test_a_large_grid_is_checked_between_all_its_ctas():
    body = """setp.eq.u32 %p1, %cta, 700; selp.u32 %r2, 5, %cta, %p1; mad.lo.u32 %r3, %r2, 64, %t;
    mul.wide.u32 %rd1, %r3, 4; add.u64 %rd1, %rd1, %out; st.global.u32 [%rd1], %cta;"""
    (race,) = check(body, ctas=2000).findings
    assert [access.ctas for access in race.accesses] == [(5,), (700,)]


@pytest.mark.parametrize(("register", "verdict"), [("%warp", "clean"), ("%warpid", "incomplete")])
def test_a_warps_place_on_its_sm_is_not_its_number(register, verdict):
    body = f"""mov.u32 %r1, {register}; and.b32 %r2, %t, 31; mad.lo.u32 %r1, %r1, 32, %r2;
    mad.lo.u32 %r1, %r1, 4, %tile; st.shared.u32 [%r1], %t;"""
    assert check(body).verdict == verdict


@pytest.mark.parametrize(
    ("ranks", "barrier", "verdict"),
    [
        (1, "barrier.cluster.arrive; barrier.cluster.wait;", "clean"),
        (1, "bar.sync 0;", "hazard"),
        (3, "", "incomplete"),
    ],
)
def test_data_may_pick_a_cta_of_the_cluster(ranks, barrier, verdict):
    body = f"""st.shared.u32 [%own], 0; barrier.cluster.arrive; barrier.cluster.wait;
    mad.wide.u32 %rd1, %t, 4, %data; ld.global.u32 %r1, [%rd1]; and.b32 %r2, %r1, 252;
    add.u32 %r2, %r2, %tile; shr.u32 %r3, %r1, 8; and.b32 %r3, %r3, {ranks};
    mapa.shared::cluster.u32 %r2, %r2, %r3; red.shared::cluster.add.u32 [%r2], 1;
    {barrier} ld.shared.u32 %r4, [%own];"""
    assert check(body, ctas=2, cluster=(2, 1, 1)).verdict == verdict


@pytest.mark.parametrize(
    ("body", "assumed"),
    [
        ("red.global.add.u64 [%data], 1; ld.relaxed.gpu.global.u32 %r1, [%data+4];", "different sizes"),
        (
            """ld.global.u8 %r1, [%data]; mad.lo.u32 %r1, %r1, 4, %tile; st.shared.u32 [%r1], 1; bar.sync 0;
            ld.shared.u32 %r2, [tile]; st.global.u32 [%out], %r2;""",
            "left unwritten",
        ),
    ],
)
def test_what_a_clean_result_rests_on_is_stated(body, assumed):
    result = check(body, threads=1)
    assert result.verdict == "clean"
    assert [each for each in result.coverage.assumptions if assumed in each]
    assert not [each for each in check("", threads=1).coverage.assumptions if assumed in each]


def test_a_counted_loop_of_tickets_is_no_wait():
    body = """mov.u32 %r1, 0; LOOP: mad.wide.u32 %rd1, %r1, 4, %data; ld.global.u32 %r2, [%rd1];
    setp.eq.u32 %p1, %r2, 0; @%p1 bra NEXT; atom.global.add.u32 %r3, [count], 1; setp.ge.u32 %p2, %r3, 99;
    @%p2 bra NEXT; mad.wide.u32 %rd2, %r3, 4, %out; st.global.u32 [%rd2], %t;
    NEXT: add.u32 %r1, %r1, 1; setp.lt.u32 %p3, %r1, 4; @%p3 bra LOOP;"""
    assert check(body, prelude=".global .u32 count;", ctas=2).verdict == "clean"


@pytest.mark.parametrize(("second", "verdict"), [(1, "clean"), (0, "hazard")])
def test_pointers_that_pass_through_shared_memory_are_told_apart(second, verdict):
    body = """mad.wide.u32 %rd1, %cta, 4, %data; st.shared.v2.u64 [tile], {%rd1, %out};
    ld.shared.v2.u64 {%rd2, %rd3}, [tile]; st.global.u32 [%rd3+64], 0; ld.global.u32 %r1, [%rd2];
    mad.wide.u32 %rd4, %r1, 4, %out; st.global.u32 [%rd4], %cta;"""
    table = Buffer(data=bytes([0, 0, 0, 0, second, 0, 0, 0]))
    assert check(body, threads=1, ctas=2, args={0: table}).verdict == verdict


@pytest.mark.parametrize(
    "passing",
    [
        "st.shared.u64 [tile], %out; ld.shared.u64 %rd1, [tile];",
        "mov.b64 {%r3, %r4}, %out; shfl.sync.idx.b32 %r5, %r4, 0, 31, 1; mov.b64 %rd1, {%r3, %r5};",
    ],
)
def test_a_pointer_that_is_passed_on_still_leads_to_its_buffer(passing):
    body = f"""{passing} ld.global.u32 %r1, [%data];
    mad.wide.u32 %rd2, %r1, 4, %rd1; ld.global.u32 %r2, [%rd2];
    mad.wide.u32 %rd3, %cta, 4, %out; st.global.u32 [%rd3], %r2;"""
    assert check(body, threads=1, ctas=2).verdict == "incomplete"


@pytest.mark.parametrize("again", ["mov.u32 %r1, 0;", "ld.global.u32 %r1, [%data];"])
@pytest.mark.parametrize(("threads", "verdict"), [(64, "clean"), (63, "hazard")])
def test_an_unwritten_value_goes_when_its_register_is_written_again(again, threads, verdict):
    body = f"""ld.shared.u32 %r1, [%own]; setp.lt.u32 %p1, %t, {threads}; @%p1 {again}
    mad.wide.u32 %rd1, %t, 4, %out; st.global.u32 [%rd1], %r1;"""
    assert check(body).verdict == verdict


@pytest.mark.parametrize(
    "exchange",
    [
        "match.any.sync.b32 %r1, %cta, 1;",
        "activemask.b32 %r1;",
        "setp.eq.u32 %p1, %t, 0; vote.sync.ballot.b32 %r1, %p1, 1;",
        "redux.sync.add.u32 %r1, 1, 1;",
        "shfl.sync.idx.b32 %r1, 1, 0, 31, 1;",
    ],
)
def test_a_cta_of_one_thread_may_exchange_with_itself(exchange):
    body = f"{exchange} sub.u32 %r1, %r1, 1; mad.lo.u32 %r2, %r1, 65536, %tile; st.shared.u32 [%r2], 0;"
    assert check(body, threads=1).verdict == "clean"
