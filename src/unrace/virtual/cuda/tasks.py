"""The work that a call puts on a stream, or into a graph."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from unrace.streams.clocks import Stream
from unrace.streams.graphs import Work


class Kind(IntEnum):
    """As `cudaGraphNodeType` numbers them."""

    KERNEL, COPY, FILL, HOST, GRAPH, EMPTY, WAIT, RECORD = range(8)
    ALLOCATE, FREE, CONDITIONAL = 10, 11, 13


@dataclass(frozen=True)
class Task:
    """`detail` is what the program may later ask of its node."""

    kind: Kind
    run: Work
    detail: Any = None

    def __call__(self, on: Stream) -> None:
        self.run(on)


def kind_of(work: Work) -> Kind:
    """Triton and torch put bare work into a graph."""
    return work.kind if isinstance(work, Task) else Kind.KERNEL
