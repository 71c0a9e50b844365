"""`[tool.unrace]` in the nearest pyproject.toml."""

import dataclasses
import os
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from unrace.model.cards import cards_for
from unrace.model.errors import InputError
from unrace.plumbing import fields
from unrace.plumbing.reading import read_bytes, read_text

_GLOBAL_MEMORY = ("auto", "full", "off")


@dataclass(frozen=True)
class Settings:
    arch: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    vary: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    global_memory: Literal["auto", "full", "off"] = "auto"
    ptx_only: bool = False
    trust_reads: bool = False
    strict: bool = False
    jobs: int | None = None
    baseline: Path | None = None
    cache_dir: Path | None = None

    def overridden(self, **given: Any) -> "Settings":
        """With each value that is not None checked and put in place of the present one."""
        changes = {}
        for name, value in given.items():
            if value is not None:
                with fields.within(name.replace("_", "-")):
                    changes[name] = _READERS[name](value)
        return dataclasses.replace(self, **changes)

    def taking(self, options: Mapping[str, Any]) -> tuple["Settings", dict[str, Any]]:
        """Overridden by those of `options` that are settings; and the others."""
        ours = {name: value for name, value in options.items() if name in _READERS}
        return self.overridden(**ours), {name: options[name] for name in options.keys() - ours.keys()}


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
    fields.table(spelt, [name.replace("_", "-") for name in _READERS])
    settings = Settings().overridden(**{key.replace("-", "_"): value for key, value in spelt.items()})
    paths = {name: getattr(settings, name) for name in ("baseline", "cache_dir")}
    return settings.overridden(**{name: folder / path for name, path in paths.items() if path})


def _patterns(value: Any) -> tuple[str, ...]:
    is_many = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    return fields.strings(list(value) if is_many else value)


def _vary(value: Any) -> dict[str, tuple[Any, ...]]:
    if not isinstance(value, Mapping):
        raise fields.expected("a table such as {num_warps = [4, 8]}", value)
    varied = {
        name: tuple(more) if isinstance(more, Iterable) and not isinstance(more, str) else (more,)
        for name, more in value.items()
    }
    for name in varied.keys() & {"num_warps", "num_stages", "num_ctas"}:
        with fields.within(name):
            varied[name] = fields.integers(varied[name], minimum=1)
            if name != "num_stages" and any(number.bit_count() != 1 for number in varied[name]):
                raise fields.expected("powers of two", varied[name])
    return varied


def _global_memory(value: Any) -> str:
    if value not in _GLOBAL_MEMORY:
        raise fields.expected("auto, full or off", value)
    return str(value)


def _path(value: Any) -> Path:
    return Path(value if isinstance(value, os.PathLike) else fields.string(value)).expanduser()


_READERS: dict[str, Callable[[Any], Any]] = {
    "arch": lambda value: tuple(card.arch for card in cards_for(value)),
    "kernels": _patterns,
    "exclude": _patterns,
    "vary": _vary,
    "global_memory": _global_memory,
    "ptx_only": fields.boolean,
    "trust_reads": fields.boolean,
    "strict": fields.boolean,
    "jobs": lambda value: fields.integer(value, minimum=1),
    "baseline": _path,
    "cache_dir": _path,
}
