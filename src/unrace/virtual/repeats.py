"""Spares a timing loop its repeats: a launch that left memory as it found it would do so again."""

import hashlib
from collections.abc import Iterable

from unrace.virtual.memory import Allocation

_SLOW_SECONDS = 0.1
_HASHED_BYTES_PER_SECOND = 100 << 20  # a small part of what hashing manages


class Repeats:
    """Launches are known by their identity. Only slow ones are followed, and only over few enough bytes."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._settled: dict[str, bytes] = {}

    def state(self, identity: str, memory: Iterable[Allocation]) -> bytes | None:
        """Of all the memory that the launch is given, if the launch is followed."""
        allocations = list(memory)
        if (
            sum(each.size_bytes for each in allocations)
            >= self._seconds.get(identity, 0) * _HASHED_BYTES_PER_SECOND
        ):
            return None
        return b"".join(
            b"%x" % each.address + hashlib.sha256(each.contents().data).digest() for each in allocations
        )

    def changes_nothing(self, identity: str, before: bytes | None) -> bool:
        return before is not None and self._settled.get(identity) == before

    def executed(self, identity: str, seconds: float, before: bytes | None, after: bytes | None) -> None:
        if seconds > _SLOW_SECONDS:
            self._seconds.setdefault(identity, seconds)
        if before is not None and before == after:
            self._settled[identity] = before
