"""Calls that could not be inlined (PTX ISA 9.7.12.5).

The callee may do anything, so the result is incomplete. The runtime's own printf, malloc and free touch no
memory of the kernel's.

It can miss: a race on the text that printf reads.
"""

from unrace.checker.rules.registers import lower_undecided
from unrace.checker.slicing.lowering import Lowering
from unrace.ir import ops

_RUNTIME = ("vprintf", "malloc", "free")


def lower_call(lowering: Lowering, op: ops.Call) -> None:
    if op.callee not in _RUNTIME:
        reason = f"this call cannot be followed: its target {op.callee} is external, indirect or recursive"
        lower_undecided(lowering, reason)
