"""Broken and fixed twins for what orders memory on gfx942 and gfx950."""

import pytest

from tests.isa.amd.listings import checked, outcome

WAIT, BARRIER, LANDED = "s_waitcnt lgkmcnt(0)", "s_barrier", "s_waitcnt vmcnt(0)"
WRITE = "ds_write_b32 v1, v0"
OTHER_WAVE, OTHER_LANE = "v_xor_b32_e32 v2, 0x100, v1", "v_xor_b32_e32 v2, 0x84, v1"
READ = "ds_read_b32 v3, v2"
SLOT = "v_readfirstlane_b32 s8, v1|s_nop 4|s_mov_b32 m0, s8|s_nop 0"
LOAD, NEXT_LOAD = "global_load_lds_dword v1, s[4:5]", "global_load_lds_dword v1, s[4:5] offset:512"
FLAT_WRITE = "s_mov_b64 s[8:9], src_shared_base|v_mov_b32 v4, v1|v_mov_b32 v5, s9|flat_store_dword v[4:5], v0"
STORE = "global_store_dword v1, v0, s[6:7]"
DESCRIPTOR = "s_mov_b64 s[8:9], s[6:7]|s_mov_b32 s11, 0x27000|s_movk_i32 s10, {}"
TILE = "s_lshl_b32 s12, s2, {}|buffer_store_dword v0, v1, s[8:11], s12 offen"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([OTHER_WAVE, WRITE, WAIT, BARRIER, READ], "clean"),
        ([OTHER_WAVE, WRITE, WAIT, READ], ["read-write-race"]),
        ([OTHER_WAVE, WRITE, BARRIER, READ], ["unfinished-write"]),
        ([OTHER_LANE, WRITE, READ, WRITE], "clean"),
        ([OTHER_LANE, WRITE, BARRIER, READ], "clean"),
        ([OTHER_WAVE, WRITE, f"{WRITE} offset:512", "s_waitcnt lgkmcnt(1)", BARRIER, READ], "clean"),
        (
            [OTHER_WAVE, f"{WRITE} offset:512", WRITE, "s_waitcnt lgkmcnt(1)", BARRIER, READ],
            ["unfinished-write"],
        ),
        ([OTHER_WAVE, WRITE, *[f"{WRITE} offset:512"] * 15, BARRIER, READ], "clean"),
        ([OTHER_WAVE, WRITE, WAIT, BARRIER, READ, BARRIER, WRITE], ["operand-overwritten"]),
        ([OTHER_WAVE, FLAT_WRITE, WAIT, BARRIER, READ], "clean"),
        ([OTHER_WAVE, FLAT_WRITE, BARRIER, READ], ["unfinished-write"]),
        (["v_and_b32_e32 v1, 0x1f8, v1", WRITE], ["write-write-race"]),
        (["ds_write2st64_b32 v1, v0, v0 offset1:2"], "clean"),
        (["ds_write2st64_b32 v1, v0, v0 offset1:1"], ["write-write-race"]),
        ([f"{WRITE} offset:3584"], "clean"),
        ([f"{WRITE} offset:3588"], ["out-of-bounds"]),
        (["v_lshlrev_b32_e32 v1, 4, v0", "ds_write_b128 v1, v[0:3] offset:4"], "clean"),
    ],
)
def test_lds(lines, expected):
    assert outcome(checked("|".join(lines))) == expected


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([OTHER_LANE, LOAD, LANDED, READ], "clean"),
        ([OTHER_LANE, LOAD, WAIT, READ], ["unfinished-write"]),
        ([OTHER_WAVE, LOAD, LANDED, BARRIER, READ], "clean"),
        ([OTHER_WAVE, LOAD, BARRIER, LANDED, READ], ["unfinished-write"]),
        ([OTHER_WAVE, LOAD, NEXT_LOAD, "s_waitcnt vmcnt(1)", BARRIER, READ], "clean"),
        ([OTHER_WAVE, LOAD, STORE, "s_waitcnt vmcnt(1)", BARRIER, READ], "clean"),
        ([OTHER_WAVE, NEXT_LOAD, LOAD, "s_waitcnt vmcnt(1)", BARRIER, READ], ["wrong-wait-count"]),
        ([OTHER_LANE, LOAD, LANDED, READ, WAIT, LOAD], "clean"),
        ([OTHER_LANE, LOAD, LANDED, READ, LOAD], ["operand-overwritten"]),
        ([LOAD, LOAD], "clean"),
    ],
)
def test_loads_into_lds(lines, expected):
    assert outcome(checked("|".join([SLOT, *lines]))) == expected


@pytest.mark.parametrize(
    ("lines", "ctas", "expected"),
    [
        ([STORE, OTHER_LANE, "global_load_dword v3, v2, s[6:7]"], 1, "clean"),
        ([STORE, OTHER_WAVE, "global_load_dword v3, v2, s[6:7]"], 1, ["global-race"]),
        ([STORE, OTHER_WAVE, BARRIER, "global_load_dword v3, v2, s[6:7]"], 1, "clean"),
        ([DESCRIPTOR.format(512), TILE.format(9)], 4, "clean"),
        ([DESCRIPTOR.format(512), TILE.format(8)], 4, ["global-race"]),
        ([DESCRIPTOR.format(256), TILE.format(8)], 4, "clean"),
        ([DESCRIPTOR.format(260), TILE.format(8)], 4, ["global-race"]),
        (["s_load_dword s8, s[6:7], 0x0", WAIT, BARRIER, STORE], 1, "clean"),
        ([STORE, LANDED, BARRIER, "s_load_dword s8, s[6:7], 0x0"], 1, ["non-coherent-read"]),
        (["global_atomic_add v1, v0, s[6:7]"], 4, "clean"),
        (["global_atomic_add_f32 v1, v0, s[6:7]"], 4, ["unordered-float-reduction"]),
    ],
)
def test_global_memory(lines, ctas, expected):
    assert outcome(checked("|".join(lines), ctas=ctas)) == expected


HANDOFF = """
    v_mov_b32_e32 v2, 0|v_mov_b32_e32 v3, 1|v_cmp_eq_u32_e32 vcc, 0, v0|s_cmp_lg_u32 s2, 0
    s_cbranch_scc1 .Lwait
    global_store_dword v1, v0, s[6:7]
    buffer_wbl2 sc1|s_waitcnt vmcnt(0)
    s_and_saveexec_b64 s[8:9], vcc|global_store_dword v2, v3, s[4:5] sc1|s_endpgm
    .Lwait:|s_and_saveexec_b64 s[8:9], vcc
    .Lspin:|global_load_dword v4, v2, s[4:5] sc1|s_waitcnt vmcnt(0) lgkmcnt(0)
    v_cmp_eq_u32_e32 vcc, 0, v4|s_cbranch_vccnz .Lspin
    buffer_inv sc1
    s_or_b64 exec, exec, s[8:9]|global_load_dword v5, v1, s[6:7]
"""


@pytest.mark.parametrize("removed", ["", "buffer_wbl2 sc1|", "|s_waitcnt vmcnt(0)\n", "buffer_inv sc1"])
def test_a_flag_needs_its_write_back_its_wait_and_its_invalidation(removed):
    result = checked(HANDOFF.replace(removed, "\n") if removed else HANDOFF, 64, 2, source=bytes(4))
    assert (outcome(result) == "clean") == (not removed)
    assert not result.gaps


@pytest.mark.parametrize(
    ("access", "expected"),
    [("global_store_dword v1, v0,", ["global-race"]), ("global_load_dword v6, v1,", "clean")],
)
def test_a_write_back_that_is_not_waited_for_releases_loads_but_not_stores(access, expected):
    body = HANDOFF.replace("buffer_wbl2 sc1|s_waitcnt vmcnt(0)", "s_waitcnt vmcnt(0)|buffer_wbl2 sc1")
    body = body.replace("global_store_dword v1, v0,", access).replace(
        "global_load_dword v5, v1,", "global_store_dword v1, v3,"
    )
    assert outcome(checked(body, 64, 2, source=bytes(4))) == expected


@pytest.mark.parametrize("moved", ["", "after the barrier"])
def test_one_wave_can_signal_for_all_that_wrote_back_before_a_barrier(moved):
    between = [BARRIER, LANDED] if moved else [LANDED, BARRIER]
    body = HANDOFF.replace("sc1|s_waitcnt vmcnt(0)\n", "|".join(["sc1", *between]) + "\n")
    body = body.replace("buffer_inv sc1", "s_or_b64 exec, exec, s[8:9]|s_barrier|buffer_inv sc1")
    assert checked(body, 128, 2, source=bytes(4)).verdict == ("hazard" if moved else "clean")


@pytest.mark.parametrize(
    ("store", "between", "load", "expected"),
    [
        ("sc0 sc1", [LANDED, BARRIER], "sc0 sc1", "clean"),
        ("sc0 sc1", [BARRIER], "sc0 sc1", "hazard"),
        ("sc0 sc1", [BARRIER, LANDED], "sc0 sc1", "hazard"),
        ("", [LANDED, BARRIER], "sc0 sc1", "hazard"),
        ("sc0", [LANDED, BARRIER], "sc0 sc1", "hazard"),
        ("sc0 sc1", [LANDED, BARRIER], "", "hazard"),
    ],
)
def test_data_that_passes_the_caches_needs_only_its_own_waves_wait(store, between, load, expected):
    body = HANDOFF.replace("buffer_wbl2 sc1|s_waitcnt vmcnt(0)", "|".join(between))
    body = body.replace("buffer_inv sc1", "s_or_b64 exec, exec, s[8:9]|s_barrier")
    body = body.replace("v0, s[6:7]", f"v0, s[6:7] {store}").replace("v1, s[6:7]", f"v1, s[6:7] {load}")
    assert checked(body, 128, 2, source=bytes(4)).verdict == expected


def test_a_flag_that_nobody_sets_is_a_hang():
    assert outcome(checked(HANDOFF.replace("v3, 1", "v3, 0"), 64, 2, source=bytes(4))) == ["hang"]


LDS_HANDOFF = """
    v_mov_b32_e32 v2, 0|v_mov_b32_e32 v3, {}|ds_write_b32 v2, v2 offset:1024|s_waitcnt lgkmcnt(0)|s_barrier
    v_readfirstlane_b32 s8, v0|s_cmp_lg_u32 s8, 0|s_cbranch_scc1 .Lspin
    {}|s_endpgm
    .Lspin:|ds_read_b32 v4, v2 offset:1024|s_waitcnt lgkmcnt(0)
    v_cmp_eq_u32_e32 vcc, 0, v4|s_cbranch_vccnz .Lspin
    v_and_b32_e32 v5, 0xfc, v1|ds_read_b32 v5, v5
"""
SET_FLAG = "ds_write_b32 v2, v3 offset:1024"


@pytest.mark.parametrize(
    ("value", "order", "expected"),
    [
        (1, [WRITE, SET_FLAG], "clean"),
        (1, [SET_FLAG, WRITE], ["read-write-race"]),
        (0, [WRITE, SET_FLAG], ["hang"]),
    ],
)
def test_a_flag_in_lds(value, order, expected):
    assert outcome(checked(LDS_HANDOFF.format(value, "|".join(order)))) == expected


@pytest.mark.parametrize(("step", "expected"), [(64, "clean"), (63, ["global-race"])])
def test_a_whole_wave_waits_for_its_first_lanes_atomic(step, expected):
    body = f"""v_and_b32_e32 v1, 63, v0|v_cmp_eq_u32_e32 vcc, 0, v1|v_mov_b32_e32 v2, 0
        v_mov_b32_e32 v3, {step}
        s_and_saveexec_b64 s[8:9], vcc|global_atomic_add v2, v2, v3, s[4:5] sc0
        s_or_b64 exec, exec, s[8:9]|s_waitcnt vmcnt(0)|v_readfirstlane_b32 s8, v2|s_nop 1
        v_add_lshl_u32 v1, s8, v1, 2|{STORE}"""
    assert outcome(checked(body, 128, 2, source=bytes(4))) == expected


@pytest.mark.parametrize(("threads", "expected"), [(64, "clean"), (128, "incomplete")])
def test_a_lone_wave_agrees_on_a_branch_on_data(threads, expected):
    body = f"""global_load_dword v2, v1, s[4:5]|{LANDED}|v_cmp_lt_f32_e32 vcc, 0, v2
        s_cbranch_vccz .Lend|s_barrier|.Lend:"""
    assert outcome(checked(body, threads)) == expected


def test_a_wave_that_has_ended_is_not_waited_for():
    ends = "v_readfirstlane_b32 s8, v0|s_cmp_eq_u32 s8, 0|s_cbranch_scc0 .Lon|s_endpgm|.Lon:"
    assert outcome(checked(f"{ends}|{BARRIER}|{STORE}")) == "clean"


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("image_store v0, v1, s[8:15]", "not an instruction of this target"),
        ("ds_mskor_b32 v1, v0, v0", "no rule for the instruction ds_mskor_b32"),
        ("s_setvskip s2, 0", "no rule for the instruction s_setvskip"),
        ("s_swappc_b64 s[30:31], s[16:17]", "no rule for the instruction s_swappc_b64"),
        ("v_new_u32 v1, v0|ds_write_b32 v1, v0", "depends on the result of v_new_u32"),
        (DESCRIPTOR.format(4).replace("0x27000", "0x827000") + "|" + TILE.format(9), "swizzled"),
    ],
)
def test_what_is_not_known_is_incomplete(line, reason):
    result = checked(line)
    assert result.verdict == "incomplete"
    assert reason in result.gaps[0].reason


def test_a_finding_counts_waves_of_64_lanes():
    (finding,) = checked(f"{OTHER_WAVE}|{WRITE}|{READ}", threads=256).errors
    assert finding.accesses[0].warps == (0, 1, 2, 3)
    assert "waves 0-3" in finding.accesses[0].detail


PRODUCT = """
    v_and_b32_e32 v2, 0xfc, v1|v_and_b32_e32 v3, {}, v1
    global_load_dwordx2 v[4:5], v2, s[4:5]|global_load_dwordx2 v[6:7], v3, s[4:5] offset:1024
    s_waitcnt vmcnt(0)
    v_mfma_f32_16x16x16_f16 v[8:11], v[4:5], v[6:7], 0|s_nop 7|ds_write_b32 v2, v8
"""


@pytest.mark.parametrize(("mask", "expected"), [("0xfc", "clean"), ("0x1fc", ["write-write-race"])])
def test_two_waves_may_store_one_product_but_not_two(mask, expected):
    assert outcome(checked(PRODUCT.format(mask))) == expected


@pytest.mark.parametrize(("last", "is_same"), [("v5", True), ("v3", False)])
def test_lanes_that_end_a_reduction_store_the_same_maximum(last, is_same):
    body = f"""global_load_dword v3, v1, s[4:5]|s_waitcnt vmcnt(0)|v_xor_b32_e32 v2, 0x80, v1
        ds_bpermute_b32 v5, v2, v3|s_waitcnt lgkmcnt(0)|v_max3_f32 v3, 1.0, v3, {last}
        v_and_b32_e32 v2, 0x17c, v1|ds_write_b32 v2, v3"""
    assert outcome(checked(body)) == ("clean" if is_same else ["write-write-race"])


@pytest.mark.parametrize(
    ("offset", "ctas", "expected"), [(0, 1, "clean"), (0, 2, "clean"), (4, 1, ["out-of-bounds"])]
)
def test_a_device_variable_is_a_buffer_of_its_size(offset, ctas, expected):
    body = f""".size table, 512|s_getpc_b64 s[8:9]|s_add_u32 s8, s8, table@rel32@lo+{4 + offset}
        s_addc_u32 s9, s9, table@rel32@hi+{12 + offset}|global_atomic_add v1, v0, s[8:9]"""
    assert outcome(checked(body, ctas=ctas)) == expected
