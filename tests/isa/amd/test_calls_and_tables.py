"""What compilers make of functions, small arrays and constant tables. Each decides where a lane stores."""

import pytest

import unrace
from tests.isa.amd.listings import checked, listing, outcome
from unrace.binaries.elf import Symbol
from unrace.isa.amd.variables import Variable, variables_in
from unrace.sources.amd import named_addresses

WRITE = "ds_write_b32 v1, v0"
ADDRESS = "s_getpc_b64 s[8:9]|s_add_u32 s8, s8, {0}@rel32@lo+4|s_addc_u32 s9, s9, {0}@rel32@hi+12"
CALL = ADDRESS + "|s_mov_b64 s[10:11], s[8:9]|s_swappc_b64 s[30:31], s[10:11]"
RETURN = "s_setpc_b64 s[30:31]"


def with_functions(body, **functions):
    text = listing(body)
    for name, code in functions.items():
        text += "\n".join(
            [f".type {name},@function", f"{name}:", *(f"  {line}" for line in code.split("|")), ""]
        )
    (result,) = unrace.check(unrace.Launch(text, grid=(1, 1, 1), block=(128, 1, 1)))
    return result


@pytest.mark.parametrize(("mask", "expected"), [("0x1fc", "clean"), ("0xfc", ["write-write-race"])])
def test_a_called_function_is_followed(mask, expected):
    inner = f"v_and_b32_e32 v1, {mask}, v1|s_cmp_eq_u32 0, 0|s_cbranch_scc1 .Lend|s_endpgm|.Lend:|{RETURN}"
    outer = ADDRESS.format("inner") + "|s_setpc_b64 s[8:9]"
    body = "|".join([CALL.format("outer"), CALL.format("inner"), WRITE])
    assert outcome(with_functions(body, outer=outer, inner=inner)) == expected


def test_a_failed_assertion_is_a_trap():
    body = f"s_cmp_eq_u32 s2, 0|s_cbranch_scc1 .Lon|{CALL.format('fail')}|.Lon:|{WRITE}"
    result = with_functions(body, fail=".Lagain:|s_sendmsg 1|s_cbranch_scc1 .Lagain|s_trap 2|.size fail, 12")
    assert result.verdict == "clean"
    assert any("assertion" in each for each in result.coverage.assumptions)


@pytest.mark.parametrize(("last", "expected"), [("s_trap 2", "clean"), ("s_nop 0", "incomplete")])
def test_every_lane_passes_an_assertion_that_prints(last, expected):
    body = f"""global_load_dword v2, v1, s[4:5]|s_waitcnt vmcnt(0)|v_cmp_lt_f32_e32 vcc, 0, v2
        s_and_saveexec_b64 s[12:13], vcc|s_xor_b64 s[12:13], exec, s[12:13]|s_cbranch_execz .Lelse
        {WRITE}|s_waitcnt lgkmcnt(0)|s_barrier|v_xor_b32_e32 v3, 0x100, v1|ds_read_b32 v3, v3
        .Lelse:|s_andn2_saveexec_b64 s[12:13], s[12:13]|s_cbranch_execz .Lend
        {CALL.format("__ockl_printf_begin")}|{last}|.Lend:"""
    assert with_functions(body, __ockl_printf_begin=f"s_sendmsg 1|{RETURN}").verdict == expected


def test_recursion_is_incomplete():
    assert (
        with_functions(CALL.format("again"), again=f"{CALL.format('again')}|{RETURN}").verdict == "incomplete"
    )


@pytest.mark.parametrize(("index", "expected"), [(0, ["write-write-race"]), (1, "clean")])
def test_a_register_that_is_picked_at_run_time(index, expected):
    start = f"s_mov_b32 s8, {index}|v_mov_b32_e32 v2, 0|v_mov_b32_e32 v3, %s|s_set_gpr_idx_on s8, gpr_idx(%s)"
    reads = start % ("v1", "SRC0") + "|v_mov_b32_e32 v1, v2|s_set_gpr_idx_off"
    writes = start % ("0", "DST") + "|v_mov_b32_e32 v2, v1|s_set_gpr_idx_off|v_mov_b32_e32 v1, v3"
    assert outcome(checked(f"{reads}|{WRITE}")) == outcome(checked(f"{writes}|{WRITE}")) == expected


@pytest.mark.parametrize(("factor", "expected"), [(5, "clean"), (6, ["write-write-race"])])
def test_a_permutation_that_pushes(factor, expected):
    body = f"v_mul_u32_u24_e32 v2, {factor}, v1|ds_permute_b32 v1, v2, v1|s_waitcnt lgkmcnt(0)|{WRITE}"
    assert outcome(checked(body, threads=64)) == expected


@pytest.mark.parametrize(("second", "expected"), [(256, "clean"), (128, ["write-write-race"])])
def test_a_table_has_its_contents(second, expected):
    body = f"""{ADDRESS.format("table")}|v_lshrrev_b32_e32 v2, 6, v1|v_and_b32_e32 v2, 4, v2
        global_load_dword v2, v2, s[8:9]|s_waitcnt vmcnt(0)|v_and_b32_e32 v1, 0xfc, v1
        v_add_u32_e32 v1, v1, v2|{WRITE}"""
    text = listing(body) + f"table:\n\t.zero 4\n\t.long {second} ; a comment\n\t.size table, 8\n"
    (result,) = unrace.check(unrace.Launch(text, block=(128, 1, 1)))
    assert outcome(result) == expected


def test_a_code_objects_distances_get_names():
    disassembly = (
        "\ts_getpc_b64 s[2:3]   // 000000001100: BE821C00\n; a.hip:3\n"
        "\ts_add_u32 s2, s2, 0xfffff504   // 000000001104: 8002FF02 FFFFF504\n"
        "\ts_addc_u32 s3, s3, -1   // 00000000110C: 8203FF03 FFFFFFFF\n"
    )
    contents = bytes([0, 34, 92, 255]) * 3
    named = named_addresses(
        disassembly, [Symbol("f", 0x500, 0x200, True), Symbol("table", 0x600, 12, False, contents)]
    )
    assert "table@rel32@lo+12 " in named and "table@rel32@hi+20 " in named
    assert variables_in(named) == {"table": Variable(12, contents)}
