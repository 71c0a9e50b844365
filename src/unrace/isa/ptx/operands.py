"""Operands: registers, constants, vectors and addresses. Malformed ones raise ValueError."""

import ast
import operator
import re
import struct
from collections.abc import Callable, Mapping

from unrace.ir.operands import Address, Operand, Vector

NAME = r"[A-Za-z_$%][\w$]*"
_NAME = re.compile(rf"!?{NAME}(?:\.\w+)*")
_NAME_AND_OFFSET = re.compile(rf"({NAME})\s*(?:([+-].*)|\[(.+)\])?", re.DOTALL)
_INTEGER = re.compile(r"(-?)(0[xX][0-9a-fA-F]+|0[bB][01]+|\d+)[uU]?[lL]{0,2}")
_FLOAT_BITS = re.compile(r"(-?)0([fFdD])([0-9a-fA-F]{8}|[0-9a-fA-F]{16})")
_FLOAT = re.compile(r"-?(?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][+-]?\d+)?")
_PIECE = re.compile(r"\s*(\[[^\]]*\]|\{[^}]*\}|\((?:[^()]|\([^()]*\))*\)(?=\s*(?:,|$))|[^,]+)\s*(?:,|$)")
_MAX_EXPRESSION_CHARS = 200
_UNARY: dict[type, Callable[[int], int]] = {
    ast.USub: operator.neg,
    ast.UAdd: int,
    ast.Invert: operator.invert,
}
_BINARY: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    ast.Mod: operator.mod,
    ast.LShift: lambda a, b: a << min(b, 64),
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
}


def parse_operands(text: str, float_format: str) -> tuple[Operand, ...]:
    """`float_format` is the struct code that a decimal float literal takes in this instruction."""
    # A texture fetch can write `{a, b}|p`. `[a].unified` is a plain address here.
    text = re.sub(r"\}\s*\|\s*([^,\s]+)", r", \1}", text) if "|" in text else text.replace("].unified", "]")
    if "[" in text or "{" in text or "(" in text:
        return tuple(_operand(piece.strip(), float_format) for piece in _PIECE.findall(text))
    return tuple([_operand(piece.strip(), float_format) for piece in text.split(",")]) if text else ()


def parse_constant(text: str, float_format: str = "f") -> int:
    """An integer expression's value, or a float's bits."""
    if match := _INTEGER.fullmatch(text):
        digits = match[2]
        value = int(digits, 8) if digits[0] == "0" and digits.isdigit() else int(digits, 0)
        return -value if match[1] else value
    if match := _FLOAT_BITS.fullmatch(text):
        return int(match[3], 16) ^ (bool(match[1]) << (len(match[3]) * 4 - 1))
    try:
        if _FLOAT.fullmatch(text):
            return int.from_bytes(struct.pack("<" + float_format, float(text)), "little")
        if len(text) <= _MAX_EXPRESSION_CHARS:
            plain = _INTEGER.sub(lambda match: str(parse_constant(match[0])), " ".join(text.split()))
            if re.fullmatch(r"[-+*/%&|^~<>()\d ]+", plain):
                return _evaluate(ast.parse(plain, mode="eval").body)
    except (SyntaxError, ArithmeticError, KeyError):
        pass
    raise ValueError(f"cannot read the operand {text[:40]!r}")


def rename(operand: Operand, names: Mapping[str, str]) -> Operand:
    if isinstance(operand, Address):
        base = operand.base and names.get(operand.base, operand.base)
        return Address(base, operand.offset, tuple(_rename(item, names) for item in operand.coordinates))
    if isinstance(operand, Vector):
        return Vector(tuple(_rename(item, names) for item in operand.items))
    return _rename(operand, names)


def _rename(item: str | int, names: Mapping[str, str]) -> str | int:
    if isinstance(item, int):
        return item
    return "!" + names.get(item[1:], item[1:]) if item[0] == "!" else names.get(item, item)


def _operand(text: str, float_format: str) -> Operand:
    if _NAME.fullmatch(text):
        return text
    if text[:1] == "[" and text[-1] == "]":
        place, _, rest = text[1:-1].partition(",")
        return _address(place.strip(), _items(rest.replace("{", "").replace("}", ""), float_format))
    if text[:1] + text[-1:] == "{}" or (text[:1] + text[-1:] == "()" and not re.search(r"[-+*<|]", text)):
        return Vector(_items(text[1:-1], float_format))
    if "|" in text and not text[0].isdigit() and text[0] != "(":
        return Vector(_items(text.replace("|", ",").replace("{", "").replace("}", ""), float_format))
    if _NAME_AND_OFFSET.fullmatch(text):
        return _address(text, ())
    return parse_constant(text, float_format)


def _items(text: str, float_format: str) -> tuple[str | int, ...]:
    pieces = [piece.strip() for piece in text.split(",")] if text.strip() else []
    return tuple(
        [piece if _NAME.fullmatch(piece) else parse_constant(piece, float_format) for piece in pieces]
    )


def _address(text: str, coordinates: tuple[str | int, ...]) -> Address:
    match = _NAME_AND_OFFSET.fullmatch(text)
    if match is None:
        return Address(None, parse_constant(text), coordinates)
    offset = (match[2] or match[3] or "0").removeprefix("+").strip()
    return Address(match[1], parse_constant(offset), coordinates)


def _evaluate(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return node.value
    if isinstance(node, ast.UnaryOp):
        return _UNARY[type(node.op)](_evaluate(node.operand))
    if isinstance(node, ast.BinOp):
        return _BINARY[type(node.op)](_evaluate(node.left), _evaluate(node.right))
    raise SyntaxError
