"""Replace attributes of other libraries for a while."""

from contextlib import ExitStack
from typing import Any

_ABSENT = object()


class Patches(ExitStack):
    """Everything is put back on exit, last first."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        previous = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if previous is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, previous)
