"""What a Hopper card's recorded results cannot show: Blackwell's formats, and rare cases of rounding."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.ir.operations import operation_of
from unrace.ir.arithmetic import lane_function
from unrace.ir.arithmetic.formats import FORMATS
from unrace.ir.arithmetic.lanes import read_as

REFERENCES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
}


@np.errstate(all="ignore")
def computed(opcode, *operands):
    function = lane_function(operation_of(opcode)._replace(arity=len(operands)))
    return function.compute(*map(read_as, operands, function.takes))


@pytest.mark.parametrize("name", REFERENCES)
@np.errstate(all="ignore")
def test_every_code_has_the_value_that_ml_dtypes_gives_it(name):
    codes = np.arange(1 << FORMATS[name].bits).astype(FORMATS[name].codes)
    np.testing.assert_array_equal(
        FORMATS[name].decode(codes), codes.view(REFERENCES[name]).astype(np.float32)
    )


@pytest.mark.parametrize("name", [name for name in REFERENCES if name != "ue8m0"])
@np.errstate(all="ignore")
def test_values_at_and_beside_every_tie_round_as_in_ml_dtypes(name):
    number = FORMATS[name]
    values = number.decode(np.arange(1 << number.bits).astype(number.codes))
    values = np.unique(values[np.isfinite(values)])
    ties = values[1:] / 2 + values[:-1] / 2
    x = np.concatenate(
        [values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), np.float32([3e38])]
    )
    expected = np.clip(x, -number.largest, number.largest).astype(REFERENCES[name]).view(number.codes)
    shift = 4 if number.bits == 4 else 8 * number.codes.itemsize
    assert (computed(f"cvt.rn.satfinite.{name}x2.f32", x, np.float32(0)) >> shift == expected).all()


def nearest(exact, dtype):
    guess = dtype(float(exact))
    candidates = guess, np.nextafter(guess, dtype(np.inf)), np.nextafter(guess, dtype(-np.inf))
    return min(candidates, key=lambda each: (abs(Fraction(float(each)) - exact), each.tobytes()[0] & 1))


@given(*[st.floats(-(2.0**40), 2.0**40, width=32)] * 3)
@example(1 + 2.0**-12, 1 + 2.0**-12, 2.0**-80)  # float64 rounds the sum onto a tie
@example(2.0**-75 + 2.0**-98, 2.0**-75 - 2.0**-98, 2.0**-127 + 2.0**-149)  # and here onto a subnormal tie
def test_a_single_fma_rounds_once(a, b, c):
    expected = nearest(Fraction(a) * Fraction(b) + Fraction(c), np.float32)
    assert computed("fma.rn.f32", *np.float32([a, b, c])) == expected
    assert (
        computed("fma.rn.f32", np.full((2, 1), a, "f"), np.float32(b), np.full((1, 2), c, "f")).tolist()
        == [[expected] * 2] * 2
    )


@given(*[st.floats(-1e150, 1e150)] * 3)
@example(1 + 2.0**-27, 1 + 2.0**-26, 2.0**-200)
def test_a_double_fma_rounds_once(a, b, c):
    assert computed("fma.rn.f64", *np.float64([a, b, c])) == float(Fraction(a) * Fraction(b) + Fraction(c))


def pair(low, high):
    return np.float32([low, high]).view(np.uint64)[0]


@pytest.mark.parametrize(
    ("opcode", "operands", "expected"),
    [
        ("fma.rn.f32x2", (pair(2, 3), pair(5, 7), pair(1, -1)), pair(11, 20)),
        ("max.abs.f32", np.float32([1, -4, 2]), 4),
        ("fma.rn.f32.bf16", (np.uint16(0x4000), np.uint16(0x4040), np.float32(0.5)), 6.5),
        ("cvt.rp.satfinite.ue8m0x2.f32", np.float32([1.01, 0]), 0x8000),
        ("cvt.rz.satfinite.ue8m0x2.f32", np.float32([1.99, np.inf]), 0x7FFE),
        ("cvt.rn.bf16x2.ue8m0x2", (np.uint16(0x7F81),), 0x3F804080),
        ("cvt.rn.f16x2.e2m1x2", (np.uint8(0x7A),), 0x4600BC00),
        ("cvt.rn.satfinite.e2m1x2.f32", np.float32([np.nan, -0.75]), 0x7A),
        ("cvt.rs.bf16x2.f32", (*np.float32([1 + 2**-9] * 2), np.uint32(0xC000BFFF)), 0x3F813F80),
        ("cvt.rn.satfinite.s2f6x2.f32", np.float32([0.5, -9]), 0x2080),
    ],
)
def test_instructions_that_only_blackwell_has(opcode, operands, expected):
    assert computed(opcode, *operands) == expected
