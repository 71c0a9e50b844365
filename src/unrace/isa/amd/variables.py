"""The variables in global memory that a listing's code points to, with their sizes and contents."""

import re
from functools import lru_cache
from typing import NamedTuple

_MAX_CONTENTS_BYTES = 1 << 16
_SIZE = re.compile(r"\.(?:size|comm)\s+([\w.$]+),\s*(\d+)\b")
_REFERENCE = re.compile(r", ?([\w.$]+)@rel32@lo")
_WIDTHS = {".byte": 1, ".short": 2, ".long": 4, ".quad": 8}


class Variable(NamedTuple):
    """`contents` is None if it starts as zeros, since then the host may fill it."""

    size: int
    contents: bytes | None


@lru_cache(maxsize=2)
def variables_in(listing: str) -> dict[str, Variable]:
    if "@rel32@" not in listing:
        return {}
    named = set(_REFERENCE.findall(listing))
    sizes = {name: int(size) for name, size in _SIZE.findall(listing) if name in named}
    return {name: Variable(size, _contents(listing, name, size)) for name, size in sizes.items()}


def _contents(listing: str, name: str, size: int) -> bytes | None:
    start = listing.find(f"\n{name}:")
    if start < 0 or size > _MAX_CONTENTS_BYTES:
        return None
    lines = listing[start + 1 : listing.find(".size", start)].splitlines()[1:]
    try:
        data = b"".join(_assembled(*line.split(None, 1)) for line in lines if line.strip())
    except (KeyError, TypeError, ValueError):  # such as an address, which only the loader knows
        return None
    return data if len(data) == size and any(data) else None


def _assembled(directive: str, operands: str) -> bytes:
    if directive in (".ascii", ".asciz"):
        text = operands[1 : operands.rindex('"')].encode().decode("unicode_escape")
        return text.encode("latin-1") + b"\0" * (directive == ".asciz")
    numbers = [int(each, 0) for each in operands.partition(";")[0].split(",")]
    if directive == ".zero":
        return bytes(numbers[1:] or [0]) * min(numbers[0], _MAX_CONTENTS_BYTES)
    width = _WIDTHS[directive]
    return b"".join((each % (1 << 8 * width)).to_bytes(width, "little") for each in numbers)


def as_directives(name: str, size: int, contents: bytes | None) -> str:
    escaped = "".join(f"\\{byte:03o}" for byte in contents or b"") if size <= _MAX_CONTENTS_BYTES else ""
    return f'.section .data\n{name}:\n\t.ascii "{escaped}"\n\t.size {name}, {size}'
