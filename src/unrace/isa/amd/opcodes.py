"""What an opcode of gfx942 or gfx950 is, as far as the rules care (CDNA3 and CDNA4 guides, chapter 12)."""

import re
from functools import cache

MAX_VMCNT, MAX_LGKMCNT = 63, 15
LONGEST_WAIT = 20  # in wait states, of any rule


class Kind:
    """Flags. They are plain integers because `enum.IntFlag` is thirty times slower to combine."""

    SALU = 1 << 0
    VALU = 1 << 1  # all but MFMA
    MFMA = 1 << 2
    VMEM = 1 << 3
    SMEM = 1 << 4
    DS = 1 << 5
    CONTROL = 1 << 6
    FLAT = 1 << 7
    LOAD_TO_LDS = 1 << 8
    LDS_READ = 1 << 9
    LDS_WRITE = 1 << 10
    BARRIER = 1 << 11
    ACCUMULATES = 1 << 12  # reads its destination
    TRANSCENDENTAL = 1 << 13
    DOT = 1 << 14
    DPP = 1 << 15
    PERMLANE = 1 << 16
    LANE = 1 << 17
    READ_LANE = 1 << 18
    CARRY = 1 << 19  # its last operand is a mask with a bit for each lane
    DIV_FMAS = 1 << 20
    PARTIAL = 1 << 21  # shifts its result into a part of the register
    WIDE_STORE = 1 << 22
    READS_M0 = 1 << 23
    WRITES_EXEC = 1 << 24
    PACKED_F32 = 1 << 25
    CROSSED = 1 << 26  # packed, with its low lane fed from a high register
    INDEXING = 1 << 27  # makes the next instructions name VGPRs by a run-time offset
    MERGES = 1 << 28  # keeps the part of its destination that it does not write
    HARDWARE_REGISTER = 1 << 29
    ZERO_FLAG = 1 << 30  # has vccz or execz as an operand
    PACKED = 1 << 31  # its first source has op_sel_hi, which LLVM takes for a shifted result
    OFFSET_STORE = 1 << 32  # a wide store to a buffer, with an offset in an SGPR


_VMEM = "(?:t?buffer|global|scratch|flat)"
# The first row that matches gives the unit and the number of leading operands that are results.
_UNITS = (
    (r"v_s?mfmac?_(?!ld_scale)", Kind.MFMA, 1),
    (r"v_(?:nop|mfma_ld_scale)", Kind.VALU, 0),
    (
        r"v_(?:(?:add|sub|subrev|addc|subb|subbrev)_co_|mad_[ui]64_|div_scale|swap_|permlane\d+_swap)",
        Kind.VALU,
        2,
    ),
    (r"v_", Kind.VALU, 1),
    (r"ds_(?:read|load|\w+_rtn|swizzle|b?permute|consume|append)", Kind.DS, 1),
    (r"ds_", Kind.DS, 0),
    (rf"{_VMEM}_load_lds", Kind.VMEM | Kind.LOAD_TO_LDS | Kind.READS_M0, 0),
    (rf"{_VMEM}_load", Kind.VMEM, 1),
    (rf"{_VMEM}_", Kind.VMEM, 0),
    (r"s_(?:(?:buffer_|scratch_)?load|mem(?:real)?time)", Kind.SMEM, 1),
    (r"s_(?:(?:buffer_|scratch_)?(?:store|atomic)|dcache|atc_probe)", Kind.SMEM, 0),
    (r"s_(?:nop$|waitcnt$|c?branch|endpgm|setpc|swappc|call_|rfe|code_end)", Kind.CONTROL, 0),
    (r"s_(?:cmpk?_|bitcmp|set|barrier|sendmsg|sleep|wakeup|trap|icache)", Kind.SALU, 0),
    (r"s_", Kind.SALU, 1),
)
# Every row that matches adds its flags.
_TRAITS = (
    (r"flat_", Kind.FLAT),
    (r"ds_(?:read|load|\w+_rtn)", Kind.LDS_READ),
    (r"ds_(?!read|load|swizzle|b?permute|nop|gws|consume|append)", Kind.LDS_WRITE),
    (r"s_barrier$", Kind.BARRIER),
    (r"v_(?:(?:pk_)?f?mac_|dot\dc_|smfmac_|swap_|permlane\d+_swap)", Kind.ACCUMULATES),
    (r"v_(?:exp|log|rcp|rsq|sqrt|sin|cos)_", Kind.TRANSCENDENTAL),
    (r"v_dot", Kind.DOT),
    (r"v_\w+_dpp", Kind.DPP),
    (r"v_permlane", Kind.PERMLANE),
    (r"v_(?:read|readfirst|write)lane", Kind.LANE),
    (r"v_read(?:first)?lane", Kind.READ_LANE),
    (r"v_(?:cndmask|addc_|subb_|subbrev_)", Kind.CARRY),
    (r"v_div_fmas", Kind.DIV_FMAS),
    (r"v_(?:fma|mad)_mixhi", Kind.PARTIAL),
    (r"v_cvt_(?:scalef32_)?(?:pk_|sr_|sr_pk_)(?:[fb][fp]8|fp4)_|v_(?:fma|mad)_mix(?:hi|lo)", Kind.MERGES),
    (r"s_(?:[gs]etreg|setvskip|rfe)", Kind.HARDWARE_REGISTER),
    (rf"{_VMEM}_(?:store_(?:dwordx[34]|format_xyz)|atomic_f?cmpswap_x2)", Kind.WIDE_STORE),
    (r"s_(?:sendmsg|movrel)|ds_\w+_addtid|buffer_store_lds", Kind.READS_M0),
    (r"s_set_gpr_idx_on", Kind.INDEXING),
    (r"v_cmpx", Kind.WRITES_EXEC),
    (r"v_pk_(?:fma|mul|add)_f32", Kind.PACKED_F32),
    (r"v_pk_(?!fmac_)", Kind.PACKED),
)


@cache
def classify(opcode: str) -> tuple[int, int]:
    """An opcode's `Kind` flags and number of results; no flags if it is not one of this target's."""
    for pattern, kind, results in _UNITS:
        if re.match(pattern, opcode):
            return kind | sum({flags for trait, flags in _TRAITS if re.match(trait, opcode)}), results
    return 0, 0


def selects_only_sources(opcode: str) -> bool:
    return opcode.startswith(("v_pk_", "v_dot", "v_fma_mix", "v_mad_mix", "v_permlane"))
