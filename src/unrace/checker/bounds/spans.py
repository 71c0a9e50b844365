"""The values that an unknown integer can take in each thread: a strided interval above a known base.

Spans hold whole numbers. A register holds one of them modulo its width, and `fitted` reads it back as a type.
"""

from collections.abc import Hashable
from math import gcd
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unrace.checker.values import Known, Pool, Unknown
from unrace.checker.varying import Tiled
from unrace.ir.integers import INTEGER_BITS, extend
from unrace.model.threads import Indices

_MAX_OFFSET = 1 << 62


class Span(NamedTuple):
    """A thread's value is `origin + offsets + step * k` for some `0 <= k < choices`, and within `low..high`.

    If `free`, data can give each thread any k, whatever the others get. No two tickets of one `counter` have
    the same k.
    """

    origin: int
    offsets: Known
    step: int
    choices: int
    low: int
    high: int
    free: bool = False
    counter: Hashable | None = None

    @property
    def is_constant(self) -> bool:
        return self.low == self.high

    def shifted(self, distance: int) -> "Span":
        return self._replace(
            origin=self.origin + distance, low=self.low + distance, high=self.high + distance
        )


def between(low: int, high: int, step: int = 1, *, free: bool = False) -> Span:
    count = (high - low) // step + 1 if step else 1
    return Span(low, 0, step * (count > 1), count, low, low + (count - 1) * step, free)


def whole(type_name: str, *, free: bool = False) -> Span:
    bits = INTEGER_BITS[type_name]
    low = -(1 << bits - 1) if type_name[0] == "s" else 0
    return between(low, low + (1 << bits) - 1, free=free)


def fitted(span: Span, type_name: str) -> Span:
    limits = whole(type_name)
    span = span.shifted((span.low - limits.low) // limits.choices * -limits.choices)
    if span.high <= limits.high:
        return span
    step = gcd(span.step, limits.choices) if span.offsets == 0 else 1
    is_full = span.offsets == 0 and span.choices * step >= limits.choices
    return between(limits.low + span.origin % step, limits.high, step, free=span.free and is_full)


class Arithmetic:
    """On the spans of the `threads` that are running."""

    def __init__(self, pool: Pool, threads: Indices) -> None:
        self.pool, self.threads = pool, threads

    def known(self, value: Known, type_name: str) -> Span:
        """Read with or without a sign, whichever keeps the threads' values closer together."""
        bits = INTEGER_BITS[type_name]
        if isinstance(value, int):
            return fitted(between(value, value), f"s{bits}" if bits > 1 else type_name)
        if type(value) is Tiled and (parts := self.pool.lift(value, bits)).high - parts.low < _MAX_OFFSET:
            offsets = Tiled(parts.offset - parts.low, parts.base, parts.kinds, parts.rows, 64)
            return Span(parts.low, self.pool.settled(offsets), 0, 1, parts.low, parts.high)
        readings = []
        for signed in (True, False):
            wide = self.pool.apply(extend, value, bits, signed)
            assert not isinstance(wide, Unknown)
            numbers = self.numbers(wide)
            readings.append((int(numbers.max()) - int(numbers.min()), int(numbers.min()), wide))
        width, low, wide = min(readings, key=lambda reading: reading[0])
        if width > _MAX_OFFSET:
            return whole(type_name)
        return Span(low, self._offsets(wide, 1, -low) if width else 0, 0, 1, low, low + width)

    def numbers(self, value: Known) -> NDArray[np.int64]:
        """A row for each cluster, and a column for each thread, or one where all agree."""
        if isinstance(value, int):
            return np.array([[value]], np.uint64).view(np.int64)
        return np.ascontiguousarray(value.at(self.threads) if value.by_thread else value.array).view(np.int64)

    def flat(self, span: Span) -> Span:
        """The same for every thread."""
        if span.offsets == 0:
            return span
        parts = self.pool.lift(span.offsets)
        terms = (np.gcd.reduce(part.array, axis=None) for part in (parts.base, parts.rows))
        by_threads = [np.gcd.reduce(self.numbers(span.offsets), axis=None)] if not parts.by_cluster else terms
        step = gcd(span.step, *map(int, by_threads), parts.offset * parts.by_cluster)
        return between(span.low + (span.origin - span.low) % (step or 1), span.high, step)

    def add(self, a: Span, b: Span) -> Span:
        if a.high - a.low + b.high - b.low > _MAX_OFFSET:
            a, b = self.flat(a), self.flat(b)
        step = gcd(a.step, b.step)
        count = (a.step * (a.choices - 1) + b.step * (b.choices - 1)) // (step or 1) + 1
        offsets = self._offsets(a.offsets, 1, b.offsets)
        alone = a if not b.step else b if not a.step else between(0, 0)
        low, high = a.low + b.low, a.high + b.high
        return Span(a.origin + b.origin, offsets, step, count, low, high, alone.free, alone.counter)

    def multiply(self, a: Span, b: Span) -> Span:
        if a.is_constant or b.is_constant:
            return self.scale(b, a.low) if a.is_constant else self.scale(a, b.low)
        corners = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
        return between(min(corners), max(corners))

    def scale(self, span: Span, factor: int) -> Span:
        reach = span.offsets.high if type(span.offsets) is Tiled else int(self.numbers(span.offsets).max())
        if reach * abs(factor) > _MAX_OFFSET:
            span, reach = self.flat(span), 0
        if not factor:
            return between(0, 0)
        is_reversed = factor < 0
        first = span.origin + (reach + span.step * (span.choices - 1)) * is_reversed
        offsets = self._offsets(span.offsets, factor, -reach * factor * is_reversed)
        low, high = sorted((span.low * factor, span.high * factor))
        counter = None if is_reversed else span.counter
        return Span(
            first * factor, offsets, span.step * abs(factor), span.choices, low, high, span.free, counter
        )

    def join(self, a: Span, b: Span) -> Span:
        """Either one."""
        if a.offsets != b.offsets:
            a, b = self.flat(a), self.flat(b)
        first = min(a.origin, b.origin)
        last = max(each.origin + each.step * (each.choices - 1) for each in (a, b))
        both = between(first, last, gcd(a.step, b.step, a.origin - b.origin))
        return both._replace(offsets=a.offsets, low=min(a.low, b.low), high=max(a.high, b.high))

    def _offsets(self, offsets: Known, factor: int, addend: Known) -> Known:
        pool = self.pool
        return pool.sum(pool.scaled(pool.lift(offsets), factor), pool.lift(addend))


def clipped(span: Span, low: int, high: int) -> Span:
    """Its values within these limits. If it has none, that cannot happen, and any span is right."""
    low, high = max(span.low, low), min(span.high, high)
    if low > high:
        return span
    if span.offsets != 0 or not span.step:
        return span._replace(low=low, high=high, free=False)
    first = low + (span.origin - low) % span.step
    if first > high:
        return span
    counter = span.counter if first == span.origin else None
    return between(first, high, span.step, free=span.free)._replace(step=span.step, counter=counter)


def within(span: Span, low: int, high: int, bits: int) -> Span:
    """As `congruent`, for a register of just this width, whose span may be moved by a multiple of it."""
    if span.high - span.low + 1 >= 1 << bits and low <= high:
        return between(low, high, free=span.free and span.step == 1)
    return congruent(span, low, high, bits)


def congruent(span: Span, low: int, high: int, bits: int) -> Span:
    """Its values that equal one of low..high modulo 2**bits, where those are one interval."""
    period = 1 << bits
    first, last = -((high - span.low) // period), (span.high - low) // period
    return clipped(span, low + first * period, high + first * period) if first == last else span
