"""Bits held in Python integers or uint64 arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

Function = Callable[..., Any]

INTEGER_BITS = {kind + str(bits): bits for kind in "bsu" for bits in (8, 16, 32, 64)} | {"pred": 1}


def mask_of(bits: int) -> int:
    return (1 << bits) - 1


def extend(value: Any, bits: int, signed: bool) -> Any:
    """The low `bits` of a value, as 64 bits."""
    if not signed:
        return value & mask_of(bits)
    sign = 1 << bits - 1
    return ((value & mask_of(bits) ^ sign) - sign) & mask_of(64)


def to_signed(value: int, bits: int) -> int:
    sign = 1 << bits - 1
    return (value & mask_of(bits) ^ sign) - sign


def as_bits(flag: Any) -> Any:
    return flag.astype(np.uint64) if isinstance(flag, np.ndarray) else int(flag)
