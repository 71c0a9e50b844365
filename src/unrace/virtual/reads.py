"""Stopping a program that asks for a value which was not computed."""

import traceback


class NotComputed(SystemExit):
    """Ends the program with its message and no traceback. `except Exception` does not swallow it."""


def is_explaining_failure() -> bool:
    """Whether pytest is printing a value for its own report, which the program never sees."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    return any(module.startswith(("_pytest._io", "_pytest.assertion.util")) for module in modules)
