"""What a user says about a launch, from options, keywords or a saved launch, and how it is laid over one."""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, cast

from unrace.model.launch import Argument, Launch
from unrace.plumbing import fields
from unrace.plumbing.fields import within
from unrace.plumbing.reading import PathLike
from unrace.sources.arguments import parameter_key, to_argument

Sizes = int | str | Sequence[int]


class LaunchOptions(TypedDict, total=False):
    """The keywords of `read_launches`. One that is None counts as not given."""

    kernel: str | None
    arch: str | None
    grid: Sizes | None
    block: Sizes | None
    cluster: Sizes | None
    smem: int | str | None
    args: Mapping[Any, Any] | Sequence[Any] | None
    arg_names: Sequence[str] | None
    sm_count: int | None
    dependent_launch: bool | None
    cooperative: bool | None
    config: Mapping[str, Any] | None
    comment: str | None
    launch: PathLike | None
    include: Sequence[PathLike] | None
    define: Sequence[str] | None
    nvcc_flags: Sequence[str] | None


def normalise(options: Mapping[str, Any], folder: Path = Path()) -> LaunchOptions:
    """Validate `options` and bring each to the type that `Launch` has. Paths are relative to `folder`."""
    readers: dict[str, Callable[[Any], Any]] = {
        "kernel": fields.string,
        "arch": fields.arch,
        "grid": fields.dim3,
        "block": fields.dim3,
        "cluster": fields.dim3,
        "smem": fields.byte_count,
        "args": lambda value: _arguments(value, folder),
        "arg_names": fields.strings,
        "sm_count": lambda value: fields.integer(value, minimum=1),
        "dependent_launch": fields.boolean,
        "cooperative": fields.boolean,
        "config": _config,
        "comment": lambda value: value if isinstance(value, str) else json.dumps(value),
        "launch": lambda value: _path(value, folder),
        "include": lambda value: _paths(value, folder),
        "define": fields.strings,
        "nvcc_flags": fields.strings,
    }
    normal = {}
    for key, value in fields.table(dict(options), readers).items():
        if value is not None:
            with within(key):
                normal[key] = readers[key](value)
    return cast(LaunchOptions, normal)


def _arguments(value: object, folder: Path) -> dict[int | str, Argument]:
    if not isinstance(value, Mapping | list | tuple):
        raise fields.expected("a list, or an object keyed by position or name", value)
    arguments = {}
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        if item is not None:
            with within(key):
                arguments[parameter_key(key)] = to_argument(item, folder)
    return arguments


def _config(value: object) -> dict[str, Any]:
    table = fields.table(dict(value) if isinstance(value, Mapping) else value)
    if not all(item is None or isinstance(item, int | float | str) for item in table.values()):
        raise fields.expected("numbers, strings or booleans as values", value)
    return table


def _path(value: object, folder: Path) -> Path:
    return folder / (value if isinstance(value, os.PathLike) else fields.string(value))


def _paths(value: object, folder: Path) -> tuple[Path, ...]:
    return tuple(_path(item, folder) for item in (value if isinstance(value, list | tuple) else [value]))


def merge(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> LaunchOptions:
    """Both sets of normalised options, `upper` winning. Tables and compiler flags add up."""
    merged = {**lower, **upper}
    for key in lower.keys() & upper.keys():
        if key in ("args", "config"):
            merged[key] = {**lower[key], **upper[key]}
        elif key in ("include", "define", "nvcc_flags"):
            merged[key] = (*lower[key], *upper[key])
    if "args" in lower and "args" in upper:
        names = merged.get("arg_names", ())
        # One parameter may be keyed by name in one set and by position in the other.
        for position, name in enumerate(names):
            for old, new in ((position, name), (name, position)):
                if new in upper["args"] and old not in upper["args"]:
                    merged["args"].pop(old, None)
    return cast(LaunchOptions, merged)


def apply(launch: Launch, options: LaunchOptions) -> Launch:
    """`launch` with normalised `options` laid over it. One built by hand is validated on the way."""
    names = [
        field.name for field in dataclasses.fields(launch) if field.name in LaunchOptions.__annotations__
    ]
    if not launch.has_grid and "grid" not in options:
        names.remove("grid")
    merged: Mapping[str, Any] = merge(normalise({name: getattr(launch, name) for name in names}), options)
    return dataclasses.replace(launch, **{name: merged[name] for name in names if name in merged})
