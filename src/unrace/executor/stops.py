"""Why a launch was not run to its end. Its outputs may then be half written."""

from typing import Literal

from unrace.ir.ops import Op
from unrace.model.errors import UnraceError


class Stopped(UnraceError):
    """`file` and `line` are in the user's source, where the PTX has a line table."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason, self.file, self.line, self.ptx_line, self.opcode = reason, "", 0, 0, ""

    def at(self, op: Op) -> "Stopped":
        if not self.opcode:
            (self.file, self.line), self.ptx_line, self.opcode = op.location, op.ptx_line, op.opcode
        return self

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.opcode}: {self.reason}" if self.opcode else self.reason


class Undefined(Stopped):
    """The launch reached something that has no definition here. The kernel is probably not at fault."""


# What operands that do not fit their instruction make NumPy or a step raise. ptxas would have refused them.
MISFITS = (ValueError, TypeError, LookupError)


def misfit(error: Exception) -> Undefined:
    return Undefined(f"it cannot be executed with these operands ({type(error).__name__}: {error})")


class Fault(Stopped):
    """The kernel did what a GPU does not survive."""

    def __init__(self, reason: str, kind: Literal["stray", "hang", "misuse"] = "misuse") -> None:
        super().__init__(reason)
        self.kind = kind


class Trapped(Stopped):
    """The kernel ran `trap`, or failed an assertion."""


class TooLong(Stopped):
    """With `at_least`, it rests on CTAs that had not finished, so it is only a lower bound."""

    def __init__(self, estimate_seconds: float, at_least: bool = False) -> None:
        about = "more than" if at_least else "about"
        super().__init__(f"executing this launch on the CPU would take {about} {estimate_seconds:,.3g} s")
        self.estimate_seconds, self.at_least = estimate_seconds, at_least
        self.args = (estimate_seconds, at_least)
