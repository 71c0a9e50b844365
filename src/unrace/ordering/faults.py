"""What went wrong, still in terms of events."""

from dataclasses import dataclass

from unrace.ordering.events import Event
from unrace.ordering.trace import Position, Trace


@dataclass(eq=False, slots=True)
class Fault:
    """`second` ran at `position` with nothing to order it after `first`.

    `rule` is what was broken. The masks hold the threads at fault. `issuer_knows` says that the threads
    that issued `first` had seen it finish.
    """

    rule: str
    first: Event | None
    second: Event
    trace: Trace
    position: Position
    first_mask: int = 0
    second_mask: int = 0
    issuer_knows: bool = False


class TooLarge(Exception):
    """The trace has more distinct accesses than the check can hold."""
