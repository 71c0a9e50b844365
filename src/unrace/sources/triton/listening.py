"""What the Triton interceptor tells and asks its owner. Safe to import without Triton."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from unrace.sources.tensors import Buffers
from unrace.sources.triton.configs import Config, describe

if TYPE_CHECKING:
    from unrace.sources.triton.calls import Bound, Call


class Listener:
    """Its methods call `bind` at the moment whose tensors the launch would see. A `stream` is a handle."""

    executes = False

    def check(self, bind: Callable[[], "Bound"], stream: int | None = None) -> None:
        """A configuration that the card might run, in place of the one that is started."""

    def start(self, bind: Callable[[], "Bound"], stream: int | None = None) -> None:
        """A kernel, selected or not, is launched."""

    def skipped(self, kernel: str, config: Config, reason: str) -> None:
        """An autotuner would drop this configuration."""

    def buffers(self) -> Buffers:
        """For one launch."""
        return Buffers(lambda _: True)

    def current_stream(self) -> int:
        return 0

    def timing(self) -> float:
        """In milliseconds."""
        return 1.0


class Collector(Listener):
    """Keeps the calls, and why the other configurations were skipped."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.reasons: list[str] = []

    def check(self, bind: Callable[[], "Bound"], stream: int | None = None) -> None:
        self.calls.append(bind().call)

    start = check

    def skipped(self, kernel: str, config: Config, reason: str) -> None:
        self.reasons.append(f"{describe(kernel, config)}: {reason}")
