import functools
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.scanner.samples import amd, amd_program, found
from unrace.scanner.amd import wait_states

CODE = "missing-wait-states"
FOUR = "v_mfma_f32_16x16x16_f16 v[0:3], v[40:41], v[42:43], v[4:7]"
WIDE = "v_mfma_f32_32x32x64_f8f6f4 v[0:15], v[40:47], v[48:55], v[0:15]"
READ = "v_add_f32_e32 v60, v1, v1"
READ_LAST = "v_add_f32_e32 v60, v15, v15"
OTHER = "v_mov_b32_e32 v61, 0"
OFFSET_STORE = "buffer_store_dwordx4 v[0:3], v8, s[0:3], s4 offen"

# The two instructions, then the wait states on gfx942 and on gfx950, from the guides' tables.
PAIRS = [
    ("v_mfma_f32_4x4x4_16b_f16 v[0:3], v[40:41], v[42:43], 0", READ, 5, 5),
    (FOUR, READ, 7, 8),
    (FOUR.replace("_f16", "f16"), READ, 7, 8),
    ("v_mfma_f32_16x16x32_fp8_bf8 a[0:3], v[40:41], v[42:43], 0", "v_accvgpr_read_b32 v60, a3", 7, 8),
    ("v_mfma_f32_16x16x8_xf32 v[0:3], v[40:41], v[42:43], 0", READ, 7, None),
    ("v_mfma_f32_16x16x4_4b_bf16 v[0:15], v[40:41], v[42:43], 0", READ, 11, 12),
    ("v_mfma_i32_32x32x16_i8 v[0:15], v[40:41], v[42:43], 0", READ, 11, 12),
    ("v_mfma_f32_32x32x16_bf16 v[0:15], v[40:43], v[44:47], 0", READ, None, 12),
    ("v_mfma_f32_32x32x4_2b_f16 v[0:31], v[40:41], v[42:43], 0", READ, 19, 20),
    ("v_smfmac_f32_16x16x32_f16 v[0:3], v[40:41], v[42:45], v46", READ, 7, 8),
    (WIDE, READ, None, 20),
    (WIDE + " cbsz:4", READ, None, 20),
    (WIDE + " cbsz:4 blgp:2", READ, None, 12),
    (
        "v_mfma_scale_f32_16x16x128_f8f6f4 v[0:3], v[40:47], v[48:55], 0, v56, v57 op_sel_hi:[0,0,0]",
        READ,
        None,
        12,
    ),
    ("v_mfma_f32_16x16x4_f32 v[0:3], v40, v41, 0", READ, 10, 10),
    ("v_mfma_f32_32x32x2_f32 v[0:15], v40, v41, 0", READ, 18, 18),
    ("v_mfma_f64_16x16x4_f64 v[0:7], v[40:41], v[42:43], 0", READ, 11, 19),
    ("v_mfma_f64_16x16x4_f64 v[0:7], v[40:41], v[42:43], 0", "ds_write_b32 v60, v1", 18, 18),
    (FOUR, "global_store_dword v60, v1, s[0:1]", 7, 8),
    (FOUR, "v_mov_b32_e32 v2, 0", 7, 8),
    (FOUR, "v_mov_b32_e32 v5, 0", 3, 3),
    (FOUR, "v_mov_b32_e32 v40, 0", 0, 0),
    (FOUR, "v_mfma_f32_16x16x16_f16 v[8:11], v[40:41], v[42:43], v[0:3]", 0, 0),
    (FOUR, "v_mfma_f32_16x16x16_f16 v[8:11], v[40:41], v[42:43], v[2:5]", 5, 6),
    (FOUR, "v_mfma_f32_16x16x16_f16 v[8:11], v[0:1], v[42:43], 0", 7, 8),
    ("v_mov_b32_e32 v40, 0", FOUR, 2, 2),
    ("v_cmpx_lt_f32_e32 vcc, v0, v1", FOUR, 4, 4),
    ("v_readfirstlane_b32 s2, v0", "buffer_load_dword v1, v0, s[0:3], 0 offen", 5, 5),
    ("v_readfirstlane_b32 s2, v0", "v_readlane_b32 s3, v1, s2", 4, 4),
    ("v_readfirstlane_b32 s2, v0", "v_add_u32_e32 v1, s2, v1", 2, 2),
    ("v_readfirstlane_b32 s2, v0", "s_add_u32 s3, s2, 1", 0, 0),
    ("v_div_scale_f32 v0, vcc, v1, v2, v1", "v_div_fmas_f32 v3, v4, v5, v6", 4, 4),
    ("v_mov_b32_e32 v1, 0", "v_add_f32_dpp v2, v1, v3 row_shr:1 row_mask:0xf bank_mask:0xf", 2, 2),
    ("v_mov_b32_e32 v1, 0", "v_permlane32_swap_b32_e32 v1, v2", None, 2),
    ("v_mov_b32_e32 v1, 0", "v_readfirstlane_b32 s2, v1", 1, 1),
    ("v_mov_b32_e32 v1, 0", READ, 0, 0),
    ("v_exp_f32_e32 v1, v0", READ, 1, 1),
    ("v_exp_f32_e32 v1, v0", "v_rcp_f32_e32 v2, v1", 0, 0),
    ("v_cvt_f16_f32_sdwa v1, v0 dst_sel:WORD_1 dst_unused:UNUSED_PAD src0_sel:DWORD", READ, 1, 1),
    ("v_cvt_pk_fp8_f32 v1, v2, v3 op_sel:[0,0,1]", READ, 1, 1),
    ("v_cvt_pk_fp8_f32 v1, v2, v3 op_sel:[0,0,1]", "v_cvt_pk_fp8_f32 v1, v4, v5", 1, 1),
    ("v_cvt_sr_fp8_f32 v1, v2, v3 op_sel:[0,0,1,0]", READ, 1, 1),
    ("v_cvt_scalef32_pk_fp4_f32 v1, v2, v3, v4 op_sel:[0,0,1,0]", READ, None, 1),
    ("v_cmp_lt_f32_e32 vcc, v0, v1", "v_mov_b32_e32 v2, src_vccz", 5, 5),
    ("global_atomic_cmpswap_x2 v0, v[4:7], s[0:1]", "v_mov_b32_e32 v7, 0", 2, 2),
    ("s_setreg_b32 hwreg(HW_REG_MODE, 0, 4), s0", "s_getreg_b32 s1, hwreg(HW_REG_MODE)", 2, 2),
    ("s_setreg_b32 hwreg(HW_REG_MODE, 0, 4), s0", "s_setreg_imm32_b32 hwreg(1, 4, 2), 3", 2, 2),
    ("s_setreg_b32 hwreg(HW_REG_MODE, 0, 4), s0", "s_getreg_b32 s1, hwreg(HW_REG_TRAPSTS)", 0, 0),
    ("s_setreg_b32 hwreg(HW_REG_MODE, 0, 4), s0", READ, 0, 0),
    ("s_setreg_b32 hwreg(HW_REG_MODE, 28, 1), s0", READ, 2, 2),
    ("s_setvskip s0, 0", "s_getreg_b32 s1, hwreg(HW_REG_MODE)", 2, 2),
    ("s_setvskip s0, 0", "s_setvskip 0, 0", 0, 0),
    ("v_pk_add_f16 v1, v2, v3 op_sel:[0,1] op_sel_hi:[0,1]", READ, 0, 0),
    ("v_dot2_f32_f16 v1, v2, v3, v1", READ, 3, 3),
    ("v_dot2_f32_f16 v1, v2, v3, v1", "v_dot2_f32_f16 v1, v4, v5, v1", 0, 0),
    ("global_store_dwordx4 v[8:9], v[0:3], off", "v_mov_b32_e32 v2, 0", 2, 2),
    (OFFSET_STORE, "v_pk_mul_f32 v[0:1], v[4:5], v[6:7]", 1, 1),
    (OFFSET_STORE, "v_mov_b32_e32 v8, 0", 0, 0),
    ("s_mov_b32 m0, s4", "global_load_lds_dword v[8:9], off", 1, 1),
]


def nops(states):
    return ["s_nop 15"] * (states // 16) + [f"s_nop {states % 16 - 1}"] * bool(states % 16)


@pytest.mark.parametrize(("first", "second", "gfx942", "gfx950"), PAIRS)
def test_exactly_the_guides_wait_states_are_needed(first, second, gfx942, gfx950):
    for arch, states in (("gfx942", gfx942), ("gfx950", gfx950)):
        if states is not None:
            assert found(amd(first, *nops(states), second, arch=arch)) == []
        if states:
            short = nops(states - 1)
            assert found(amd(first, *short, second, arch=arch)) == [(CODE, "error", 0, len(short) + 1)]


def test_the_shortest_path_counts():
    skipping = [FOUR, "s_cbranch_scc1 .Lnext", "s_nop 7", ".Lnext:", READ]
    looping = [".Lloop:", READ, FOUR, "s_nop 4", "s_cbranch_scc1 .Lloop"]
    assert found(amd(*skipping)) == [(CODE, "error", 0, 4)]
    assert found(amd(*looping)) == [(CODE, "error", 2, 1)]


def test_only_the_last_writer_of_a_register_counts():
    assert found(amd("v_readlane_b32 s2, v3, 0", "s_and_b32 s2, s2, 0xff", "v_mul_lo_u32 v6, v5, s2")) == []
    chain = [("v[2:5]", "0"), ("v[0:3]", "v[2:5]"), ("v[0:3]", "v[0:3]")]
    assert (
        found(amd(*(f"v_mfma_f32_16x16x4_f32 {result}, v8, v9, {addend}" for result, addend in chain))) == []
    )


@pytest.mark.parametrize(
    ("lines", "severity"),
    [
        (["v_cmp_lt_f32_e32 vcc, v0, v1", "v_cndmask_b32_e32 v2, v0, v1, vcc"], "note"),
        (["v_mov_b32_e32 v3, 0", "v_mul_f32_dpp v2, v1, v3 row_newbcast:0 row_mask:0xf"], "note"),
        (["v_cvt_scalef32_sr_pk_fp4_f32 v1, v[2:3], v4, v5", READ], "note"),
        (["v_cvt_pk_fp8_f32 v1, v2, v3 op_sel:[0,0,1]", "v_mov_b32_e32 v1, 0"], "note"),
        (["v_cmpx_lt_f32_e32 vcc, v0, v1", "global_store_dword v0, v1, s[0:1]"], "note"),
        (["s_mov_b32 m0, s4", "buffer_load_dword v0, s[0:3], 0 offen lds"], "note"),
        (["v_pk_mul_f32 v[0:1], v[4:5], v[6:7]", READ], "note"),
        (["v_mfma_f64_4x4x4_4b_f64 v[0:1], v[2:3], v[4:5], 0", "v_fma_f64 v[8:9], v[6:7], 1.0, 0"], "note"),
        (["global_load_dword v1, v0, s[0:1]", "global_load_dword v2, v2, s[0:1]"], "note"),
        (["s_load_dword s4, s[0:1], 0x0", "s_load_dwordx2 s[0:1], s[2:3], 0x0"], "note"),
        ([OFFSET_STORE, "v_mov_b32_e32 v2, 0"], "warning"),
        ([WIDE, *[OTHER] * 19, READ], "note"),
        ([WIDE, *[OTHER] * 19, READ_LAST], "warning"),
        ([WIDE, *[OTHER] * 18, READ_LAST], "error"),
        ([FOUR, *[OTHER] * 6, READ], "warning"),
        ([FOUR, *[OTHER] * 5, READ], "error"),
        ([FOUR, *["v_mfma_f32_16x16x16_f16 v[8:11], v[40:41], v[42:43], v[8:11]"] * 3, READ], "warning"),
        ([FOUR, "s_waitcnt vmcnt(0)", "s_barrier", "v_mov_b32_e32 v5, 0"], "error"),
        ([FOUR, "global_load_lds_dword v[8:9], off", "s_waitcnt vmcnt(0)", "v_mov_b32_e32 v5, 0"], "warning"),
    ],
)
def test_only_where_llvm_or_amds_own_code_differs_from_the_guide_is_it_less_than_an_error(lines, severity):
    assert found(amd(*lines, arch="gfx950")) == [(CODE, severity, 0, len(lines) - 1)]


def test_a_nop_or_other_registers_make_a_clause_safe():
    assert found(amd("global_load_dword v1, v0, s[0:1]", "s_nop 0", "global_load_dword v2, v2, s[0:1]")) == []
    assert found(amd("global_load_dword v1, v0, s[0:1]", "global_load_dword v2, v0, s[0:1]")) == []


@pytest.mark.parametrize("wait", ["", "s_waitcnt vmcnt(0)"])
def test_a_flag_may_not_overtake_a_write_back(wait):
    lines = ["global_store_dword v0, v1, s[0:1]", "s_waitcnt vmcnt(0)", "buffer_wbl2 sc1", wait or "s_nop 0"]
    result = amd(*lines, "global_atomic_add v0, v1, s[2:3]")
    assert found(result) == ([] if wait else [("missing-waitcnt", "warning", 2, 4)])


@given(
    st.lists(
        st.sampled_from(sorted({line for pair in PAIRS for line in pair[:2]} | {"s_nop 2"})), max_size=14
    )
)
def test_the_tracks_meet_every_pair_that_breaks_a_rule(lines):
    program = amd_program(*lines, arch="gfx950")
    code = program.instructions
    expected = set()
    for first, second in itertools.combinations(range(len(code)), 2):
        between = code[first + 1 : second]
        broken = wait_states.need(code[first], code[second], "gfx950", sum(each.slots for each in between))
        if broken and functools.reduce(lambda left, each: left & ~each.writes, between, broken.registers):
            expected.add((first, second))
    assert {(each.first, each.second) for each in wait_states.violations(program, "gfx950")} == expected


CROSSED = "v_pk_fma_f32 v[20:21], v[22:23], v[24:25], v[20:21] op_sel:[0,1,0]"
BROADCAST = "v_pk_mul_f32 v[20:21], v[22:23], v[24:25] op_sel_hi:[1,0]"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([FOUR, CROSSED], ("warning", 0, 1)),
        ([".Lloop:", CROSSED, FOUR, "s_cbranch_scc1 .Lloop"], ("warning", 2, 1)),
        ([CROSSED, FOUR, BROADCAST], ("note", 1, 2)),
        ([CROSSED], None),
        ([FOUR, "v_pk_add_f16 v20, v22, v23 op_sel:[0,1]"], None),
    ],
)
def test_packed_fp32_beside_mfmas_on_gfx950_only(lines, expected):
    result = amd(*lines, arch="gfx950")
    assert found(result) == ([("packed-fp32-beside-mfma", *expected)] if expected else [])
    assert result.verdict == "clean"
    assert found(amd(*lines, arch="gfx942")) == []


def test_a_branch_on_exec_is_not_taken_while_every_lane_is_on():
    skip = [FOUR, "s_cbranch_execz .Lshort", "s_nop 7", ".Lshort:", READ]
    assert found(amd(*skip)) == []
    assert amd("s_and_saveexec_b64 s[0:1], vcc", *skip).verdict == "hazard"
