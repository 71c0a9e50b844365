"""What the Triton interceptor tells and asks its owner. Safe to import without Triton."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from unrace.sources.triton.configs import Config, describe

if TYPE_CHECKING:
    from unrace.sources.triton.calls import Call


class Listener:
    def called(self, call: "Call") -> None:
        """A selected kernel was launched."""

    def skipped(self, kernel: str, config: Config, reason: str) -> None:
        """An autotuner would drop this configuration."""

    def emptied(self, kernel: str) -> None:
        """A kernel was given an empty grid."""

    def wrote(self, kernel: str, tensors: Sequence[Any], *, indirect: bool) -> None:
        """A kernel, selected or not, would have written these tensors, and others if `indirect`."""

    def is_known(self, tensor: Any) -> bool:
        """Whether this tensor holds what it would in a real run."""
        return True


class Collector(Listener):
    """Keeps the calls, and why the other configurations were skipped."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.reasons: list[str] = []

    def called(self, call: "Call") -> None:
        self.calls.append(call)

    def skipped(self, kernel: str, config: Config, reason: str) -> None:
        self.reasons.append(f"{describe(kernel, config)}: {reason}")
