"""The tensors of one call of the chunk recurrence, as both of its kernels take them."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Recurrence:
    """All are contiguous. Gates and the initial and final states are FP32."""

    k: torch.Tensor
    w: torch.Tensor
    u: torch.Tensor
    g: torch.Tensor | None
    gk: torch.Tensor | None
    initial_state: torch.Tensor | None
    cu_seqlens: torch.Tensor | None
    h: torch.Tensor
    v_new: torch.Tensor | None
    final_state: torch.Tensor | None
    chunk_size: int
    state_v_first: bool

    @property
    def sequences(self) -> int:
        return len(self.k) if self.cu_seqlens is None else len(self.cu_seqlens) - 1

    @property
    def length(self) -> int:
        """Of each sequence, or with `cu_seqlens` of all together."""
        return self.k.shape[1]

    @property
    def heads(self) -> int:
        return self.u.shape[2]

    @property
    def heads_per_key(self) -> int:
        return self.heads // self.k.shape[2]

    @property
    def key_dim(self) -> int:
        return self.k.shape[3]

    @property
    def value_dim(self) -> int:
        return self.u.shape[3]
