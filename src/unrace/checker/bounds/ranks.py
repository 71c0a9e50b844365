"""Addresses in the shared memory of a cluster, where unknown data picks the CTA."""

from unrace.checker.values import Unknown, Value, with_formula

_KEEP_THE_RANK = ("add", "cvta", "cvt", "guarded")


def split_rank(address: Value) -> tuple[Value, Value] | None:
    """The rank that a `mapa` put into the address, and the address as it would be without that."""
    if not isinstance(address, Unknown) or not (formula := address.formula):
        return None
    if formula.operation.name == "mapa":
        return formula.operands[1], formula.operands[0]
    candidates = formula.operands[: 1 + (formula.operation.name == "add")]
    for index, operand in enumerate(candidates if formula.operation.name in _KEEP_THE_RANK else ()):
        if found := split_rank(operand):
            operands = (*formula.operands[:index], found[1], *formula.operands[index + 1 :])
            return found[0], with_formula(
                Unknown(address.sources, address.sameness), formula.operation, operands
            )
    return None
