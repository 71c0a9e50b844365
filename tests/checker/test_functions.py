import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.checker.support import check
from tests.ir.operations import operation_of
from unrace.checker.rules.functions import (
    carry_function,
    comparison_function,
    float_function,
    integer_function,
)


def integer_operation(opcode):
    return integer_function(operation_of(opcode))


def float_operation(opcode):
    return float_function(operation_of(opcode))


def comparison(relation, kind):
    return comparison_function(operation_of(f"setp.{relation}.{kind}"))


def signed(value, bits):
    value &= (1 << bits) - 1
    return value - (value >> bits - 1 << bits)


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def field(a, position, length, bits, is_signed):
    """bfe, bit by bit as the manual defines it."""
    position, length = (each % (256 if bits == 32 else 2**32) for each in (position, length))
    sign = a >> min(position + length - 1, bits - 1) & 1 if is_signed and length else 0
    return sum(
        (a >> position + i & 1 if i < length and position + i < bits else sign) << i for i in range(bits)
    )


def references(kind, bits):
    def n(value):
        return signed(value, bits) if kind == "s" else value % (1 << bits)

    return {
        "add": lambda a, b: a + b,
        "sub": lambda a, b: a - b,
        "mul.lo": lambda a, b: a * b,
        "mul.hi": lambda a, b: n(a) * n(b) >> bits,
        "mad.hi": lambda a, b, c: (n(a) * n(b) >> bits) + c,
        "div": lambda a, b: truncated(n(a), n(b)) if n(b) else -1,
        "rem": lambda a, b: n(a) - truncated(n(a), n(b)) * n(b) if n(b) else -1,
        "min": lambda a, b: min(n(a), n(b)),
        "max": lambda a, b: max(n(a), n(b)),
        "shl": lambda a, b: a << min(b % 2**32, bits),
        "shr": lambda a, b: n(a) >> min(b % 2**32, bits),
        "bfe": lambda a, b, c: field(a % (1 << bits), b, c, bits, kind == "s"),
    }


EDGES = [0, 1, 5, 16, 31, 32, 33, 63, 64, 2**15, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
WORDS = st.sampled_from(EDGES) | st.integers(0, 2**64 - 1)


@pytest.mark.parametrize("bits", [16, 32, 64])
@pytest.mark.parametrize("kind", "su")
@given(operands=st.tuples(WORDS, WORDS, WORDS))
def test_integers_and_arrays_agree_with_the_definitions(kind, bits, operands):
    for name, reference in references(kind, bits).items():
        values = operands[: reference.__code__.co_argcount]
        if (name, bits) == ("bfe", 16):
            continue
        function = integer_operation(f"{name}.{'b' if name == 'shl' else kind}{bits}")
        expected = reference(*values) % (1 << bits)
        assert function(*values) == expected, name
        for varying in range(len(values)):
            mixed = [np.full((1, 2), v, np.uint64) if at == varying else v for at, v in enumerate(values)]
            assert np.all(function(*mixed) == expected), name


@given(WORDS, WORDS)
def test_comparisons_respect_the_sign(a, b):
    assert comparison("lt", "s32")(a, b) == (signed(a, 32) < signed(b, 32))
    assert comparison("hs", "u64")(a, b) == (a >= b)


@given(WORDS, WORDS)
def test_a_carry_chain_adds_and_subtracts_wide_numbers(a, b):
    for name, expected in (("add", a + b), ("sub", a - b)):
        low, carry = (carry_function(operation_of(f"{name}.cc.u32"))(a, b, part) for part in (0, 1))
        high = carry_function(operation_of(f"{name}c.u32"))(a >> 32, b >> 32, carry, 0)
        assert high << 32 | low == expected % 2**64


@pytest.mark.parametrize(
    ("opcode", "operands", "expected"),
    [
        ("mul.wide.s32", (2**32 - 3, 4), 2**64 - 12),
        ("cvt.s64.s16", (0x8000,), 2**64 - 0x8000),
        ("cvt.sat.u8.s32", (300,), 255),
        ("bfi.b32", (0xF, 0x100, 4, 2), 0x130),
        ("shf.l.wrap.b32", (0x80000000, 1, 33), 3),
        ("prmt.b32", (0x33221100, 0x77665544, 0x0527), 0x00552277),
        ("prmt.b32.rc16", (0x33221100, 0, 1), 0x33223322),
        ("lop3.b32", (0xF0, 0xCC, 0xAA, 0x96), 0x96),
        ("bfind.s32", (2**32 - 5,), 2),
        ("dp4a.s32.u32", (0x01FF0203, 0x01010101, 10), 15),
    ],
)
def test_known_values(opcode, operands, expected):
    assert integer_operation(opcode)(*operands) == expected


def test_floats_compute_an_index_exactly_or_not_at_all():
    root = float_operation("sqrt.rn.f32")(float_operation("cvt.rn.f32.s32")(50))
    assert float_operation("cvt.rzi.s32.f32")(root) == 7
    assert float_operation("sqrt.approx.f32") is None


@pytest.mark.parametrize(
    ("kind", "one", "tie", "rounded"), [("f16", 0x3C00, 2051, 2052), ("bf16", 0x3F80, 259, 260)]
)
def test_half_floats_are_converted_and_compared(kind, one, tie, rounded):
    narrow, widen = float_operation(f"cvt.rn.{kind}.s32"), float_operation(f"cvt.rzi.s32.{kind}")
    assert (narrow(1), widen(narrow(tie))) == (one, rounded)
    assert [comparison("ne", kind)(bits, narrow(0)) for bits in (one, 0x8000, 0x7FFF)] == [1, 0, 0]


@pytest.mark.parametrize(
    ("pointer", "verdict"),
    [
        ("mov.u64 %rd1, own;", "clean"),
        ("mov.u64 %rd1, first;", "hazard"),
        ("ld.global.u64 %rd1, [%data];", "incomplete"),
    ],
)
def test_a_function_that_a_pointer_may_not_name_proves_no_error(pointer, verdict):
    store = ".func {}(.reg .b32 %at) {{ .reg .b32 %id; mov.u32 %id, %tid.x; st.shared.u32 [{}], %id; ret; }}"
    prelude = f""".shared .b32 word; {store.format("own", "%at")} {store.format("first", "word")}
    .global .u64 table[2] = {{own, first}};"""
    body = f"{pointer} SHAPE: .callprototype _ (.reg .b32 _); call %rd1, (%own), SHAPE;"
    assert check(body, prelude=prelude).verdict == verdict
