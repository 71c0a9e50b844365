"""Typed records to and from JSON, through msgspec."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from unrace.model.errors import InputError

Record = TypeVar("Record")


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
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at ")
        place = place.replace("`", "").removeprefix("$").lstrip(".")
        raise InputError(f"{place}: " * bool(place) + cause[0].lower() + cause[1:]) from None
