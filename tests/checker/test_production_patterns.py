"""What production kernels rely on, each beside the nearest thing that is a fault."""

import pytest

from tests.checker.support import check, errors
from unrace.model.launch import Buffer, TensorMap

ONE = "setp.eq.u32 %p1, %t, 0;"
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
PAIR = {"ctas": 2, "cluster": (2, 1, 1)}
TENSOR_LOAD = "cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes"


def wait(place, parity, label):
    return f"{label}: mbarrier.try_wait.parity.shared.b64 %p9, [{place}], {parity}; @!%p9 bra {label};"


def severities(result):
    return {(finding.code, finding.severity) for finding in result.findings}


def test_one_instruction_may_release_a_stage_in_both_ctas():
    body = f"""{ONE} @%p1 mbarrier.init.shared.b64 [bars], 2; {CLUSTER_SYNC}
    setp.lt.u32 %p2, %t, 2; mov.u32 %r2, bars; mapa.shared::cluster.u32 %r3, %r2, %t; mov.u32 %r4, 0;
    LOOP: @%p2 mbarrier.arrive.shared::cluster.b64 _, [%r3]; and.b32 %r5, %r4, 1; {{}}
    add.u32 %r4, %r4, 1; setp.lt.u32 %p3, %r4, 5; @%p3 bra LOOP; {CLUSTER_SYNC}"""
    assert not check(body.format(wait("bars", "%r5", "SPIN")), threads=32, **PAIR).findings
    assert errors(check(body.format(""), threads=32, **PAIR)) == {"early-phase"}


def test_a_warp_may_set_up_a_barrier_and_store_a_tile_with_all_its_lanes():
    body = """mbarrier.init.shared.b64 [bars], 1; st.shared.u32 [%own], %t; fence.proxy.async; bar.sync 0;
    cp.async.bulk.global.shared::cta.bulk_group [%out], [tile], 128;
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    assert not check(body, threads=32).findings


@pytest.mark.parametrize(("storing_warps", "expected"), [(2, set()), (3, {"operand-overwritten"})])
def test_an_mma_may_read_past_a_short_tile_into_rows_that_nobody_takes(storing_warps, expected):
    """A has 32 rows of its own. The next 32 lie in a buffer that warp 0 writes."""
    body = f"""shr.u32 %r2, %tile, 4; cvt.u64.u32 %rd1, %r2; or.b64 %rd1, %rd1, 0x1000080000;
    wgmma.mma_async.sync.aligned.m64n8k8.f32.tf32.tf32 {{%f1, %f2, %f3, %f4}}, %rd1, %rd1, 1, 1, 1;
    {ONE} @%p1 st.shared.u32 [tile+1024], 0;
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
    setp.lt.u32 %p2, %warp, {storing_warps}; @%p2 st.shared.f32 [%own+4096], %f1;"""
    assert errors(check(body, threads=128)) == expected


@pytest.mark.parametrize(
    ("read_back", "expected"),
    [
        ("ld.shared.u32 %r1, [%own];", {("missing-proxy-fence-after-read", "warning")}),
        ("", {("missing-proxy-fence", "error")}),
    ],
)
def test_a_copy_over_dead_data_is_only_a_warning(read_back, expected):
    body = f"""{ONE} @%p1 mbarrier.init.shared.b64 [bars], 1; st.shared.u32 [%own], %t; {read_back}
    bar.sync 0;    @%p1 mbarrier.arrive.expect_tx.shared.b64 _, [bars], 256;
    @%p1 {TENSOR_LOAD} [tile], [%data, {{0, 0}}], [bars]; {wait("bars", 0, "SPIN")}"""
    assert severities(check(body, args={0: TensorMap(32, box=(4, 16))})) == expected


@pytest.mark.parametrize(("offset", "expected"), [(0, set()), (128, {"missing-tensor-map-fence"})])
def test_an_acquire_covers_only_the_map_that_it_names(offset, expected):
    body = f"""mbarrier.init.shared.b64 [bars], 1; mbarrier.arrive.expect_tx.shared.b64 _, [bars], 256;
    tensormap.replace.tile.global_address.global.b1024.b64 [%data], %out;
    fence.proxy.tensormap::generic.release.gpu;
    fence.proxy.tensormap::generic.acquire.gpu [%data+{offset}], 128;
    {TENSOR_LOAD} [tile], [%data, {{0, 0}}], [bars]; {wait("bars", 0, "SPIN")}"""
    assert errors(check(body, threads=1, args={0: TensorMap(32, box=(4, 16))})) == expected


def test_a_commit_after_inval_is_a_warning():
    body = """mbarrier.init.shared.b64 [bars], 1;
    tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [bars];
    mbarrier.inval.shared.b64 [bars];"""
    assert severities(check(body, threads=1, target="sm_100a")) == {("mbarrier-misuse", "warning")}


def test_a_read_only_field_of_a_struct_keeps_its_contents():
    """The struct's address is taken, and its other pointer is written through."""
    body = """mov.b64 %rd1, data; add.s64 %rd2, %rd1, 8; ld.param.u64 %rd3, [%rd2+-8];
    ld.global.u32 %r2, [%rd3];
    st.global.u32 [%out], 0; setp.lt.u32 %p2, %t, %r2; @%p2 st.shared.u32 [tile], %t;"""
    assert check(body, args={0: Buffer(data=bytes([1, 0, 0, 0]))}).verdict == "clean"
    assert check(body, args={0: Buffer(data=bytes([2, 0, 0, 0]))}).verdict == "hazard"


@pytest.mark.parametrize(
    ("fence", "poll", "severity"),
    [
        ("fence.acq_rel.gpu;", "atom.global.cas.b32 %r1, [%data], 1, 0;", "warning"),
        ("fence.acq_rel.gpu;", "atom.global.add.u32 %r1, [%data], 0;", "warning"),
        ("fence.acq_rel.gpu;", "ld.relaxed.gpu.global.b32 %r1, [%data];", "error"),
        ("", "atom.global.cas.b32 %r1, [%data], 1, 0;", "error"),
    ],
)
def test_a_released_flag_may_be_taken_with_a_relaxed_atomic(fence, poll, severity):
    body = f"""setp.eq.u32 %p1, %cta, 1; @%p1 bra SPIN;
    st.global.u32 [%out], 7; {fence} red.relaxed.gpu.global.add.s32 [%data], 1; ret;
    SPIN: {poll} setp.ne.u32 %p2, %r1, 1; @%p2 bra SPIN; ld.global.u32 %r2, [%out];"""
    result = check(body, threads=1, ctas=2, args={0: Buffer(data=bytes(4))})
    assert severities(result) == {("global-race", severity)}


@pytest.mark.parametrize(
    ("reader", "expected"),
    [
        ("%p1", {("unfinished-write", "warning")}),
        ("%p2", {("unfinished-write", "error"), ("tensor-memory-misuse", "error")}),
    ],
)
def test_only_the_warp_that_stored_may_load_tensor_memory_without_waiting(reader, expected):
    body = f"""setp.eq.u32 %p1, %warp, 0; setp.eq.u32 %p2, %warp, 4;
    @%p1 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [bars], 32;
    bar.sync 0; ld.shared.u32 %r1, [bars]; @%p1 tcgen05.st.sync.aligned.32x32b.x1.b32 [%r1], {{%t}};
    bar.sync 0; @{reader} tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%r2}}, [%r1]; tcgen05.wait::ld.sync.aligned;
    bar.sync 0; @%p1 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r1, 32;"""
    assert severities(check(body, threads=160, target="sm_100a")) == expected


@pytest.mark.parametrize(
    ("before", "after", "keep", "expected"),
    [(1, 0, 0, set()), (0, 1, 0, {"read-write-race"}), (1, 0, 1, {"read-write-race"})],
)
def test_one_thread_may_release_what_its_warpgroup_read_before_a_finished_mma(before, after, keep, expected):
    read = "ld.shared.u32 %r1, [%own+8192];"
    body = f"""{ONE} @%p1 mbarrier.init.shared.b64 [bars], 1; bar.sync 0;
    setp.eq.u32 %p2, %warp, 4; @%p2 bra PRODUCER; {read * before}
    cvt.u64.u32 %rd1, %tile; shr.u64 %rd1, %rd1, 4; wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k8.f32.tf32.tf32 {{%f1, %f2, %f3, %f4}}, %rd1, %rd1, 1, 1, 1;
    wgmma.commit_group.sync.aligned; {read * after} wgmma.wait_group.sync.aligned {keep};
    @%p1 mbarrier.arrive.shared.b64 _, [bars]; ret;
    PRODUCER: {wait("bars", 0, "SPIN")} st.shared.u32 [%own+7808], %t;"""
    assert errors(check(body, threads=160)) == expected


@pytest.mark.parametrize(("expected_bytes", "verdict"), [(2048, "clean"), (4096, "hazard")])
def test_an_im2col_copy_brings_its_channels_for_each_pixel(expected_bytes, verdict):
    body = f"""mbarrier.init.shared.b64 [bars], 1;
    mbarrier.arrive.expect_tx.shared.b64 _, [bars], {expected_bytes};
    cp.async.bulk.tensor.3d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes.multicast::cluster
    [tile], [%data, {{0, 0, 0}}], [bars], {{0}}, 1; {wait("bars", 0, "SPIN")}"""
    assert check(body, threads=1, args={0: TensorMap(16, box=(64, 16))}).verdict == verdict


def test_a_table_may_be_indexed_by_what_a_scheduler_left_in_shared_memory():
    body = f"""{ONE} @%p1 st.shared.u32 [bars], 4; bar.sync 0; ld.shared.u32 %r1, [bars];
    cvt.u64.u32 %rd1, %r1; add.u64 %rd1, %rd1, %data; ld.global.u32 %r2, [%rd1];
    add.u32 %r3, %own, %r2; st.shared.u32 [%r3], %t; ld.shared.u32 %r4, [%own];"""
    verdicts = [
        check(body, args={0: Buffer(data=bytes([0, 0, 0, 0, step, 0, 0, 0]))}).verdict for step in (0, 4)
    ]
    assert verdicts == ["clean", "hazard"]


@pytest.mark.parametrize(("expecting", "expected"), [("%p1", set()), ("%p2", {"early-phase"})])
def test_more_bytes_may_be_expected_after_the_arrival_until_a_copy_starts(expecting, expected):
    copy = "@%p1 cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes"
    body = f"""{ONE} setp.eq.u32 %p2, %t, 1; @%p1 mbarrier.init.shared.b64 [bars], 1; bar.sync 0;
    @%p1 mbarrier.arrive.expect_tx.shared.b64 _, [bars], 64;
    @{expecting} mbarrier.expect_tx.shared.b64 [bars], 64;
    {copy} [tile], [%data], 64, [bars]; {copy} [tile+64], [%data], 64, [bars]; {wait("bars", 0, "SPIN")}"""
    assert errors(check(body)) == expected


@pytest.mark.parametrize(("read", "severity"), [("", "warning"), ("ld.shared.u32 %r1, [tile];", "error")])
def test_copies_may_overlap_in_bytes_that_nothing_reads(read, severity):
    copy = "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [tile], [%data], 64, [bars];"
    body = f"""mbarrier.init.shared.b64 [bars], 1; mbarrier.arrive.expect_tx.shared.b64 _, [bars], 128;
    {copy} {copy} {wait("bars", 0, "SPIN")} {read}"""
    assert severities(check(body, threads=1)) == {("unfinished-write", severity)}


def test_rounds_may_mix_on_a_barrier_that_nothing_waits_on():
    assert severities(check("bar.arrive 1, 64;", threads=128)) == {("mixed-barrier-rounds", "warning")}


@pytest.mark.parametrize(("early", "late", "severity"), [(1, 0, "warning"), (0, 1, "error")])
def test_a_relaxed_cluster_barrier_passes_on_only_a_copy_that_was_awaited(early, late, severity):
    finish = "cp.async.wait_all;"
    body = f"""{ONE} @%p1 cp.async.ca.shared.global [tile], [%data], 4; {finish * early}
    barrier.cluster.arrive.relaxed; barrier.cluster.wait; {finish * late} ld.shared.u32 %r1, [tile];"""
    assert {finding.severity for finding in check(body).findings} == {severity}


@pytest.mark.parametrize(("threads", "expected"), [(32, set()), (64, {"mbarrier-misuse"})])
def test_a_lane_may_use_at_once_a_barrier_that_only_its_warp_has_set_up(threads, expected):
    body = f"{ONE} mbarrier.init.shared.b64 [bars], 1; @%p1 mbarrier.arrive.shared.b64 _, [bars];"
    assert errors(check(body, threads=threads)) == expected


@pytest.mark.parametrize(("peeked", "verdict"), [(0, "clean"), (1, "incomplete")])
def test_a_peek_must_be_for_the_phase_of_the_wait_that_it_skips(peeked, verdict):
    body = f"""mbarrier.init.shared.b64 [bars], 1; mbarrier.arrive.shared.b64 _, [bars];
    mbarrier.try_wait.parity.shared.b64 %p2, [bars], {peeked}; @%p2 bra DONE;
    {wait("bars", 0, "SPIN")} DONE:"""
    assert check(body, threads=1).verdict == verdict


@pytest.mark.parametrize(("peeked", "verdict"), [(0, "clean"), (1, "incomplete")])
@pytest.mark.parametrize(
    "between", ["@!%p1 bra DONE;", "mbarrier.try_wait.parity.shared.b64 %p3, [bars], 0; @%p3 bra DONE;"]
)
def test_a_peek_is_remembered_past_a_branch_or_another_peek(between, peeked, verdict):
    body = f"""{ONE} @%p1 mbarrier.init.shared.b64 [bars], 1; bar.sync 0;
    @%p1 mbarrier.arrive.shared.b64 _, [bars];
    mbarrier.try_wait.parity.shared.b64 %p2, [bars], {peeked}; @%p2 bra DONE; {between}
    {wait("bars", 0, "SPIN")} DONE:"""
    assert check(body, threads=32).verdict == verdict


@pytest.mark.parametrize(
    ("second", "verdict"), [("%p2", "clean"), ("%p3", "incomplete")], ids=["overwritten", "kept"]
)
def test_a_peek_counts_until_its_answer_is_overwritten(second, verdict):
    body = f"""mbarrier.init.shared.b64 [bars], 1; mbarrier.arrive.shared.b64 _, [bars];
    mbarrier.try_wait.parity.shared.b64 %p2, [bars], 1;
    mbarrier.try_wait.parity.shared.b64 {second}, [bars], 0;
    @%p2 bra DONE; @{second} bra DONE; {wait("bars", 0, "SPIN")} DONE:"""
    assert check(body, threads=1).verdict == verdict


def test_a_peek_at_the_end_of_a_pipelines_loop_does_not_wait():
    body = f"""{ONE} @%p1 mbarrier.init.shared.b64 [bars], 1; bar.sync 0;
    mov.u32 %r1, 0; mov.u32 %r2, 1; setp.eq.u32 %p2, 0, 0;
    LOOP: @%p2 bra READY; {wait("bars", 0, "SPIN")}
    READY: @!%p1 bra NEXT; st.shared.u32 [tile], %t;
    NEXT: mbarrier.try_wait.parity.shared.b64 %p2, [bars], 0;
    add.u32 %r1, %r1, 1; setp.lt.u32 %p3, %r1, %r2; @%p3 bra LOOP;"""
    assert check(body).verdict == "clean"


def test_a_loop_on_unknown_data_may_store_where_values_are_followed():
    body = """st.shared.u32 [bars], 4; ld.shared.u32 %r1, [bars]; add.u32 %r2, %r1, %tile;
    st.shared.u32 [%r2], 0;
    ld.global.u32 %r3, [%data]; setp.eq.u32 %p2, %r3, 0;
    LOOP: st.shared.u32 [%own+64], %t; @%p2 bra LOOP;"""
    assert check(body, threads=1).verdict == "clean"


@pytest.mark.parametrize(
    ("use", "severity"),
    [
        ("", "warning"),
        ("shfl.sync.bfly.b32 %r3, %r3, 1, 31, -1;", "warning"),
        ("mul.wide.u32 %rd2, %t, 4; add.u64 %rd2, %rd2, %out; st.global.u32 [%rd2], %r3;", "error"),
        ("setp.eq.u32 %p1, 0, 0;", "error"),
    ],
)
def test_spare_warps_may_load_what_is_updated_in_place(use, severity):
    body = f"""and.b32 %r1, %t, 31; mul.wide.u32 %rd1, %r1, 4; add.u64 %rd1, %rd1, %data;
    setp.eq.u32 %p1, %warp, 0; ld.global.u32 %r2, [%rd1]; add.u32 %r3, %r2, 1; {use}
    @%p1 st.global.u32 [%rd1], %r3;"""
    assert severities(check(body)) == {("global-race", severity)}


def test_a_spare_warps_value_is_followed_round_a_loop():
    body = """and.b32 %r1, %t, 31; mul.wide.u32 %rd1, %r1, 4; add.u64 %rd1, %rd1, %data;
    setp.eq.u32 %p1, %warp, 0; mov.u32 %r2, 0; mov.u32 %r4, 0; mov.u32 %r5, 0;
    mul.wide.u32 %rd2, %t, 4; add.u64 %rd2, %rd2, %out;
    LOOP: st.global.u32 [%rd2], %r4; mov.u32 %r4, %r2;
    ld.global.u32 %r2, [%rd1]; add.u32 %r3, %r2, 1; @%p1 st.global.u32 [%rd1], %r3; bar.sync 0;
    add.u32 %r5, %r5, 1; setp.lt.u32 %p2, %r5, 4; @%p2 bra LOOP;"""
    assert severities(check(body)) == {("global-race", "error")}


@pytest.mark.parametrize(
    ("base_offset", "transposed", "gap"), [(0, 0, None), (1, 0, "no base offset"), (0, 1, "K-major")]
)
def test_an_absolute_leading_address_is_followed_only_where_the_manual_allows(base_offset, transposed, gap):
    descriptor = 2 << 61 | 1 << 52 | base_offset << 49 | 1 << 46 | 64 << 32 | 128 << 16 | 64
    shape = (64 >> 4) << 24 | (8 >> 3) << 17 | transposed << 15
    body = f"""{ONE} tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [bars+8], 32; bar.sync 0;
    ld.shared.u32 %r1, [bars+8]; mov.u64 %rd1, {descriptor}; mov.u32 %r2, {shape};
    @%p1 tcgen05.mma.cta_group::1.kind::f16 [%r1], %rd1, %rd1, %r2, 0;"""
    reasons = [each.reason for each in check(body, threads=32, target="sm_103a").gaps]
    assert [gap in reason for reason in reasons] == [True] * bool(gap)
