"""Typed records to and from JSON, through msgspec."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from unrace.model.errors import InputError

Record = TypeVar("Record")
_IN_WORDS = {
    "array": "a list",
    "bool": "true or false",
    "float": "a decimal number",
    "int": "a whole number",
    "null": "nothing",
    "object": "an object",
    "str": "a string",
}


def plain(value: Any) -> Any:
    """For msgspec: the built-in form of what it does not know."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "item"):  # NumPy's scalars
        return value.item()
    raise NotImplementedError(f"{type(value).__name__} has no JSON form")


def to_json(value: Any) -> Any:
    """`value` as dicts, lists, numbers and strings."""
    return msgspec.to_builtins(value, enc_hook=plain)


def convert(value: Any, kind: type[Record]) -> Record:
    """Validate decoded JSON or TOML and build a `kind`. The error says where the fault is."""
    try:
        return msgspec.convert(value, kind, dec_hook=_path)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at ")
        cause = re.sub(r"`(\w+)(?: \| null)?`", lambda name: _IN_WORDS.get(name[1], repr(name[1])), cause)
        cause = cause.replace(" >= ", " of at least ").replace("Invalid enum value", "cannot be")
        cause = cause.replace("Object missing required field", "an entry has no").replace(
            "Object contains ", ""
        )
        place = re.sub(r"^\$\.?|\[\d+\]$", "", place.replace("`", ""))
        raise InputError(f"{place}: " * bool(place) + cause[0].lower() + cause[1:]) from None


def _path(kind: type, value: Any) -> Path:
    if kind is not Path or not isinstance(value, str | os.PathLike):
        raise TypeError(f"Expected `str`, got `{type(value).__name__}`")
    return Path(value).expanduser()
