"""Replace attributes of other libraries for a while."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import wrapt

_ABSENT = object()


class Patches(ExitStack):
    """Everything is put back on exit, last first."""

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Calls go to `wrapper(wrapped, instance, args, kwargs)`. Wrappers may come off in any order."""
        self.enter_context(wrapt.scoped_function_wrapper(owner, name, wrapper))

    def set(self, owner: Any, name: str, value: Any) -> None:
        """For what is replaced outright, or is no function."""
        previous = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if previous is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, previous)
