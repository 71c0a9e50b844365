"""Section 8 of the PTX manual, word by word of memory, for one execution that grows a step at a time.

It departs from the manual where unrace says that it does: two plain stores of one value do not race, and a
bulk store needs no proxy fence after a read of global memory. It also leaves out some executions: coherence
order is the order of execution, and no load reads a later store. The order of `fence.sc` limits the values
that loads can return, but excuses no race.
"""

from typing import NamedTuple

CTA, CLUSTER, GPU = range(3)
GLOBAL = -1  # the owner of a place in global memory; a CTA owns its shared memory
EQUAL_VALUES = "race of strong stores or copies with one value"


class Fault(Exception):
    def __init__(self, kind, *lines):
        super().__init__(f"{kind} at line {' and '.join(map(str, lines))}")
        self.kind, self.lines = kind, lines


class Past(NamedTuple):
    """Sets of accesses, a bit for each.

    `ordered` precede this point in causality order (8.9.5). For `fenced`, an async-proxy fence lies on the
    way (8.6). No load may return a value older than a write in `seen` (8.10.5, 8.10.6).
    """

    ordered: int = 0
    fenced: int = 0
    seen: int = 0

    def __or__(self, other):
        return Past(self.ordered | other.ordered, self.fenced | other.fenced, self.seen | other.seen)

    @classmethod
    def of(cls, bits):
        return cls(bits, 0, bits)


class Site(NamedTuple):
    """Where an operation runs, and its scope: None if it is weak."""

    cta: int
    cluster: int
    scope: int | None

    def is_morally_strong_with(self, other):
        """8.7: both are strong, and each one's scope includes the other's thread."""
        distance = CTA if self.cta == other.cta else CLUSTER if self.cluster == other.cluster else GPU
        return None not in (self.scope, other.scope) and min(self.scope, other.scope) >= distance


class Access(NamedTuple):
    """`stored` is the value of a store, or what a copy took its value from."""

    bit: int
    line: int
    site: Site
    writes: bool
    in_async_proxy: bool = False
    stored: object = None
    is_copy: bool = False


class Release(NamedTuple):
    """The first operation of a release pattern (8.8), and what precedes it."""

    site: Site
    past: Past


class Write(NamedTuple):
    """`chain` holds the writes that precede its readers in observation order (8.9.2)."""

    value: int
    access: Access
    chain: int = 0
    releases: frozenset = frozenset()


class Word(NamedTuple):
    """The accesses that a new one may race with, and the writes in coherence order."""

    accesses: frozenset
    writes: tuple

    def touched(self, access, past, *, is_global, lenient):
        """8.7.1: conflicting accesses race unless they are ordered or morally strong."""
        for earlier in self.accesses:
            if earlier.bit == access.bit or not (earlier.writes or access.writes):
                continue
            if not earlier.bit & past.ordered:
                if kind := _race(earlier, access, lenient):
                    raise Fault(kind, earlier.line, access.line)
            elif access.in_async_proxy > earlier.in_async_proxy:
                is_excused = lenient and self._may_skip_proxy_fence(earlier, access)
                is_excused |= is_global and not earlier.writes
                if not (is_excused or earlier.bit & past.fenced):
                    raise Fault("missing proxy fence", earlier.line, access.line)
        # A copy's completion publishes only the copy, yet whoever sees it is past what it overwrote.
        covered = past.ordered if access.is_copy and access.writes else 0
        kept = (each for each in self.accesses if not each.bit & covered)
        return Word(frozenset((*kept, access)), self.writes)

    def _may_skip_proxy_fence(self, earlier, access):
        """After a read or a cp.async, and over a store that has been read back."""
        is_store = earlier.writes and not earlier.is_copy
        was_read = any(not (each.writes or each.in_async_proxy) for each in self.accesses)
        return not is_store or (access.writes and was_read)

    def readable(self, past):
        """A strong load may return any write from the latest that it has seen on."""
        seen = [index for index, write in enumerate(self.writes) if write.access.bit & past.seen]
        return self.writes[max(seen, default=0) :]

    def written(self, write):
        if write.access.site.scope is None:
            return Word(self.accesses, (write,))
        others = (each for each in self.writes if each.access.bit != write.access.bit)
        return Word(self.accesses, (*others, write))


def _race(first, second, lenient):
    """The kind of race that two conflicting, unordered accesses have, if any."""
    if first.site.is_morally_strong_with(second.site):
        return None
    if first.stored is None or first.stored != second.stored:
        return "race"
    are_plain = not first.is_copy and first.site.scope is None and second.site.scope is None
    return None if are_plain or lenient else EQUAL_VALUES


UNTOUCHED = Word(frozenset(), (Write(0, Access(0, 0, Site(GLOBAL, GLOBAL, None), True)),))


class View(NamedTuple):
    """A thread's past, and its half-made patterns (8.8), each with its place: None for a fence."""

    past: Past = Past()
    begun_releases: frozenset = frozenset()
    begun_acquires: frozenset = frozenset()

    def learn(self, past):
        return View(self.past | past, self.begun_releases, self.begun_acquires)

    def release(self, site, place=None):
        others = (each for each in self.begun_releases if (each[0], each[1].site) != (place, site))
        return self._replace(begun_releases=frozenset((*others, (place, Release(site, self.past)))))

    def releases_at(self, place):
        """The release patterns that a strong write to this place completes."""
        return frozenset(release for at, release in self.begun_releases if at in (None, place))

    def observe(self, place, releases):
        return self._replace(begun_acquires=self.begun_acquires | {(place, each) for each in releases})

    def acquire(self, site, place=None):
        """8.9.4: the first operation of the release and the last of the acquire must be morally strong."""
        past, left = self.past, []
        for at, release in self.begun_acquires:
            if place in (None, at) and site.is_morally_strong_with(release.site):
                past |= release.past
            else:
                left.append((at, release))
        return View(past, self.begun_releases, frozenset(left))
