"""Declarations of variables, parameters and functions. Malformed ones raise ValueError."""

import re

from unrace.ir.operands import Variable
from unrace.isa.ptx.operands import NAME, parse_constant
from unrace.isa.ptx.syntax import Function

SPACES = ("reg", "param", "shared", "local", "global", "const")
_TYPE = re.compile(r"pred|[bsuf](?:8|16|32|64|128)|bf16|b?f16x2|tf32|texref|samplerref|surfref")
_QUALIFIERS = re.compile(r"(?:\s*\.(?:align\s+\w+|attribute\s*\([^)]*\)|[\w:]+))+")
_DECLARATOR = re.compile(rf"\s*({NAME})\s*(?:<\s*(\d+)\s*>)?\s*((?:\[[^\]]*\]\s*)*)")
_HEADER = re.compile(
    rf"\.(entry|func)\s*(?:\.attribute\s*\(.*?\)\)\s*)?(?:\(([^)]*)\))?\s*({NAME})\s*(?:\(([^)]*)\))?(.*)",
    re.DOTALL,
)
_MAX_SCOPED_REGISTERS = 100_000


def type_bytes(name: str) -> int:
    if name.endswith("x2"):
        return 4
    digits = re.search(r"\d+", name)
    return int(digits[0]) // 8 if digits else 8


def parse_variables(text: str, *, expand_registers: bool = False) -> list[Variable]:
    """The variables that one statement declares. Numbered registers are listed only on request."""
    head, _, initializer = text.partition("=")
    qualifiers = _QUALIFIERS.match(head)
    words = re.findall(r"\.(\w+)", qualifiers[0]) if qualifiers else []
    space = next((word for word in words if word in SPACES), None)
    element = next((word for word in words if _TYPE.fullmatch(word)), None)
    if qualifiers is None or space is None or element is None:
        raise ValueError(f"cannot read the declaration {text.strip()[:60]!r}")
    element_bytes = type_bytes(element) * next((int(w[1]) for w in words if w in ("v2", "v4", "v8")), 1)
    stated = re.search(r"\.align\s+(\w+)", qualifiers[0])
    align = max(1, parse_constant(stated[1]) if stated and "ptr" not in words else element_bytes)
    initial = _initial_bytes(initializer, element) if initializer else None
    symbolic = tuple(re.sub(r"[{}\s]", "", initializer).split(",")) if initializer and initial is None else ()
    variables = []
    for declarator in head[qualifiers.end() :].split(","):
        match = _DECLARATOR.fullmatch(declarator)
        if match is None:
            raise ValueError(f"cannot read the declaration {text.strip()[:60]!r}")
        size_bytes = element_bytes
        for length in re.findall(r"\[([^\]]*)\]", match[3]):
            size_bytes *= max(0, parse_constant(length.strip())) if length.strip() else 0
        size_bytes = size_bytes or len(initial or b"") or len(symbolic) * element_bytes
        count = min(int(match[2]), _MAX_SCOPED_REGISTERS) if match[2] and expand_registers else 0
        variables += [
            Variable(
                name, space, element, size_bytes, align, bool(match[3]), "ptr" in words, initial, symbolic
            )
            for name in [f"{match[1]}{index}" for index in range(count)] or [match[1]]
        ]
    return variables


def parse_header(text: str, ptx_line: int) -> Function:
    match = _HEADER.search(text)
    if match is None:
        raise ValueError("cannot read this function's name and parameters")
    function = Function(match[3], match[1] == "entry", ptx_line, _parameters(match[4]), _parameters(match[2]))
    for name, numbers in re.findall(r"\.(\w+)([\s\d,]*)", match[5]):
        function.directives[name] = tuple(int(number) for number in re.findall(r"\d+", numbers))
    return function


def _parameters(text: str | None) -> list[Variable]:
    return [parse_variables(piece)[0] for piece in text.split(",")] if text and text.strip() else []


def _initial_bytes(text: str, element: str) -> bytes | None:
    """None for an initializer that holds addresses, which only the loader knows."""
    size_bytes = type_bytes(element)
    pieces = re.sub(r"[{}\s]", "", text).split(",")
    try:
        numbers = {piece: parse_constant(piece, "d" if size_bytes == 8 else "f") for piece in set(pieces)}
    except ValueError:
        return None
    encoded = {piece: (n % 256**size_bytes).to_bytes(size_bytes, "little") for piece, n in numbers.items()}
    return b"".join(map(encoded.__getitem__, pieces))
