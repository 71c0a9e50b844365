"""`[tool.unrace]` in the nearest pyproject.toml."""

import os
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec

from unrace.model.cards import cards_for
from unrace.model.codes import lookup
from unrace.model.errors import InputError
from unrace.model.launch import GlobalMemory
from unrace.plumbing import fields
from unrace.plumbing.cache import DEFAULT_LIMIT_BYTES
from unrace.plumbing.reading import read_bytes, read_text
from unrace.plumbing.records import convert


class Settings(msgspec.Struct, frozen=True, rename="kebab"):
    arch: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    vary: Mapping[str, tuple[Any, ...]] = {}
    global_memory: GlobalMemory = "auto"
    ptx_only: bool = False
    trust_reads: bool = False
    execute_seconds: Annotated[float, msgspec.Meta(ge=0)] = 60.0
    strict: bool = False
    jobs: Annotated[int, msgspec.Meta(ge=1)] | None = None
    time_budget: Annotated[float, msgspec.Meta(gt=0, le=1e7)] | None = None
    severity: Mapping[str, str] = {}
    baseline: Path | None = None
    cache_dir: Path | None = None
    cache_size: int = DEFAULT_LIMIT_BYTES

    def overridden(self, **given: Any) -> "Settings":
        """With each value that is not None checked and put in place of the present one."""
        changes = {name: value for name, value in fields.table(given, _KEYS).items() if value is not None}
        for name in changes.keys() & _SHORT_FORMS.keys():
            with fields.within(_KEYS[name]):
                changes[name] = _SHORT_FORMS[name](changes[name])
        checked = convert({_KEYS[name]: value for name, value in changes.items()}, Settings)
        return msgspec.structs.replace(self, **{name: getattr(checked, name) for name in changes})

    def taking(self, options: Mapping[str, Any]) -> tuple["Settings", dict[str, Any]]:
        """Overridden by those of `options` that are settings; and the others."""
        ours = {name: value for name, value in options.items() if name in _KEYS}
        return self.overridden(**ours), {name: options[name] for name in options.keys() - ours.keys()}


_KEYS = {each.name: each.encode_name for each in msgspec.structs.fields(Settings)}


def load(folder: Path | None = None) -> Settings:
    """From the first pyproject.toml with our table in `folder` or above it, within the repository."""
    folder = (folder or Path.cwd()).absolute()
    for each in (folder, *folder.parents):
        path = each / "pyproject.toml"
        if os.path.isfile(path) and (table := _table(path)) is not None:
            with fields.within(f"{path} [tool.unrace]"):
                return _settings(table, each)
        if os.path.exists(each / ".git"):
            break
    return Settings()


def _table(path: Path) -> Any:
    if b"unrace" not in read_bytes(path).replace(b"\0", b""):  # Then it is not ours to find fault with.
        return None
    try:
        tools = tomllib.loads(read_text(path)).get("tool")
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    return tools.get("unrace") if isinstance(tools, dict) else None


def _settings(table: Any, folder: Path) -> Settings:
    spelt = {key.replace("_", "-"): value for key, value in fields.table(table).items()}
    fields.table(spelt, _KEYS.values())
    settings = Settings().overridden(**{key.replace("-", "_"): value for key, value in spelt.items()})
    paths = {name: getattr(settings, name) for name in ("baseline", "cache_dir")}
    return settings.overridden(**{name: folder / path for name, path in paths.items() if path})


def _one_or_more(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]


def _vary(value: Any) -> dict[str, tuple[Any, ...]]:
    if not isinstance(value, Mapping):
        raise fields.expected("a table such as {num_warps = [4, 8]}", value)
    varied = {name: tuple(_one_or_more(more)) for name, more in value.items()}
    for name in varied.keys() & {"num_warps", "num_stages", "num_ctas"}:
        with fields.within(name):
            varied[name] = fields.integers(varied[name], minimum=1)
            if name != "num_stages" and any(number.bit_count() != 1 for number in varied[name]):
                raise fields.expected("powers of two", varied[name])
    return varied


def _severities(value: Any) -> dict[str, str]:
    levels = ("error", "warning", "note", "ignore")
    return {lookup(code).name: fields.choice(level, levels) for code, level in fields.table(value).items()}


_SHORT_FORMS: dict[str, Callable[[Any], Any]] = {
    "arch": lambda value: [card.arch for card in cards_for(value)],
    "kernels": _one_or_more,
    "exclude": _one_or_more,
    "vary": _vary,
    "cache_size": fields.byte_count,
    "severity": _severities,
    "global_memory": lambda value: fields.choice(value, get_args(GlobalMemory)),
}
