"""A tensor argument described by its shape and dtype, so that it needs neither memory nor torch."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from unrace.model.errors import InputError

_ITEMSIZES = {
    **dict.fromkeys(("bool", "int8", "uint8"), 1),
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"), 1),
    **dict.fromkeys(("int16", "uint16", "float16", "bfloat16"), 2),
    **dict.fromkeys(("int32", "uint32", "float32"), 4),
    **dict.fromkeys(("int64", "uint64", "float64"), 8),
}
_TRITON_NAMES = {
    "int1": "bool",
    "fp8e4nv": "float8_e4m3fn",
    "fp8e5": "float8_e5m2",
    "fp8e4b8": "float8_e4m3fnuz",
    "fp8e5b16": "float8_e5m2fnuz",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
}
_TENSOR_MAP_TYPES = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "bf16", "f32", "f64", "tf32")


def tensor_map_type(dtype: str) -> str:
    """PTX's name for an element type such as `fp16` or `i32`; empty if a tensor map has none for it."""
    name = dtype.replace("fp", "f").replace("i", "s")
    return name if name in _TENSOR_MAP_TYPES else ""


@dataclass(frozen=True)
class DType:
    """An element type with the attributes that Triton reads from torch's."""

    name: str

    @classmethod
    def of(cls, dtype: Any) -> "DType":
        """From a name, or from a torch, NumPy or Triton dtype."""
        name = dtype.__name__ if isinstance(dtype, type) else str(dtype).rpartition(".")[2]
        name = _TRITON_NAMES.get(name, name)
        if name not in _ITEMSIZES:
            raise InputError(f"unknown dtype {dtype!r}; choose from {', '.join(_ITEMSIZES)}")
        return cls(name)

    @property
    def itemsize(self) -> int:
        return _ITEMSIZES[self.name]

    @property
    def is_floating_point(self) -> bool:
        return "float" in self.name

    def __str__(self) -> str:
        return self.name


class TensorSpec:
    """A tensor with unknown contents: `TensorSpec((4096, 128), "bfloat16")`.

    `strides` and `offset` count elements. The default is contiguous, at the start of an aligned allocation.
    Passing one spec for two parameters makes them alias.
    """

    def __init__(
        self, shape: int | Sequence[int], dtype: Any, *, strides: Sequence[int] | None = None, offset: int = 0
    ) -> None:
        self.shape = _counts("shape", shape)
        self.dtype = DType.of(dtype)
        self.ndim = len(self.shape)
        contiguous = tuple(math.prod(self.shape[axis + 1 :]) for axis in range(self.ndim))
        self._strides = contiguous if strides is None else _counts("strides", strides)
        (self._offset,) = _counts("offset", offset)
        if len(self._strides) != self.ndim:
            raise InputError(f"shape {self.shape} and strides {self._strides} differ in length")

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def stride(self, axis: int | None = None) -> Any:
        return self._strides if axis is None else self._strides[axis]

    def numel(self) -> int:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def data_ptr(self) -> int:
        """The offset in the allocation, in bytes: all that Triton needs to tell the alignment."""
        return self._offset * self.dtype.itemsize

    def ptr_range(self) -> int:
        """The size of the allocation, in bytes."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self._strides, strict=True))
        return (self._offset + (last + 1 if self.numel() else 0)) * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"TensorSpec({self.shape}, {self.dtype.name!r})"


def _counts(what: str, given: Any) -> tuple[int, ...]:
    try:
        counts = tuple(map(operator.index, given if isinstance(given, Sequence) else (given,)))
    except TypeError:
        raise InputError(f"a TensorSpec's {what} takes integers, not {given!r}") from None
    if any(count < 0 for count in counts):
        raise InputError(f"a TensorSpec's {what} cannot be negative: {given!r}")
    return counts
