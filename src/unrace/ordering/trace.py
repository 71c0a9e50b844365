"""One run's events in order. Stretches that repeat are stored once, so long loops cost little memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from unrace.ordering.events import Event

Batch = tuple[Event, ...]


@dataclass(eq=False, slots=True)
class Chunk:
    events: Batch
    uses: int = 0


class Position(NamedTuple):
    chunk: int
    event: int


@dataclass(eq=False)
class Trace:
    """`pending` takes new events, in batches. Traces that share `store` share their chunks."""

    store: dict[tuple[Batch, ...], Chunk] = field(default_factory=dict)
    chunks: list[Chunk] = field(default_factory=list)
    pending: list[Batch] = field(default_factory=list)
    finished: bool = False
    cluster_size: int = 1  # CTAs are numbered cluster by cluster

    def cut(self) -> None:
        key = tuple(self.pending)
        self.pending.clear()
        chunk = self.store.get(key)
        if chunk is None:
            chunk = self.store[key] = Chunk(tuple(chain.from_iterable(key)))
        chunk.uses += 1
        self.chunks.append(chunk)

    def distinct_chunks(self) -> tuple[Chunk, ...]:
        """In the order of their first use."""
        return tuple(dict.fromkeys(self.chunks))

    def before(self, position: Position) -> Iterator[Event]:
        """The events that precede `position`, latest first."""
        if position.chunk < len(self.chunks):
            yield from reversed(self.chunks[position.chunk].events[: position.event])
        for index in range(position.chunk - 1, -1, -1):
            yield from reversed(self.chunks[index].events)


def distinct_events(traces: list[Trace]) -> list[Event]:
    chunks = dict.fromkeys(chain.from_iterable(trace.chunks for trace in traces))
    return list(dict.fromkeys(chain.from_iterable(chunk.events for chunk in chunks)))
