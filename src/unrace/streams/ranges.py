"""Histories by address, for a real card, whose allocators cut the same memory into other pieces over time."""

from unrace.streams.timeline import History, Timeline

_FEWEST_KEPT = 512


class Ranges:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._histories: dict[tuple[int, int], History] = {}
        self._room = _FEWEST_KEPT

    def history(self, start: int, size_bytes: int) -> History:
        if (start, size_bytes) not in self._histories:
            if len(self._histories) >= self._room:
                self._drop_finished()
            history = History()
            for (other_start, other_size), other in self._histories.items():
                if other_start < start + size_bytes and start < other_start + other_size:
                    history.before.append((other, start - other_start))
                    other.before.append((history, other_start - start))
            self._histories[start, size_bytes] = history
        return self._histories[start, size_bytes]

    def _drop_finished(self) -> None:
        """The newest are kept whatever their state, since the operation in hand has yet to use them."""
        entries = list(self._histories.items())
        older, newest = entries[: -_FEWEST_KEPT // 4], entries[-_FEWEST_KEPT // 4 :]
        self._histories = dict([each for each in older if self._timeline.is_pending(each[1], None)] + newest)
        kept = set(self._histories.values())
        for history in kept:
            history.before = [each for each in history.before if each[0] in kept]
        self._room = max(_FEWEST_KEPT, 2 * len(kept))
