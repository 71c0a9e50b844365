import pytest

from tests.ir.operations import decoded
from unrace.ir import ops
from unrace.ir.operands import CARRY
from unrace.model.errors import InputError


@pytest.mark.parametrize(
    "opcode",
    ["add.rni.f32", "add.ftz.s32", "mul.s32", "div.f32", "add.f32.bogus", "min.b32", "add.rn.rz.f32"],
)
def test_a_form_that_the_manual_lacks_is_unknown(opcode):
    assert isinstance(decoded(f"{opcode} d, a, b"), ops.Unknown)


def test_an_unknown_modifier_is_named():
    assert ".bogus" in decoded("add.rn.bogus.f32 d, a, b").reason


def test_modifiers_may_come_in_any_order():
    operation = decoded("cvt.e4m3x2.satfinite.rn.f32 d, a, b").operation
    assert (operation.types, operation.choice("rn", "rz"), operation.arity) == (("e4m3x2", "f32"), "rn", 2)


def test_a_wrong_number_of_operands_is_malformed():
    with pytest.raises(InputError, match="malformed"):
        decoded("add.s32 d, a")


def test_the_carry_flag_is_a_register():
    op = decoded("addc.cc.u32 d, a, b")
    assert (op.results, op.sources) == (("d", CARRY), ["a", "b", CARRY])


def test_a_video_instruction_names_parts_of_its_registers():
    op = decoded("vadd.s32.u32.s32.sat d.h1, a.b0, b, c")
    assert (op.results, op.sources, op.operation.selectors) == (("d",), ["a", "b", "c"], ("h1", "b0", "", ""))
