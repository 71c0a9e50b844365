"""Saved launches: versioned JSON that holds or names a kernel's code and says how it is launched."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Unpack

from unrace.binaries.images import MAGICS
from unrace.model.errors import InputError
from unrace.model.launch import Launch
from unrace.plumbing import fields
from unrace.plumbing.fields import within
from unrace.plumbing.reading import PathLike, decode, read_bytes, read_text
from unrace.plumbing.writing import write_text
from unrace.sources.arguments import from_argument
from unrace.sources.modules import NoSuchKernel, launches_in_file, launches_in_ptx
from unrace.sources.nvcc import compile_cuda
from unrace.sources.overrides import LaunchOptions, merge, normalise

SCHEMA = 1
_CODE_KEYS = ("ptx", "file", "ptx_name")
_ENTRY_KEYS = (*_CODE_KEYS, *(key for key in LaunchOptions.__annotations__ if key != "launch"))


@dataclasses.dataclass(frozen=True)
class Entry:
    """One launch as its file describes it. Its code is inline, in another file, or left to the caller."""

    origin: str
    options: LaunchOptions
    ptx: str | None
    file: str | None
    ptx_name: str

    def launches(self, overrides: LaunchOptions, compiler: Callable[..., str] = compile_cuda) -> list[Launch]:
        options = merge(self.options, overrides)
        if self.ptx is not None:
            return launches_in_ptx([self.ptx], self.ptx_name, options)
        if self.file is None:
            raise InputError(f'{self.origin} names no code: add "file" or "ptx", or pass it with --launch')
        return launches_in_file(self.file, read_bytes(self.file), options, compiler)


def save_launch(launch: Launch, path: PathLike) -> None:
    """Write `launch`, PTX included, so that `unrace check` can read it on any machine."""
    save_launches([launch], path)


def save_launches(launches: Sequence[Launch], path: PathLike) -> None:
    """They must share their PTX, which is written once."""
    tables = [launch_to_dict(launch) for launch in launches]
    shared = {
        key: value for key, value in tables[0].items() if all(each.get(key) == value for each in tables)
    }
    if len(tables) > 1:
        own = [{key: value for key, value in each.items() if key not in shared} for each in tables]
        shared = {"schema": SCHEMA, "launches": own, **shared}
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in shared.items())
    write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")


def load_launch(path: PathLike, **options: Unpack[LaunchOptions]) -> Launch:
    """The one launch that a file and the options of `unrace check` describe."""
    launches = launches_at(path, normalise(options))
    if len(launches) != 1:
        kernels = ", ".join(dict.fromkeys(str(launch.kernel) for launch in launches))
        raise InputError(f"{path} describes {len(launches)} launches ({kernels}), and one was expected")
    return launches[0]


def launches_at(path: PathLike, given: LaunchOptions) -> list[Launch]:
    """`given` wins over the file that its `launch` names, which wins over what `path` itself says."""
    described: list[LaunchOptions] = [{}]
    if launch_file := given.get("launch"):
        described = [entry.options for entry in read_entries(read_text(launch_file), launch_file)]
    data = read_bytes(path)
    compiler = functools.cache(compile_cuda)  # Many shapes of one kernel need one compile.
    return [launch for lower in described for launch in _launches(path, data, merge(lower, given), compiler)]


def _launches(
    path: PathLike, data: bytes, options: LaunchOptions, compiler: Callable[..., str]
) -> list[Launch]:
    if not data.startswith(MAGICS):
        text = decode(data, path)
        if Path(path).suffix.lower() == ".json" or text.lstrip().startswith("{"):
            return _chosen(read_entries(text, path), options, compiler)
    return launches_in_file(path, data, options, compiler)


def _chosen(entries: list[Entry], options: LaunchOptions, compiler: Callable[..., str]) -> list[Launch]:
    """The entries may name several files, and a kernel given in `options` need be in only one."""
    launches, absences = [], []
    for entry in entries:
        try:
            launches += entry.launches(options, compiler)
        except NoSuchKernel as error:
            absences.append(error)
    if absences and not (launches and "kernel" in options):
        raise absences[0]
    return launches


def launch_to_dict(launch: Launch) -> dict[str, Any]:
    unset = Launch("")
    names = [field.name for field in dataclasses.fields(launch) if field.name != "ptx"]
    table = {name: getattr(launch, name) for name in names if getattr(launch, name) != getattr(unset, name)}
    table["grid"] = launch.grid if launch.has_grid else None
    if launch.args:
        table["args"] = {str(key): from_argument(value) for key, value in launch.args.items()}
    if launch.config:
        table["config"] = dict(launch.config)
    return {"schema": SCHEMA, **table, "ptx": launch.ptx}


def read_entries(text: str, path: PathLike) -> list[Entry]:
    """The launches in a saved launch's text. Those under `launches` inherit the keys beside that list."""
    with within(path):
        document = fields.table(fields.parse_json(text))
        _check_schema(document)
        shared = dict(fields.table(document, ("schema", "launches", *_ENTRY_KEYS)))
        del shared["schema"]
        variants = shared.pop("launches", None)
        if variants is None:
            return [_entry(shared, {}, path)]
        if not isinstance(variants, list) or not variants:
            raise fields.expected("a list of one or more objects under launches", variants)
        entries = []
        for index, variant in enumerate(variants):
            with within(f"launches[{index}]"):
                entries.append(_entry(shared, fields.table(variant, _ENTRY_KEYS), path))
        return entries


def _check_schema(document: dict[str, Any]) -> None:
    if "results" in document:
        raise InputError("this is a report, not a saved launch")
    if "schema" not in document:
        raise InputError(f'a saved launch needs "schema": {SCHEMA}')
    with within("schema"):
        version = fields.integer(document["schema"])
    if version != SCHEMA:
        raise InputError(f"it has schema {version}, and this version of unrace reads schema {SCHEMA}")


def _entry(shared: dict[str, Any], own: dict[str, Any], path: PathLike) -> Entry:
    folder = Path(path).parent
    source = own if own.keys() & {"ptx", "file"} else {**shared, **own}
    code = {}
    for key in _CODE_KEYS:
        if source.get(key) is not None:
            with within(key):
                code[key] = fields.string(source[key])
    if "ptx" in code and "file" in code:
        raise InputError('give "ptx" or "file", not both')
    lower, upper = (
        normalise({key: value for key, value in table.items() if key not in _CODE_KEYS}, folder)
        for table in (shared, own)
    )
    if "ptx" in code and "grid" not in shared | own:  # Files that unrace wrote leave out a grid of one CTA.
        lower["grid"] = (1, 1, 1)
    file = os.fspath(folder / code["file"]) if "file" in code else None
    return Entry(
        os.fspath(path), merge(lower, upper), code.get("ptx"), file, code.get("ptx_name", f"{path} (PTX)")
    )
