import pytest

from tests.scanner.samples import amd, found

GLOBAL, LDS = "global_load_dwordx2 v[2:3], v0, s[0:1]", "ds_read_b64 v[2:3], v0"
FLAT, SCALAR = "flat_load_dword v3, v[0:1]", "s_load_dwordx2 s[4:5], s[0:1], 0x0"
USE = "v_add_f32_e32 v9, s5, v3"
STORE, WRITE, READ = "global_store_dword v0, v1, s[0:1]", "ds_write_b32 v0, v1", "ds_read_b32 v5, v0"
TO_LDS = "buffer_load_dword v0, s[0:3], 0 offen lds"
DRAIN = "s_waitcnt vmcnt(0) lgkmcnt(0)"


@pytest.mark.parametrize(
    ("lines", "is_safe"),
    [
        ([GLOBAL], False),
        ([GLOBAL, "s_waitcnt vmcnt(0)"], True),
        ([GLOBAL, "s_waitcnt lgkmcnt(0)"], False),
        ([GLOBAL, "s_waitcnt vmcnt(1)"], False),
        ([GLOBAL, STORE, "s_waitcnt vmcnt(1)"], True),
        ([GLOBAL, TO_LDS, "s_waitcnt vmcnt(1)"], True),
        ([GLOBAL, "s_waitcnt 0"], True),
        ([GLOBAL, "s_waitcnt 0xc07f"], False),
        ([GLOBAL, "s_waitcnt expcnt(0) & vmcnt(0)"], True),
        ([GLOBAL, "s_barrier"], False),
        ([GLOBAL, *[STORE] * 62], False),
        ([GLOBAL, *[STORE] * 63], True),
        ([LDS, "s_waitcnt 0xc07f"], True),
        ([LDS, WRITE, "s_waitcnt lgkmcnt(1)"], True),
        ([LDS, "s_load_dword s9, s[0:1], 0x0", "s_waitcnt lgkmcnt(1)"], False),
        ([LDS, "global_load_lds_dword v[0:1], off", "s_waitcnt lgkmcnt(1)"], False),
        ([LDS, *[WRITE] * 14], False),
        ([LDS, *[WRITE] * 15], True),
        ([SCALAR, "s_load_dword s9, s[0:1], 0x0", "s_waitcnt lgkmcnt(1)"], False),
        ([SCALAR, "s_waitcnt lgkmcnt(0)"], True),
        ([FLAT, "s_waitcnt vmcnt(0)"], False),
        ([FLAT, STORE, "s_waitcnt vmcnt(1) lgkmcnt(0)"], False),
        ([FLAT, DRAIN], True),
        (["global_atomic_add v3, v0, v1, s[0:1] sc0"], False),
        (["global_atomic_add v3, v1, s[0:1]"], True),
        (["buffer_atomic_cmpswap v[2:3], v0, s[0:3], 0 offen sc0"], True),
        (["buffer_load_dword v3, s[0:3], 0 offen lds"], True),
        (["ds_bpermute_b32 v3, v0, v1"], False),
        ([GLOBAL, "s_mov_b64 exec, vcc", "s_cbranch_execz .Lpast", "s_waitcnt vmcnt(0)", ".Lpast:"], False),
        ([GLOBAL, "s_swappc_b64 s[30:31], s[16:17]"], True),
    ],
)
def test_a_loaded_register_needs_the_right_wait(lines, is_safe):
    assert found(amd(*lines, USE)) == ([] if is_safe else [("missing-waitcnt", "error", 0, len(lines))])


@pytest.mark.parametrize(
    ("first", "second", "is_safe"),
    [
        (GLOBAL, GLOBAL, True),
        (LDS, LDS, True),
        (GLOBAL, LDS, False),
        (SCALAR, SCALAR, False),
        (LDS, "v_mov_b32 v2, 0", False),
    ],
)
def test_only_a_load_of_the_same_queue_may_overwrite(first, second, is_safe):
    assert (not amd(first, second).errors) == is_safe


def test_the_report_names_the_wait_that_would_do():
    (finding,) = amd(".Lloop:", USE, GLOBAL, STORE, STORE, "s_cbranch_scc1 .Lloop").findings
    assert finding.accesses[1].detail.endswith(
        "reads v3 with no `s_waitcnt vmcnt(2)` before it (CDNA guides, 4.4)"
    )


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([WRITE, "s_barrier", READ], ("error", 0, 1)),
        ([WRITE, "s_barrier", DRAIN, READ], ("error", 0, 1)),
        ([WRITE, WRITE, "s_waitcnt lgkmcnt(1)", "s_barrier", READ], ("error", 1, 3)),
        ([WRITE, DRAIN, "s_barrier", READ], None),
        ([WRITE, READ], None),
        ([WRITE, "s_barrier", DRAIN, "s_barrier", READ], ("warning", 0, 1)),
        ([READ, "s_barrier", WRITE], ("error", 0, 1)),
        ([READ, "s_barrier", "s_barrier", WRITE], ("warning", 0, 2)),
        ([READ, "s_barrier", TO_LDS], ("error", 0, 1)),
        ([READ, "s_barrier", DRAIN, "s_barrier", WRITE], None),
        (["ds_swizzle_b32 v5, v1 offset:swizzle(SWAP,16)", "s_barrier", WRITE], None),
    ],
)
def test_lds_operations_at_a_barrier(lines, expected):
    assert found(amd(*lines)) == ([("lds-pending-at-barrier", *expected)] if expected else [])


def pipeline(in_loop, after_loop):
    step = ["s_waitcnt lgkmcnt(0)", "s_barrier"]
    loop = [".Lloop:", in_loop, *step, TO_LDS, READ, "s_cbranch_scc1 .Lloop"]
    return [TO_LDS, TO_LDS, *loop, after_loop, *step, READ]


@pytest.mark.parametrize(
    ("lines", "is_safe"),
    [
        ([TO_LDS, READ], False),
        ([TO_LDS, "s_waitcnt lgkmcnt(0)", "s_barrier", READ], False),
        (["global_load_lds_dwordx4 v[0:1], off", "s_barrier", "s_waitcnt vmcnt(0)", READ], False),
        ([TO_LDS, "s_waitcnt vmcnt(1)", "s_barrier", READ], False),
        ([TO_LDS, "s_waitcnt vmcnt(0)", READ], True),
        ([TO_LDS, "s_waitcnt vmcnt(0)", "s_barrier", READ], True),
        ([TO_LDS, TO_LDS, "s_waitcnt vmcnt(1)", "s_barrier", READ], True),
        ([TO_LDS, "s_barrier", "s_waitcnt vmcnt(0)", "s_barrier", READ], True),
        ([TO_LDS, WRITE, "s_waitcnt lgkmcnt(0)", "s_barrier", READ, DRAIN, "s_barrier", READ], True),
        (
            [".Lloop:", TO_LDS, "s_waitcnt vmcnt(1) lgkmcnt(0)", "s_barrier", READ, "s_cbranch_scc1 .Lloop"],
            False,
        ),
        (pipeline("s_waitcnt vmcnt(1)", "s_waitcnt vmcnt(0)"), True),
        (pipeline("s_waitcnt vmcnt(2)", "s_waitcnt vmcnt(0)"), False),
        ([TO_LDS, DRAIN, *pipeline("s_nop 0", "s_waitcnt vmcnt(0)")], False),
        ([TO_LDS, DRAIN, *pipeline("s_waitcnt vmcnt(0)", "s_nop 0")], False),
    ],
)
def test_loads_straight_into_lds(lines, is_safe):
    codes = {(each.code, each.severity) for each in amd(*lines).findings}
    assert codes == (set() if is_safe else {("lds-load-not-awaited", "error")})


def test_a_deep_pipeline_may_end_with_a_spare_load_in_flight():
    (finding,) = amd(*pipeline("s_waitcnt vmcnt(1)", "s_nop 0")).findings
    assert (finding.code, finding.severity) == ("lds-load-not-awaited", "warning")


def test_coverage_says_that_addresses_are_not_analysed():
    assert "addresses in LDS were not analysed" in amd().coverage.skipped[0]


@pytest.mark.parametrize(
    ("load", "distance", "severity"), [(LDS, 127, "error"), (LDS, 128, "warning"), (GLOBAL, 1000, "error")]
)
def test_only_a_use_long_after_an_lds_read_rests_on_timing(load, distance, severity):
    result = amd(load, *["v_mov_b32_e32 v20, 0"] * distance, USE)
    assert found(result) == [("missing-waitcnt", severity, 0, distance + 1)]


def test_a_use_that_needs_two_branches_to_agree_is_undecided():
    skipped_wait = ["s_cbranch_scc1 .Lwaited", DRAIN, ".Lwaited:"]
    assert amd(GLOBAL, *skipped_wait, USE).verdict == "hazard"
    result = amd(GLOBAL, *skipped_wait, "s_cbranch_scc1 .Lend", USE, ".Lend:")
    assert (result.verdict, [each.severity for each in result.findings]) == ("incomplete", ["warning"])


def test_writes_left_pending_at_several_barriers_are_taken_for_a_pipeline():
    stage = [WRITE, "s_barrier", READ, "s_waitcnt lgkmcnt(0)"]
    assert [each.severity for each in amd(*stage).findings] == ["error"]
    assert [each.severity for each in amd(*stage, "s_barrier", *stage).findings] == ["warning"] * 2
