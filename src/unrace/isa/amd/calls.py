"""Puts the code of each called function in the place of its call.

A call is followed if its register holds the address of one named function on every path. A function that
never returns is a failed assertion, and becomes a trap. Those of `printf` touch only the
host's buffers, and are left out. Any other call is a gap where it is reached.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import count

from unrace.isa.amd.decode import AmdInstruction, decode
from unrace.isa.amd.listing import PADDING, AmdProgram
from unrace.isa.amd.statements import Register, parse
from unrace.isa.amd.translation.definitions import ENTRY, Definitions, Place, View

_MAX_INSTRUCTIONS = 200_000
_LOW_HALF = re.compile(r"([\w.$]+)@rel32@lo\+4")
_CALL, _JUMP = "s_swappc_b64", "s_setpc_b64"
_PRINTS = ("__ockl_printf_", "__ockl_fprintf_", "__ockl_hostcall_")
_AS_A_CALL = ("s_waitcnt 0", "s_nop 15", "s_nop 15", "v_mov_b64 v[0:1], unknown", "s_nop 15")


def inlined(kernel: AmdProgram, functions: Mapping[str, AmdProgram]) -> AmdProgram:
    if not any(each.opcode == _CALL for each in kernel.instructions):
        return kernel
    whole = replace(kernel, instructions=[], labels={}, places=[], locations=[])
    _Inliner(whole, functions).copy(kernel, (), None)
    return whole


class _Inliner:
    def __init__(self, whole: AmdProgram, functions: Mapping[str, AmdProgram]) -> None:
        self.whole, self.functions, self.numbers = whole, functions, count()
        self.callees: dict[str, dict[int, str]] = {}

    def copy(self, function: AmdProgram, callers: tuple[str, ...], returns_to: str | None) -> None:
        whole, prefix, callers = self.whole, next(self.numbers), (*callers, function.name)
        if function.name not in self.callees:
            self.callees[function.name] = _callees(function)
        starts = []
        for position, each in enumerate(function.instructions):
            starts.append(len(whole.instructions))
            origin = function.places[position], function.source_line(position)
            callee = self.functions.get(self.callees[function.name].get(position, ""))
            if callee and _only_traps(callee):
                whole.add(replace(decode("s_trap 2"), falls=False), *origin)
            elif callee and callee.name.startswith(_PRINTS) and each.opcode == _CALL:
                for text in _AS_A_CALL:
                    whole.add(decode(text), *origin)
            elif callee and callee.name not in callers and len(whole.instructions) < _MAX_INSTRUCTIONS:
                after = f"{prefix} after {position}"
                whole.add(decode("s_nop 0"), *origin)
                self.copy(callee, callers, after if each.opcode == _CALL else returns_to)
                whole.labels[after] = len(whole.instructions)
                if not each.falls:
                    whole.add(decode("s_endpgm"), *origin)
            elif returns_to and _is_return(each):
                whole.add(replace(decode("s_branch back"), targets=(returns_to,)), *origin)
            else:
                targets = tuple(f"{prefix} {target}" for target in each.targets)
                whole.add(replace(each, targets=targets) if targets else each, *origin)
        whole.labels |= {
            f"{prefix} {label}": starts[at] for label, at in function.labels.items() if at < len(starts)
        }


def _is_return(instruction: AmdInstruction) -> bool:
    return instruction.opcode == _JUMP and not instruction.targets and not instruction.unknown


def _only_traps(function: AmdProgram) -> bool:
    code = function.instructions
    leaves = (each.opcode == "s_endpgm" or (each.opcode == _JUMP and not each.targets) for each in code)
    return function.name == "__assert_fail" or (
        any(each.text == "s_trap 2" for each in code) and not any(leaves)
    )


def _callees(function: AmdProgram) -> dict[int, str]:
    """By the position of each call or tail call."""
    function.link()
    calls = [
        at
        for at, each in enumerate(function.instructions)
        if each.opcode == _CALL or (each.opcode == _JUMP and each.unknown)
    ]
    definitions, found = Definitions(function), dict[int, str]()
    for position in calls if not function.open_end(PADDING) else ():
        if isinstance(target := parse(function.instructions[position].text).terms[-1], Register):
            names = _symbols_in(definitions, Place(View.WORD, target.first), position)
            found |= {position: min(names)} if len(names) == 1 else {}
    return found


def _symbols_in(definitions: Definitions, place: Place, position: int) -> set[str]:
    """The functions whose address can have its low half there, through copies and spills; "" if unknown."""
    names, seen, waiting = set[str](), set[tuple[Place, int]](), [(place, position)]
    while waiting:
        place, position = waiting.pop()
        for writer in definitions.reaching(place, position):
            name, terms, _ = parse(definitions.program.instructions[writer].text)
            if writer != ENTRY and (source := _copied_from(name, terms, place)):
                waiting += {(source, writer)} - seen
                seen.add((source, writer))
            else:
                found = writer != ENTRY and name == "s_add_u32" and _LOW_HALF.fullmatch(str(terms[-1]))
                names.add(found[1] if found else "")
    return names


def _copied_from(name: str, terms: tuple[object, ...], place: Place) -> Place | None:
    match name, terms:
        case "s_mov_b32" | "s_mov_b64", (Register() as to, Register() as source):
            return Place(View.WORD, source.first + place.register - to.first)
        case "v_readlane_b32", (_, Register() as source, int() as lane):
            return Place(View.LANE, source.first, lane)
        case "v_writelane_b32", (_, Register() as source, int()):
            return Place(View.WORD, source.first)
    return None
