"""Finds the host's stores to a pinned buffer that a copy may still be reading, where no call shows them.

A NumPy view of a staging buffer is the usual way. The source's bytes are kept, and compared when the host
next waits or copies from it again.
"""

import ctypes
from typing import Any, NamedTuple

from unrace.streams.sites import call_site
from unrace.streams.timeline import History, Timeline, Touch
from unrace.streams.uses import Operation, View

_LARGEST_BYTES, _MOST = 1 << 20, 64


class _Snapshot(NamedTuple):
    data: bytes
    offset_bytes: int
    writes: int
    storage: Any


class Snapshots:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._taken: dict[tuple[History, int], _Snapshot] = {}
        timeline.before_host_wait = self._compare_all

    def take(self, history: History, storage: Any, offset_bytes: int, size_bytes: int) -> None:
        """Just before a copy from these bytes is queued. `storage` is torch's."""
        address = storage.data_ptr() + offset_bytes
        if old := self._taken.pop((history, address), None):
            self._is_unchanged(history, address, old)
        if len(self._taken) >= _MOST:
            del self._taken[next(iter(self._taken))]
        if size_bytes <= _LARGEST_BYTES:
            data = ctypes.string_at(address, size_bytes)
            self._taken[history, address] = _Snapshot(data, offset_bytes, history.writes, storage)

    def _compare_all(self) -> None:
        self._taken = {key: each for key, each in list(self._taken.items()) if self._is_unchanged(*key, each)}

    def _is_unchanged(self, history: History, address: int, snapshot: _Snapshot) -> bool:
        """And still in flight. A write that is on the timeline has been judged already."""
        has_moved = snapshot.storage.data_ptr() + snapshot.offset_bytes != address
        if has_moved or history.writes != snapshot.writes or not self._timeline.is_pending(history, None):
            return False
        if (now := ctypes.string_at(address, len(snapshot.data))) == snapshot.data:
            return True
        first = next(at for at, pair in enumerate(zip(now, snapshot.data, strict=True)) if pair[0] != pair[1])
        store = Operation("a store some time before this line", call_site())
        self._timeline.on_host(store, [Touch(history, View(snapshot.offset_bytes + first, (1,)), True)])
        return False
