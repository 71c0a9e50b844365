import pytest

from tests.scanner.samples import amd, amd_program, amd_text, found
from unrace.isa.amd.listing import read_listing
from unrace.scanner.amd.rules import check_program

LOAD, USE = "global_load_dword v1, v0, s[0:1]", "v_add_f32_e32 v2, v1, v1"
COMPILED = f"""\
	.amdgcn_target "amdgpu9.50-amd-amdhsa-unknown-gfx950:xnack-"
	.type	helper,@function
helper:                                 ; @helper
	s_waitcnt vmcnt(0) expcnt(0) lgkmcnt(0)
	s_setpc_b64 s[30:31]
	.globl	gemm
gemm:
	.file	1 "/src" "gemm.py"
	.loc	1 12 0
	{LOAD} ; a comment
	.loc	1 14 3
own_label: {USE}
	s_endpgm
	.amdhsa_kernel gemm
		.amdhsa_next_free_vgpr 3
	.end_amdhsa_kernel
	.amdgpu_metadata
amdhsa.kernels:
  - .name: gemm
	.end_amdgpu_metadata
"""
DISASSEMBLED = f"""
gemm.o:	file format elf64-amdgpu

Disassembly of section .text.first:

0000000000000000 <first>:
	s_branch label_3                  // 000000000000: BF820003
	{USE}                             // 000000000004: 02040301
	s_endpgm                          // 000000000008: BF810000
	s_nop 0                           // 00000000000C: BF800000

0000000000000010 <label_3>:
	{LOAD}                            // 000000000010: DC508000 01000000
	s_branch 65530                    // 000000000018: BF82FFFA <first+0x4>

0000000000000100 <second>:
	s_branch 0                        // 000000000100: BF820000
	s_endpgm                          // 000000000104: BF810000

Disassembly of section .text.third:

0000000000000000 <third>:
	s_getpc_b64 s[2:3]                // 000000000000: BE821C00
	s_add_u32 s2, s2, 0x10            // 000000000004: 8002FF02 00000010
	s_addc_u32 s3, s3, 0              // 00000000000C: 82038003
	s_setpc_b64 s[2:3]                // 000000000010: BE801D02
	s_endpgm                          // 000000000014: BF810000
"""


def results(text, **options):
    return [
        check_program(each) for each in read_listing(text.splitlines(keepends=True), "listing", **options)
    ]


def test_a_compilers_listing_gives_functions_target_and_source_lines():
    helper, gemm = results(COMPILED)
    assert (helper.kernel, helper.verdict, gemm.kernel, gemm.arch) == ("helper", "clean", "gemm", "gfx950")
    assert [(each.file, each.line) for each in gemm.errors[0].accesses] == [
        ("/src/gemm.py", 12),
        ("/src/gemm.py", 14),
    ]
    assert not gemm.gaps


def test_in_a_disassembly_labels_are_told_from_functions():
    verdicts = [(each.kernel, each.verdict) for each in results(DISASSEMBLED, arch="gfx942")]
    assert verdicts == [("first", "hazard"), ("second", "clean"), ("third", "clean")]


def test_with_no_target_errors_stand_and_nothing_is_clean():
    first, second, _ = results(DISASSEMBLED)
    assert (first.verdict, second.verdict) == ("hazard", "incomplete")
    assert "--arch" in second.gaps[0].reason


def test_a_far_jump_is_followed():
    jump = ["s_getpc_b64 s[2:3]", "s_add_u32 s2, s2, (.Lfar-.Lhere)&4294967295", "s_addc_u32 s3, s3, 0"]
    assert found(amd(LOAD, *jump, "s_setpc_b64 s[2:3]", ".Lfar:", USE)) == [
        ("missing-waitcnt", "error", 0, 6)
    ]


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        (["s_setpc_b64 s[2:3]"], "target is in a register"),
        (["s_branch .Lnowhere"], "not in this function"),
        (["v_mov_b32 v[base+1], 0"], "by a symbol"),
        (["s_waitcnt vmcnt(DEPTH)"], "not a number"),
        ([".rept 4", "s_nop 0", ".endr"], "does not expand"),
        (["v_mfma_f32_8x8x8_f4 v[0:3], v4, v5, 0"], "no wait states"),
        (["v_nop", ".long 0xffffffff"], "not an instruction"),
        (["v_nop", "frobnicate v0"], "not an instruction"),
        ([LOAD, "s_set_gpr_idx_on s4, gpr_idx(SRC0)"], "at run time"),
    ],
)
def test_what_cannot_be_followed_is_incomplete(lines, reason):
    result = amd(*lines)
    assert result.verdict == "incomplete"
    assert reason in result.gaps[0].reason


def test_another_target_and_a_cut_listing_are_incomplete():
    assert "no machine-code rules for gfx90a" in amd(LOAD, USE, arch="gfx90a").gaps[0].reason
    assert "cut short" in results(amd_text(LOAD).replace("s_endpgm", ""))[0].gaps[0].reason


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        (["src/a.hip:3:1", "src/a.hip:9:1"], ("/home/src/a.hip", 3)),
        (["/rocm/hip/amd_detail/atomic.h:7:1", "src/a.hip:3:1", "src/a.hip:9:1"], ("/home/src/a.hip", 3)),
        (
            [
                "/i/ck/utility/for.hpp:7:1",
                "/ck/tensor_operation/pipe.hpp:5:1",
                "/ck/tensor_operation/gemm.hpp:9:1",
            ],
            ("/ck/tensor_operation/pipe.hpp", 5),
        ),
    ],
)
def test_clangs_inlined_frames_give_the_users_line(frames, expected):
    path, line, _ = frames[0].split(":")
    comment = " @[ ".join(frames) + " ]" * (len(frames) - 1)
    files = [f'.file 1 "/home" "{path}"', '.file 2 "/home" "src/a.hip"']
    assert amd_program(*files, f".loc 1 {line} 1 ; {comment}", "s_nop 0").location(0) == expected
