"""Each case computes v9. The kernel strays unless v9 is what the test expects in every thread."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.isa.amd.listings import checked, outcome

THREADS = 128
T = np.arange(THREADS)
LANE, WAVE = T % 64, T // 64 * 64
COMPARE = """
    s_nop 7|global_load_dword v20, v1, s[4:5]|s_waitcnt vmcnt(0) lgkmcnt(0)
    v_cmp_ne_u32_e32 vcc, v9, v20|s_and_saveexec_b64 s[20:21], vcc|ds_write_b32 v1, v0 offset:8192
"""
UNKNOWN = "global_load_dword v{}, v1, s[6:7]|s_waitcnt vmcnt(0)"
ALL = "row_mask:0xf bank_mask:0xf"


def computes(body, expected):
    data = (np.broadcast_to(expected, THREADS).astype(np.int64) & 0xFFFFFFFF).astype("<u4").tobytes()
    result = checked(body + "|" + COMPARE.strip(), THREADS, source=data)
    assert not result.gaps
    return "out-of-bounds" not in outcome(result)


def dpp(pattern, masks=ALL):
    return f"v_mov_b32_e32 v9, 7|s_nop 1|v_mov_b32_dpp v9, v0 {pattern} {masks}"


CASES = {
    "v_mbcnt_lo_u32_b32 v9, -1, 0|v_mbcnt_hi_u32_b32 v9, -1, v9": LANE,
    "v_readfirstlane_b32 s8, v0|s_mulk_i32 s8, 0xfffd|s_nop 1|v_mov_b32_e32 v9, s8": -3 * WAVE,
    "v_readlane_b32 s8, v0, 37|s_bfe_u32 s8, s8, 0x50002|v_mov_b32_e32 v9, s8": (WAVE + 37) >> 2 & 31,
    "v_cmp_lt_u32_e32 vcc, 69, v0|s_bcnt1_i32_b64 s8, vcc|v_mov_b32_e32 v9, s8": np.where(T < 64, 0, 58),
    "s_mov_b32 s8, 0xf0|s_mov_b32 s9, 1|v_cndmask_b32_e64 v9, 0, 1, s[8:9]": np.isin(LANE, [4, 5, 6, 7, 32]),
    "s_load_dword s8, s[0:1], 0x1c|s_waitcnt lgkmcnt(0)|v_mov_b32_e32 v9, s8": 1 << 16 | THREADS,
    "v_sub_co_u32_e32 v8, vcc, 5, v0|v_subb_co_u32_e64 v9, vcc, 0, 0, vcc": -(T > 5).astype(int),
    "v_add_co_u32_e32 v8, vcc, -9, v0|v_addc_co_u32_e64 v9, vcc, v0, 0, vcc": T + (T >= 9),
    "s_mov_b32 s8, 0xc000d04|v_perm_b32 v9, v0, v1, s8": T | 0xFF00 | (4 * T & 255) << 16,
    "v_bitop3_b32 v9, v0, v1, 12 bitop3:0x36": (T | 12) ^ 4 * T,
    "v_bitop3_b32 v9, v0, v1, 60 bitop3:0x9a": T & ~(4 * T) ^ 60,
    "v_add_u32_sdwa v9, v0, v1 dst_sel:WORD_1 dst_unused:UNUSED_PAD src0_sel:DWORD src1_sel:BYTE_1": (
        T + T // 64
    )
    << 16,
    "v_sub_u16_e32 v9, 1, v0": 1 - T & 0xFFFF,
    "v_sub_u32_e64 v9, v0, 40 clamp": np.maximum(T - 40, 0),
    "v_add_u16_e64 v9, v0, -16 clamp": np.minimum(T + 0xFFF0, 0xFFFF),
    # A loop's mask starts from a register that nothing has written.
    "s_or_b64 s[8:9], s[8:9], exec|v_cndmask_b32_e64 v9, 0, 1, s[8:9]": 1,
    "v_mad_i64_i32 v[8:9], s[8:9], v0, -7, 0": -(T > 0).astype(int),
    "v_xor_b32_e32 v2, 0x84, v1|ds_bpermute_b32 v9, v2, v0": T ^ 33,
    "ds_swizzle_b32 v9, v0 offset:swizzle(SWAP,16)": T ^ 16,
    'ds_swizzle_b32 v9, v0 offset:swizzle(BITMASK_PERM,"01pip")': (T & ~16 | 8) ^ 2,
    "v_mov_b32_e32 v9, v0|v_mov_b32_e32 v8, v1|s_nop 1|v_permlane32_swap_b32_e32 v9, v8": np.where(
        LANE < 32, T, 4 * (T - 32)
    ),
    dpp("quad_perm:[1,0,3,3]"): T // 4 * 4 + np.array([1, 0, 3, 3])[T % 4],
    dpp("row_shr:3"): np.where(T % 16 >= 3, T - 3, 7),
    dpp("row_shl:3", ALL + " bound_ctrl:1"): np.where(T % 16 < 13, T + 3, 0),
    dpp("row_ror:4"): T // 16 * 16 + (T - 4) % 16,
    dpp("row_bcast:15", "row_mask:0xa bank_mask:0xf"): np.where(T & 16, T // 16 * 16 - 1, 7),
    dpp("row_mirror", "row_mask:0xf bank_mask:0x5"): np.where(T & 4, 7, T ^ 15),
    "scratch_store_dwordx2 off, v[0:1], off offset:4|scratch_load_dword v9, off, off offset:8": 4 * T,
    "s_mov_b32 s8, 4|scratch_store_dwordx2 off, v[0:1], s8|scratch_load_dword v9, off, off offset:8": 4 * T,
    UNKNOWN.format(2)
    + "|v_mov_b32 v3, v2|v_mov_b32 v2, 5|v_mad_u64_u32 v[4:5], s[8:9], v0, 3, v[2:3]|v_mov_b32 v9, v4": 3 * T
    + 5,
    # An SGPR is spilled to a lane of a register that holds data.
    UNKNOWN.format(3)
    + "|v_writelane_b32 v3, 11, 2|s_nop 0|v_readlane_b32 s8, v3, 2|s_nop 1|v_mov_b32_e32 v9, s8": 11,
    # Both sides of an `if` write a register that held data, and whole waves skip each side.
    UNKNOWN.format(9)
    + """|v_cmp_gt_u32_e32 vcc, 40, v0|s_and_saveexec_b64 s[8:9], vcc|s_xor_b64 s[8:9], exec, s[8:9]
    s_cbranch_execz .Lelse|v_mov_b32_e32 v9, v1|.Lelse:|s_andn2_saveexec_b64 s[8:9], s[8:9]
    s_cbranch_execz .Lend|v_mov_b32_e32 v9, v0|.Lend:|s_or_b64 exec, exec, s[8:9]""": np.where(
        T < 40, 4 * T, T
    ),
    # Lanes leave a loop one by one.
    """v_mov_b32_e32 v9, 0|s_mov_b64 s[8:9], 0|.Lloop:|v_add_u32_e32 v9, 20, v9|v_cmp_gt_u32_e32 vcc, v9, v0
    s_or_b64 s[8:9], vcc, s[8:9]|s_andn2_b64 exec, exec, s[8:9]|s_cbranch_execnz .Lloop
    s_or_b64 exec, exec, s[8:9]""": T // 20 * 20 + 20,
    # After a branch on data, every lane is on again.
    UNKNOWN.format(3)
    + """|v_cmp_lt_f32_e32 vcc, 0, v3|s_and_saveexec_b64 s[8:9], vcc|s_xor_b64 s[8:9], exec, s[8:9]
    s_andn2_saveexec_b64 s[8:9], s[8:9]|s_or_b64 exec, exec, s[8:9]|v_add_u32_e32 v9, 1, v0""": T + 1,
}


@pytest.mark.parametrize(("body", "expected"), CASES.items(), ids=range(len(CASES)))
def test_a_value_is_what_the_guide_says(body, expected):
    assert computes(body, expected)
    assert not computes(body, expected + (T == 77))


def test_an_unknown_lane_stays_unknown_beside_values_that_vary_by_workgroup():
    body = f"""{UNKNOWN.format(3)}|v_lshl_add_u32 v9, s2, 9, v1|v_cmp_eq_u32_e32 vcc, 11, v0
        s_and_saveexec_b64 s[8:9], vcc|v_mov_b32_e32 v9, v3|s_or_b64 exec, exec, s[8:9]
        v_and_b32_e32 v9, 0xffc, v9|ds_write_b32 v9, v0"""
    assert checked(body, 64, ctas=2).verdict == "incomplete"


@settings(max_examples=15)
@given(st.integers(1, 2**32 - 1), st.integers(0, 2**32 - 1))
def test_division_by_way_of_a_float_reciprocal(divisor, scale):
    """One Newton step on the reciprocal, and two corrections of the quotient."""
    correct = """v_cmp_le_u32_e32 vcc, s8, v5|v_add_u32_e32 v6, 1, v9|v_subrev_u32_e32 v7, s8, v5
        v_cndmask_b32_e32 v9, v9, v6, vcc|v_cndmask_b32_e32 v5, v5, v7, vcc"""
    body = f"""s_mov_b32 s8, {divisor}|s_mov_b32 s9, {scale}|v_mul_lo_u32 v2, v0, s9|v_cvt_f32_u32_e32 v3, s8
        v_rcp_iflag_f32_e32 v3, v3|s_sub_i32 s9, 0, s8|v_mul_f32_e32 v3, 0x4f7ffffe, v3
        v_cvt_u32_f32_e32 v3, v3
        v_mul_lo_u32 v4, s9, v3|v_mul_hi_u32 v4, v3, v4|v_add_u32_e32 v3, v3, v4|v_mul_hi_u32 v9, v2, v3
        v_mul_lo_u32 v5, v9, s8|v_sub_u32_e32 v5, v2, v5|{correct}|{correct}"""
    assert computes(body, (T * scale & 0xFFFFFFFF) // divisor)
