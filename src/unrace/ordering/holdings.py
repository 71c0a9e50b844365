"""A list of bit sets in which a change to all of them costs nothing until one is read.

Every access that runs again is forgotten by everyone, and a cluster of eight CTAs has a thousand sets.
"""

from collections.abc import Iterable

_LONGEST_CHAIN = 4096


class _Moment:
    """From here to `later`, the bits in `cleared` go. Those also in `shifted` move up by one instead."""

    __slots__ = ("cleared", "later", "number", "shifted")
    later: "_Moment"

    def __init__(self, number: int) -> None:
        self.number = number
        self.cleared = self.shifted = 0


class Holdings:
    def __init__(self, sets: Iterable[int]) -> None:
        self._now = _Moment(0)
        self._aged_at: dict[int, int] = {}
        self.reset(sets)

    def __len__(self) -> int:
        return len(self._sets)

    def __getitem__(self, slot: int) -> int:
        bits, since, now = self._sets[slot], self._as_of[slot], self._now
        if since is now or not bits:
            return bits
        if since.later is not now:
            self._shorten(since)
        if lost := bits & since.cleared:
            bits = self._sets[slot] = bits ^ lost ^ (lost & since.shifted) << 1
        self._as_of[slot] = now
        return bits

    def __setitem__(self, slot: int, bits: int) -> None:
        self._sets[slot], self._as_of[slot] = bits, self._now

    def append(self) -> None:
        self._sets.append(0)
        self._as_of.append(self._now)

    def reset(self, sets: Iterable[int]) -> None:
        self._sets = list(sets)
        self._as_of = [self._now] * len(self._sets)

    def all(self) -> list[int]:
        self.reset(map(self.__getitem__, range(len(self._sets))))
        return self._sets

    def forget(self, bits: int, shifted: int = 0) -> None:
        past = self._now
        past.cleared, past.shifted = bits, shifted
        self._now = past.later = _Moment(past.number + 1)
        if not self._now.number % _LONGEST_CHAIN:
            self.all()

    def age(self, token: int) -> None:
        """Whoever held `token` holds the next bit instead, and whoever held only that holds neither."""
        self.forget(token * 0b11, token)
        self._aged_at[token] = self._now.number

    def revoke(self, token: int) -> None:
        self.forget(token)
        self._aged_at[token] = self._now.number

    def infer(self, premises: int, token: int) -> None:
        """Gives `token` to each set that holds all of `premises`."""
        aged_at = self._aged_at.get(token, 0)
        candidates = [
            slot
            for slot, (bits, since) in enumerate(zip(self._sets, self._as_of, strict=True))
            if not (bits & token and since.number >= aged_at) and bits & premises == premises
        ]
        for slot in candidates:
            if self[slot] & premises == premises:
                self._sets[slot] |= token

    def _shorten(self, first: _Moment) -> None:
        """Makes each moment on the way from `first` lead straight to the present."""
        way, now = [first], self._now
        while way[-1].later is not now:
            way.append(way[-1].later)
        later = way.pop()
        for moment in reversed(way):
            if moment.shifted or later.shifted:
                ours, theirs = moment.shifted, later.shifted
                moment.shifted = (ours ^ ours & later.cleared) | (theirs ^ theirs & moment.cleared)
            moment.cleared |= later.cleared
            moment.later, later = now, moment
