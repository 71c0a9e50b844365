"""The sizes and options of one call of the chunk recurrence, as both of its kernels take them."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Recurrence:
    """A kernel takes k, w, u, g, gk, initial_state, cu_seqlens, h, v_new and final_state, all contiguous.

    With `cu_seqlens`, `length` and `chunks` count those of all sequences together. A type that is None
    stands for a tensor that is not given.
    """

    dtype: torch.dtype
    batch: int
    length: int
    sequences: int
    chunks: int
    chunk_size: int
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    g_dtype: torch.dtype | None
    gk_dtype: torch.dtype | None
    bounds_dtype: torch.dtype | None
    has_initial_state: bool
    state_v_first: bool
    saves_values: bool
    saves_state: bool

    @property
    def tokens(self) -> int:
        return self.batch * self.length

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        if self.state_v_first:
            return self.sequences, self.heads, self.value_dim, self.key_dim
        return self.sequences, self.heads, self.key_dim, self.value_dim
