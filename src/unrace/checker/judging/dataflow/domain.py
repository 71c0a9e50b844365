"""What stands for data while it is followed: an array with a column for each thread, and some rows.

Every row is moved as the data's bits would be, so packing, shuffles and memory need no cases for each domain.
"""

from typing import Protocol

import numpy as np

from unrace.checker.values import Array
from unrace.ir import ops

Bytes = Array  # uint8, by row, thread and byte


class Domain(Protocol):
    rows: int

    def constant(self, values: Array) -> Array:
        """For values that are known."""

    def input(self, names: Array) -> Array:
        """For unknown data, which is the same wherever its name is."""

    def compute(
        self, operation: ops.Operation, operands: list[Array], known: list[Array | None]
    ) -> list[Array]:
        """`known` holds the values of those operands that the slice knows."""

    def choose(self, condition: Array, chosen: Array, other: Array) -> Array:
        """By a condition that the slice does not know."""

    def combine(self, *arrays: Array, salt: int | Array = 0) -> Array:
        """For some function of all of these. Unequal salts stand for different functions."""

    def fold(self, array: Array) -> Array:
        """Combines along the last axis."""

    def loosen(self, array: Array) -> Array:
        """For something that may depend on only a part of what went into this."""


def as_bytes(words: list[Array], size: int) -> Bytes:
    """The low `size` bytes of each, end to end."""
    stacked = np.stack(np.broadcast_arrays(*words), axis=-1).astype(f"u{min(size, 8)}", copy=False)
    return stacked.view(np.uint8)


def as_words(data: Bytes, size: int) -> list[Array]:
    words = np.ascontiguousarray(data).view(f"u{min(size, 8)}").astype(np.uint64)
    return [words[..., index] for index in range(words.shape[-1])]
