"""The bits of torch tensors: hashing them where they are, poisoning them, and comparing them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from unrace.card.differences import Difference, Elements, compare

_CHUNK_BYTES = 64 << 20  # bounds the hash's temporaries
_ALLOCATORS = (
    torch.empty,
    torch.empty_like,
    torch.empty_strided,
    torch.Tensor.new_empty,
    torch.Tensor.new_empty_strided,
)
_KEY, _FIRST, _SECOND = (
    each - (1 << 64) for each in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def named_tensors(value: Any, name: str, *, numbers: bool = True) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in nested tuples, lists, dicts and dataclasses; with `numbers`, those become tensors."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif numbers and isinstance(value, np.ndarray | np.generic | float | int):
        yield name, torch.from_numpy(np.array(value))
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from named_tensors(item, f"{name}[{key!r}]", numbers=numbers)
    elif hasattr(value, "__dataclass_fields__"):
        for field in value.__dataclass_fields__:
            yield from named_tensors(getattr(value, field), f"{name}.{field}", numbers=numbers)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def digest(tensor: torch.Tensor) -> int:
    """64 bits that depend on every bit and its position. Changing one word always changes them."""
    data = as_bytes(tensor)
    total = torch.zeros((), dtype=torch.int64, device=data.device)
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk = data[start : start + _CHUNK_BYTES]
        if len(chunk) % 8 or chunk.storage_offset() % 8:
            chunk = torch.cat([chunk, chunk.new_zeros(-len(chunk) % 8)])
        words = chunk.view(torch.int64)
        mixed = torch.arange(start // 8, start // 8 + len(words), device=data.device).mul_(_KEY).add_(words)
        for factor in (_FIRST, _SECOND, 1):
            mixed.bitwise_xor_((mixed >> 32).bitwise_and_(0xFFFFFFFF)).mul_(factor)
        total += mixed.sum()
    return int(total)


def poison(tensor: torch.Tensor, byte: int) -> None:
    """Fills the tensor's own elements, and not the gaps between them."""
    pattern = torch.full((tensor.element_size(),), byte, dtype=torch.uint8, device=tensor.device)
    tensor.detach().copy_(pattern.view(tensor.dtype)[0])


class Poisoning(torch.overrides.TorchFunctionMode):
    """Poisons what `torch.empty` and its kin return, which may still hold the last run's answer."""

    def __init__(self, byte: int) -> None:
        super().__init__()
        self.byte = byte

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and function in _ALLOCATORS and type(result) is torch.Tensor:
            poison(result, self.byte)
        return result


def difference(
    name: str, expected: torch.Tensor, actual: torch.Tensor, tile: tuple[int, int] | None
) -> Difference | None:
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return None
    if expected.is_complex():
        expected, actual = torch.view_as_real(expected), torch.view_as_real(actual)
    dtype, size = expected.dtype, expected.element_size()

    def decode(bits: np.ndarray) -> np.ndarray:
        return torch.from_numpy(bits.view(np.uint8).copy()).view(dtype).double().numpy()

    epsilon = torch.finfo(dtype).eps if dtype.is_floating_point else None
    elements = Elements(str(dtype).removeprefix("torch."), size, decode, epsilon)
    old, new = (
        as_bytes(each).cpu().numpy().view(f"<u{size}").reshape(each.shape or 1) for each in (expected, actual)
    )
    return compare(name, old, new, elements, tile)
