"""The parent's handle on a `Replay`. After a fault it starts another child, which makes the same inputs."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from unrace.card.differences import Difference
from unrace.card.driver import Device
from unrace.card.replay.isolation import Child
from unrace.card.replay.repeater import Digests, LaunchFault, Replay, Trial, View
from unrace.model.launch import Launch


class Session:
    def __init__(self, launch: Launch, deadline: float, views: Mapping[str, View]) -> None:
        self._launch, self._deadline, self._views = launch, deadline, views
        self._child: Child | None = None

    def device(self) -> Device:
        return self._call("device")

    def run(self, trial: Trial, runs: int) -> list[Digests]:
        return self._call("run", trial, runs)

    def difference(
        self, right: Trial, expected: Digests, wrong: Trial, slots: Sequence[int], tries: int
    ) -> Difference | None:
        try:
            return self._call("difference", right, expected, wrong, slots, tries, self._views)
        except LaunchFault:
            return None

    def _call(self, method: str, *arguments: object) -> Any:
        self._child = self._child or Child(Replay, self._launch, deadline=self._deadline)
        try:
            return self._child.call(method, *arguments)
        except LaunchFault:
            self.close()
            raise

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
