"""When torch's caching allocator would hand out memory that another stream still uses.

A freed block goes back to the stream that allocated it, at once unless `record_stream` named the others
("CUDA semantics" in torch's manual). The next tensor on that stream that fits is taken to get it. A block
that no second stream has used is only taken to go to a tensor of its own size.
"""

import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from unrace.streams.clocks import Stream
from unrace.streams.queues import Queues
from unrace.streams.timeline import History

_SMALL_POOL_BYTES = 1 << 20
_FOLLOWED_BLOCKS = 256
_ROUNDING_BYTES = 512


@dataclass(eq=False)
class Block:
    home: Stream
    history: History = field(default_factory=History)
    recorded: set[Stream] = field(default_factory=set)
    is_followed: bool = False


class Allocator:
    def __init__(self, queues: Queues) -> None:
        self._queues, self._timeline = queues, queues.timeline
        self._unshared: dict[tuple[Stream, int], Block] = {}  # the last that was freed, by its home and size
        self._freed: deque[tuple[int, Block]] = deque(maxlen=_FOLLOWED_BLOCKS)

    def allocate(self, size_bytes: int, stream: Stream) -> Block:
        block, fitting = Block(stream), []
        if not size_bytes or stream in self._queues.captures:  # A graph has a pool of its own.
            return block
        for freed in list(self._freed):
            size, old = freed
            if not self._timeline.is_pending(old.history, old.home):
                self._freed.remove(freed)
            elif old.home is stream and size_bytes <= size and _is_small(size) == _is_small(size_bytes):
                fitting.append(freed)
        if fitting:
            self._freed.remove(best := min(fitting, key=lambda each: each[0]))
            block.history.before.append((best[1].history, 0))
        elif last := self._unshared.pop((stream, _rounded(size_bytes)), None):
            block.history.before.append((last.history, 0))
        return block

    def follow(self, storage: Any, block: Block) -> None:
        if not block.is_followed:
            block.is_followed = True
            weakref.finalize(storage, self.free, storage.nbytes(), block).atexit = False

    def free(self, size_bytes: int, block: Block) -> None:
        if block.history.is_freed:
            return
        safe = {stream.number for stream in block.recorded}
        block.history.uses = {key: times for key, times in block.history.uses.items() if key[0] not in safe}
        block.history.is_freed, block.history.before = True, []
        if any(number != block.home.number for number, _ in block.history.uses):
            self._freed.append((size_bytes, block))
        elif block.history.uses:
            if len(self._unshared) >= _FOLLOWED_BLOCKS:
                self._unshared.clear()
            self._unshared[block.home, _rounded(size_bytes)] = block


def _rounded(size_bytes: int) -> int:
    return -(-size_bytes // _ROUNDING_BYTES)


def _is_small(size_bytes: int) -> bool:
    return size_bytes <= _SMALL_POOL_BYTES
