"""Where `exec` has all its lanes, whatever the data.

There a vector instruction needs no guard, and its result owes nothing to what the register held before. The
analysis follows one lane: a state says which masks have its bit set and which clear, and a mask that decides
`exec` splits a state in two. So `if`, `else` and a divergent loop each come out whole at their end.
"""

import re
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import product
from operator import and_
from typing import NamedTuple

from unrace.isa.amd import decode
from unrace.isa.amd.statements import Register, Statement, Term, parse
from unrace.isa.amd.translation.definitions import EXEC, Definitions

_MAX_STATES = 48
MASK_LOGIC = re.compile(r"s_(mov|not|and|or|xor|nand|nor|xnor|andn[12]|orn[12])(_saveexec|_wrexec)?_b64")
_TRUTH: dict[str, Callable[..., int]] = {
    "mov": lambda a: a,
    "not": lambda a: ~a,
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    "andn1": lambda a, b: ~a & b,
    "andn2": lambda a, b: a & ~b,
    "orn1": lambda a, b: ~a | b,
    "orn2": lambda a, b: a | ~b,
}


class _State(NamedTuple):
    """Each has both bits of the register pairs that it knows."""

    ones: int
    zeros: int

    def bit(self, term: Term) -> int | None:
        if not isinstance(term, Register):
            return {0: 0, -1: 1}.get(term) if isinstance(term, int) else None
        return 1 if self.ones >> term.first & 3 == 3 else 0 if self.zeros >> term.first & 3 == 3 else None

    def given(self, term: Term, bit: int | None) -> "_State":
        pair = 3 << term.first if isinstance(term, Register) else 0
        return _State(self.ones & ~pair | pair * (bit == 1), self.zeros & ~pair | pair * (bit == 0))

    def covers(self, other: "_State") -> bool:
        return not (self.ones & ~other.ones or self.zeros & ~other.zeros)


_EXEC = Register(EXEC, 2)


def partly_masked(definitions: Definitions) -> set[int]:
    """The positions at which some lane may be off."""
    if not any(registers & decode.EXEC for registers in definitions.writes):
        return set()
    blocks, graph, masked = definitions.program.blocks, definitions.graph, set[int]()
    entering, waiting = {0: {_State(decode.EXEC, 0)}}, {0}
    while waiting:
        waiting.remove(block := min(waiting))
        states = _cross(definitions, blocks[block], entering[block], masked)
        last = definitions.program.instructions[blocks[block][-1]].opcode
        for after in set(graph.successors[block]) - {graph.exit}:
            is_empty = last == ("s_cbranch_execnz" if after == block + 1 else "s_cbranch_execz")
            is_decided = is_empty and len(set(graph.successors[block])) > 1
            arriving = (
                {each.given(_EXEC, 0) for each in states if each.bit(_EXEC) != 1} if is_decided else states
            )
            known = entering.get(after, set())
            if new := {each for each in arriving if not any(old.covers(each) for old in known)}:
                entering[after] = _fewer(known | new)
                waiting.add(after)
    return masked


def _cross(definitions: Definitions, block: range, states: set[_State], masked: set[int]) -> set[_State]:
    code, is_whole = definitions.program.instructions, _is_whole(states)
    for position in block:
        if not is_whole:
            masked.add(position)
        if not (written := definitions.writes[position] & decode.SCALAR):
            continue
        if logic := MASK_LOGIC.fullmatch(code[position].opcode):
            statement = parse(code[position].text)
            states = _fewer({new for old in states for new in _after(old, statement, logic[1], logic[2])})
        else:
            states = {_State(each.ones & ~written, each.zeros & ~written) for each in states}
        if written & decode.EXEC and (is_whole := _is_whole(states)):
            states = _fewer(states, 1)
    return states


def _after(state: _State, statement: Statement, name: str, variant: str | None) -> Iterator[_State]:
    target, *sources = (*statement.terms, _EXEC) if variant else statement.terms
    splits = bool(variant) or target == _EXEC or name == "xor"
    choices = [(0, 1) if (bit := state.bit(each)) is None else (bit,) for each in sources]
    outcomes = {bits: _TRUTH[name](*bits) & 1 for bits in product(*choices)}
    if not splits:
        results = set(outcomes.values())
        yield state.given(target, results.pop() if len(results) == 1 else None)
        return
    for bits, result in outcomes.items():
        case = reduce(lambda so_far, pair: so_far.given(*pair), zip(sources, bits, strict=True), state)
        case = case.given(target, bits[-1] if variant == "_saveexec" else result)
        yield case.given(_EXEC, result) if variant else case


def _is_whole(states: set[_State]) -> bool:
    return all(each.ones & decode.EXEC == decode.EXEC for each in states)


def _fewer(states: set[_State], limit: int = _MAX_STATES) -> set[_State]:
    """More than `limit` become one, which knows what they all know."""
    if len(states) <= limit:
        return states
    return {_State(*(reduce(and_, column) for column in zip(*states, strict=True)))}
