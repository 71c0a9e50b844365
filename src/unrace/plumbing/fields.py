"""Checks on hand-written values, shared by saved launches and command-line options."""

import difflib
import json
import numbers
import re
import reprlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from unrace.model.errors import InputError
from unrace.model.launch import Dim3


@contextmanager
def within(place: object) -> Iterator[None]:
    """Prefix the message of any InputError with where it arose."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def expected(what: str, value: object) -> InputError:
    return InputError(f"expected {what}, got {reprlib.repr(value)}")


def suggest(word: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(word, choices, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        cause = error.msg
        if text.startswith(("//", "/*", "#"), error.pos):
            cause = 'JSON has no comments; use a "comment" key'
        elif text.startswith(("}", "]"), error.pos) and text[: error.pos].rstrip().endswith(","):
            cause = "JSON allows no comma before a closing bracket"
        raise InputError(f"not valid JSON at line {error.lineno}, column {error.colno}: {cause}") from None
    except RecursionError:
        raise InputError("the JSON is nested too deeply") from None
    except ValueError:
        raise InputError("the JSON holds a number that is too long") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise InputError(f"the key {key!r} is given twice")
        table[key] = value
    return table


def table(value: object, keys: Collection[str] | None = None) -> dict[str, Any]:
    """A JSON object. A misspelt key is an error, because ignoring it would check another launch."""
    if not isinstance(value, dict):
        raise expected("an object", value)
    for key in value:
        if keys is not None and key not in keys:
            raise InputError(f"unknown key {key!r}; {suggest(str(key), keys)}")
    return value


def integer(value: object, minimum: int | None = None) -> int:
    """A whole number, also when written as `"0x10"` or `512.0`."""
    number = None
    if isinstance(value, float):
        number = int(value) if value.is_integer() else None
    elif isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
    elif isinstance(value, str):
        number = parse_integer(value)
    if number is None or (minimum is not None and number < minimum):
        raise expected("a whole number" + ("" if minimum is None else f" of at least {minimum}"), value)
    return number


def byte_count(value: object) -> int:
    """Also when written as `48K`, `48KiB` or `2M`. The units are binary, as in CUDA's manuals."""
    scaled = isinstance(value, str) and re.fullmatch(r"(\d{1,12}) ?([KMG])(?:i?B)?", value.strip(), re.I)
    if scaled:
        return int(scaled[1]) << 10 * (1 + "KMG".index(scaled[2].upper()))
    return integer(value, minimum=0)


def parse_integer(text: str) -> int | None:
    try:
        return int(text, 0 if re.match(r"\s*[+-]?0[xXbB]", text) else 10)
    except ValueError:
        return None


def integers(value: object, minimum: int | None = None) -> tuple[int, ...]:
    """One number, a list, or text such as `64,64` or `64x64`."""
    if isinstance(value, str):
        value = re.split(r"[,;]|(?<!\b0)[x\u00d7]", value.strip().strip("()[]").rstrip(","))
    return tuple(integer(item, minimum) for item in (value if isinstance(value, Sequence) else [value]))


def dim3(value: object) -> Dim3:
    sizes = integers(value, minimum=1)
    if not 1 <= len(sizes) <= 3:
        raise expected("one to three sizes", value)
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


def string(value: object) -> str:
    if not isinstance(value, str):
        raise expected("a string", value)
    return value


def strings(value: object) -> tuple[str, ...]:
    return tuple(string(item) for item in (value if isinstance(value, list | tuple) else [value]))


def choice(value: object, choices: Sequence[str]) -> str:
    if value not in choices:
        raise expected(f"{', '.join(choices[:-1])} or {choices[-1]}", value)
    return str(value)


def boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise expected("true or false", value)
    return value


def arch(value: object) -> str:
    """`sm_90`, also when written as `sm90`, `90`, `9.0` or `compute_90`."""
    text = str(value).strip().lower()
    if re.fullmatch(r"gfx[0-9a-f]+", text):
        return text
    match = re.fullmatch(r"(?:sm|compute)?[_-]?(\d{1,2})\.?(\d[af]?)", text)
    if not match:
        raise expected("an architecture such as sm_90", value)
    return f"sm_{match[1]}{match[2]}"
