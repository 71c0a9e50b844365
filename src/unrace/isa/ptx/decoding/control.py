"""Branches, calls, and instructions that change nothing (PTX ISA 9.7.12 and 9.7.19)."""

from typing import Any

from unrace.ir import ops
from unrace.ir.operands import Operand, items_of
from unrace.isa.ptx.decoding.modifiers import Binder, Modifiers


def branch(modifiers: Modifiers) -> Binder:
    modifiers.optional("uni")
    if modifiers.has("idx"):
        return lambda index, table: ops.Branch((str(table),), index)
    return lambda label: ops.Branch((str(label),))


def leave(modifiers: Modifiers, *, returns: bool) -> Binder:
    modifiers.optional("uni")
    return lambda: ops.Exit(returns)


def call(modifiers: Modifiers) -> Binder:
    modifiers.optional("uni")

    def bind(*operands: Operand) -> ops.Op:
        returned = () if isinstance(operands[0], str) else items_of(operands[0])
        callee, *rest = operands[not isinstance(operands[0], str) :]
        return ops.Call(
            str(callee), returned, items_of(rest[0]) if rest and not isinstance(rest[0], str) else ()
        )

    return bind


def hint(modifiers: Modifiers, *, known: str = "") -> Binder:
    modifiers.cache_hints()
    modifiers.every(known)
    return lambda *_: ops.Hint()


def opaque(modifiers: Modifiers, *, known: str, meaning: Any = "") -> Binder:
    modifiers.every(known)
    return lambda *_: ops.Opaque(meaning)
