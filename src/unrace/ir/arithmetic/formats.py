"""The floating-point formats of PTX (sections 5.2.2 and 5.2.3), and rounding to them (section 6.5.2)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from unrace.ir.arithmetic.lanes import F32, F64, U8, U16, U32, U64, UNSIGNED, DType, Lanes

TO_INTEGER: dict[str, Callable[[Lanes], Lanes]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
}
# From this many lanes on, a dozen integer passes are faster than NumPy's own conversion to float16.
_MANY_LANES = 4096
# NumPy takes these faster than Python integers.
_ONE, _HALF_WORD, _UNDER_HALF = (np.array(each, U32) for each in (1, 16, 0x7FFF))


@dataclass(frozen=True, eq=False)
class Format:
    """`codes` holds a value's bits. `nan` is the code that an instruction gives for a NaN."""

    codes: DType
    bits: int
    fraction_bits: int
    least_exponent: int
    largest: float
    nan: int

    @property
    def number(self) -> DType:
        """What its values are computed in."""
        return F64 if self.bits == 64 else F32

    @cached_property
    def _values(self) -> Lanes:
        """Not through ml_dtypes, which takes longer to import than a small check takes to run."""
        codes = np.arange(1 << 8 * self.codes.itemsize) & (1 << self.bits) - 1
        if self is UE8M0:
            return np.where(codes == self.nan, np.nan, np.ldexp(1.0, codes % 255 - 127)).astype(F32)
        negative, magnitude = np.divmod(codes, 1 << (7 if self.bits == 7 else self.bits - 1))
        exponent, fraction = np.divmod(magnitude, 1 << self.fraction_bits)
        significand = fraction + (exponent > 0) * (1 << self.fraction_bits)
        values = np.ldexp(
            1.0 * significand, np.maximum(exponent - 1, 0) + self.least_exponent - self.fraction_bits
        )
        values = np.where(values <= self.largest, values, np.where(fraction, np.nan, np.inf))
        return np.where(negative, -values, values).astype(F32)

    def decode(self, codes: Lanes) -> Lanes:
        """As float32, for the formats of 16 bits and fewer."""
        if self is BF16:
            return (codes.astype(U32) << _HALF_WORD).view(F32)
        return self._values.take(codes, mode="wrap")

    def encode(self, values: Lanes) -> Lanes:
        """float32 values, rounded to nearest even. A format with no infinity needs them clamped first."""
        if self is BF16:
            bits = values.view(U32)
            codes = (bits + _UNDER_HALF + (bits >> _HALF_WORD & _ONE) >> _HALF_WORD).astype(U16)
        elif self is UE8M0:
            codes = (values.view(U32) >> 23).astype(U8)
        elif self is F16 and values.size < _MANY_LANES:
            codes = values.astype(np.float16).view(U16)
        else:
            codes = self._encode_by_adding(values)
        is_nan = values != values
        return np.where(is_nan, self.codes.type(self.nan), codes) if np.count_nonzero(is_nan) else codes

    def _encode_by_adding(self, values: Lanes) -> Lanes:
        """Adding a large enough power of two leaves the rounded fraction in the sum's low bits."""
        dropped, least = 23 - self.fraction_bits, self.least_exponent + 127 << 23
        magnitude = np.minimum(np.abs(values), np.float32(65536))
        exponent = np.maximum(magnitude.view(U32) & 0x7F800000, np.uint32(least))
        power = exponent + (dropped << 23)
        codes = (magnitude + power.view(F32)).view(U32) - power + (exponent - least >> dropped)
        return (codes | values.view(U32) >> 31 << self.bits - 1).astype(self.codes)

    def round(self, values: Lanes, mode: str) -> Lanes:
        """float64 values, rounded to the nearest that this format holds in the direction of `mode`."""
        step = np.maximum(np.frexp(values)[1] - 1, self.least_exponent) - self.fraction_bits
        rounded = np.ldexp(TO_INTEGER[mode](np.ldexp(values, -step)), step)
        overflows = np.isfinite(values) & (np.abs(rounded) > self.largest)
        limit = np.where(rounds_inward(values < 0, mode), self.largest, np.inf)
        return np.where(overflows, np.copysign(limit, values), rounded)

    def flush(self, values: Lanes) -> Lanes:
        """Subnormal values become zeros of the same sign."""
        return values * (np.abs(values) >= 2.0**self.least_exponent)


def rounds_inward(is_negative: Lanes, mode: str) -> Lanes:
    return {"rz": True, "rm": np.logical_not(is_negative), "rp": is_negative}.get(mode, False)


def exact_sum(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    """The rounded sum, and what the rounding lost."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def odd_sum(a: Lanes, b: Lanes) -> Lanes:
    """A sum whose last bit is set if it is inexact, so that rounding it again is rounding once."""
    total, lost = exact_sum(a, b)
    is_inexact = np.abs(lost) > 0
    inward = total.view(UNSIGNED[total.itemsize]) - (is_inexact & ((lost < 0) != (total < 0)))
    return (inward | is_inexact).view(total.dtype)


F16 = Format(U16, 16, 10, -14, 65504.0, 0x7FFF)
BF16 = Format(U16, 16, 7, -126, (2 - 2.0**-7) * 2.0**127, 0x7FFF)
TF32 = Format(U32, 32, 10, -126, (2 - 2.0**-10) * 2.0**127, 0x7FFFE000)
SINGLE = Format(U32, 32, 23, -126, float(np.finfo(F32).max), 0x7FFFFFFF)
DOUBLE = Format(U64, 64, 52, -1022, float(np.finfo(F64).max), 0xFFF8 << 48)
UE8M0 = Format(U8, 8, 0, -127, 2.0**127, 0xFF)
FORMATS = {
    "f16": F16,
    "bf16": BF16,
    "tf32": TF32,
    "f32": SINGLE,
    "f64": DOUBLE,
    "e4m3": Format(U8, 8, 3, -6, 448.0, 0x7F),
    "e5m2": Format(U8, 8, 2, -14, 57344.0, 0x7F),
    "e2m3": Format(U8, 6, 3, 0, 7.5, 0x1F),
    "e3m2": Format(U8, 6, 2, -2, 28.0, 0x1F),
    "e2m1": Format(U8, 4, 1, 0, 6.0, 0x7),
    "ue4m3": Format(U8, 7, 3, -6, 448.0, 0x7F),
    "ue8m0": UE8M0,
}
