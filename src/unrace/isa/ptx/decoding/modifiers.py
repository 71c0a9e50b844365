"""The modifiers of one opcode. A decoder takes those that it knows; any that are left make it unknown."""

import re
from collections.abc import Callable, Iterable

from unrace.ir.operands import Address, Operand
from unrace.ir.ops import Op, Order, Scope, StateSpace

# Takes an instruction's operands. It is made once for each opcode.
Binder = Callable[..., Op]

_SCOPES = {"cta": Scope.CTA, "cluster": Scope.CLUSTER, "gpu": Scope.GPU, "sys": Scope.SYSTEM}
_ORDERS = {order.name.lower(): order for order in Order}
_SPACE = r"global|local|const|param(?:::entry|::func)?|shared(?:::cta|::cluster)?"
_CACHE_HINT = r"L[12]::(?:evict_(?:normal|unchanged|first|last)|no_allocate)|L2::(?:cache_hint|64B|128B|256B)"


class Unsupported(Exception):
    """The opcode lacks a modifier that it needs, or has no decoder."""


class Modifiers:
    def __init__(self, parts: Iterable[str]) -> None:
        self.left = list(parts)

    def optional(self, pattern: str) -> str | None:
        """Takes the first that matches the regular expression."""
        found = next((part for part in self.left if re.fullmatch(pattern, part)), None)
        if found is not None:
            self.left.remove(found)
        return found

    def has(self, pattern: str) -> bool:
        return self.optional(pattern) is not None

    def required(self, pattern: str) -> str:
        found = self.optional(pattern)
        if found is None:
            raise Unsupported
        return found

    def every(self, pattern: str) -> tuple[str, ...]:
        return tuple(iter(lambda: self.optional(pattern), None))

    def space(self) -> tuple[StateSpace, bool]:
        """The first state space, and whether an address in it can name another CTA's shared memory."""
        name = self.optional(_SPACE) or ""
        return StateSpace(name.partition("::")[0]), name in ("", "shared::cluster")

    def order(self, default: Order) -> Order:
        return _ORDERS.get(self.optional("|".join(_ORDERS)) or "", default)

    def scope(self, default: Scope) -> Scope:
        return _SCOPES.get(self.optional("|".join(_SCOPES)) or "", default)

    def vector(self) -> int:
        return int((self.optional("v[248]") or "v1")[1])

    def shape(self) -> tuple[int, int, int]:
        m, n, k = map(int, re.findall(r"\d+", self.required(r"m\d+n\d+k\d+")))
        return m, n, k

    def cache_hints(self) -> bool:
        """Takes them all, and says whether a cache policy is among the operands."""
        return "L2::cache_hint" in self.every(_CACHE_HINT)

    def is_paired(self) -> bool:
        return self.optional("cta_group::[12]") == "cta_group::2"


def address(operand: Operand) -> Address:
    if not isinstance(operand, Address):
        raise TypeError
    return operand


def constant(operand: Operand) -> int:
    if not isinstance(operand, int) or operand < 0:
        raise TypeError
    return operand
