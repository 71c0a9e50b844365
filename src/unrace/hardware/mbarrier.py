"""The state of one mbarrier object (PTX ISA 9.7.13.15).

A phase ends when no arrival is pending and no byte is due. A wait tells phases apart by parity alone.
"""

from dataclasses import dataclass, field
from typing import Any

MAX_COUNT = (1 << 20) - 1


@dataclass(eq=False, slots=True)
class Mbarrier:
    """`phase` counts completed phases. `bytes_due` may be negative: bytes can land before they are expected.

    `contributor` is the one set of threads that has contributed to this phase, or `SEVERAL`.
    `arrivers` holds everyone that ever arrived, for hang reports.
    """

    expected: int
    pending: int
    phase: int = 0
    bytes_due: int = 0
    bytes_expected: int = 0
    arrival_expects: bool = False
    contributor: Any = None
    arrivers: dict[Any, int] = field(default_factory=dict)

    def passes(self, parity: int) -> bool:
        return self.phase & 1 != parity & 1

    def contribute(self, who: Any, arrivals: int, expected_bytes: int, landed_bytes: int) -> bool:
        """Whether this ends the phase. The caller must then `flip`."""
        alone = self.contributor in (None, who) and not landed_bytes
        self.contributor = who if alone else SEVERAL
        self.bytes_expected += expected_bytes
        self.bytes_due += expected_bytes - landed_bytes
        self.pending -= arrivals
        if arrivals:
            self.arrivers[who] = self.phase
            self.arrival_expects |= expected_bytes > 0
        return self.pending == 0 and self.bytes_due == 0

    def flip(self) -> None:
        self.phase += 1
        self.pending = self.expected
        self.bytes_expected = 0
        self.arrival_expects = False
        self.contributor = None

    def shortfall(self) -> str:
        """What the current phase still waits for."""
        parts = []
        if self.pending:
            parts.append(f"{self.pending} of {self.expected} arrival{'s' * (self.expected != 1)} never came")
        if self.bytes_due > 0:
            parts.append(f"{self.bytes_due} of {self.bytes_expected} expected bytes never came")
        elif self.bytes_due < 0:
            parts.append(f"{-self.bytes_due} bytes landed that nothing expected")
        return ", and ".join(parts)


SEVERAL = object()
