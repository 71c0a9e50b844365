"""The numbers that torch draws on a card, so that a seeded test has the same inputs here.

Each thread of torch's kernel has a stream of Philox4x32-10 (Salmon and others, 2011), and takes 128 bits at a
time. They go to elements that lie a whole grid apart, so the numbers depend on the card's size.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from unrace.model.cards import Card

Words = list[NDArray[Any]]
_BLOCK, _WORDS, _AT_ONCE = 256, 4, 1 << 14
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_WIDE_RANGE = 1 << 28  # From here on, an integer is drawn from 64 bits.
_MASK = 0xFFFFFFFF


class Distribution(NamedTuple):
    """`shape` makes `at_once` numbers from a thread's four words."""

    at_once: int
    shape: Callable[[Words], list[Any]]


def distribution_of(name: str, given: Mapping[str, Any], dtype: Any) -> Distribution | None:
    """For an operator and its arguments by name. None if it is not known how the card draws them."""
    is_double = dtype == torch.float64
    if name in ("rand", "rand_like", "uniform_") and dtype.is_floating_point:
        ends = torch.tensor([given.get("from", 0), given.get("to", 1)], dtype=dtype)
        return Distribution(4 >> is_double, partial(_uniform, ends))
    if name in ("randn", "randn_like", "normal_", "normal") and dtype.is_floating_point:
        moments = given.get("mean", 0), given.get("std", 1)
        is_plain = not any(map(torch.is_tensor, moments))
        return Distribution(4 >> is_double, partial(_normal, *moments, is_double)) if is_plain else None
    low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to"))
    if name in ("randint", "randint_like", "random_") and isinstance(high, int):
        return Distribution(2 if high - low >= _WIDE_RANGE else 4, partial(_integers, low, high - low))
    return None


def offsets_taken(distribution: Distribution, count: int, card: Card) -> int:
    return _WORDS * -(-count // (_threads(count, card) * distribution.at_once))


def fill(tensor: Any, distribution: Distribution, card: Card, seed: int, offset: int) -> None:
    """In the order of its memory."""
    ordered = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    count = ordered.numel()
    flat, threads = (
        ordered.view(-1) if ordered.is_contiguous() else ordered.new_empty(count),
        _threads(count, card),
    )
    for turn, start in enumerate(range(0, count, threads * distribution.at_once)):
        for first in range(0, min(threads, count - start), _AT_ONCE):
            streams = np.arange(first, min(first + _AT_ONCE, threads, count - start), dtype=np.uint32)
            for index, values in enumerate(
                distribution.shape(_philox(seed, offset // _WORDS + turn, streams))
            ):
                part = flat[start + index * threads + first :][: len(streams)]
                part.copy_(torch.as_tensor(values)[: len(part)])
    if not ordered.is_contiguous():
        ordered.copy_(flat.view(ordered.shape))


def _threads(count: int, card: Card) -> int:
    return _BLOCK * max(1, min(-(-count // _BLOCK), card.sm_count * (card.threads_per_sm // _BLOCK)))


def _philox(seed: int, counter: int, streams: NDArray[np.uint32]) -> Words:
    words: Words = [
        np.full_like(streams, counter & _MASK),
        np.full_like(streams, counter >> 32),
        streams,
        0 * streams,
    ]
    for turn in range(10):
        keys = [(seed >> 32 * at) + turn * step & _MASK for at, step in enumerate(_KEY_STEPS)]
        left, right = (
            (words[2 * at] * np.uint64(each)).view(np.uint32) for at, each in enumerate(_MULTIPLIERS)
        )
        words = [right[1::2] ^ words[1] ^ keys[0], right[::2], left[1::2] ^ words[3] ^ keys[1], left[::2]]
    return words


def _fractions(words: Words, is_double: bool) -> list[Any]:
    """In (0, 1]."""
    if not is_double:
        return [each.astype(np.float32) * np.float32(2**-32) + np.float32(2**-33) for each in words]
    wide = (low ^ high.astype(np.uint64) << 21 for low, high in (words[:2], words[2:]))
    return [each * 2.0**-53 + 2.0**-54 for each in wide]


def _uniform(ends: Any, words: Words) -> list[Any]:
    (low, high), is_double = ends, ends.dtype == torch.float64
    width, precision = float(high - low), torch.float64 if is_double else torch.float32
    exact = (torch.from_numpy(each).double() * width + float(low) for each in _fractions(words, is_double))
    return [
        torch.where(each == high, low, each) for each in (each.to(precision).to(ends.dtype) for each in exact)
    ]


def _normal(mean: float, deviation: float, is_double: bool, words: Words) -> list[Any]:
    """Box and Muller's method. The card's sine is approximate, so the last bits of a float32 can differ."""
    fractions, values = _fractions(words, is_double), []
    for radial, angular in zip(fractions[::2], fractions[1::2], strict=True):
        radius, angle = np.sqrt(-2 * np.log(radial)), angular * (2 * np.pi)
        values += [np.sin(angle) * radius * deviation + mean, np.cos(angle) * radius * deviation + mean]
    return values


def _integers(low: int, width: int, words: Words) -> list[Any]:
    wide: Words = [each.astype(np.uint64) for each in words]
    wide = [wide[0] << 32 | wide[1], wide[2] << 32 | wide[3]] if width >= _WIDE_RANGE else wide
    return [(each % width + low % 2**64).view(np.int64) for each in wide]
