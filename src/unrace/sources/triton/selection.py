"""Which kernels to check, and which configurations beyond those that the program tries."""

import ast
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from unrace.model.errors import InputError
from unrace.plumbing.names import function_name


@dataclass(frozen=True)
class Selection:
    """`kernels` and `exclude` hold names or glob patterns, mangled or not; no `kernels` means all.

    `vary` gives more values to try for a tuning parameter. Without `prune`, autotuners prune nothing.
    """

    kernels: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    vary: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    prune: bool = True

    def wants(self, kernel: str) -> bool:
        def matches(patterns: tuple[str, ...]) -> bool:
            names = (kernel, function_name(kernel)[0])
            return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)

        return not matches(self.exclude) and (not self.kernels or matches(self.kernels))

    def variations(self, given: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """`given` itself, then every other mix of its values with the varied ones."""
        choices = {
            name: dict.fromkeys((given[name], *more)) for name, more in self.vary.items() if name in given
        }
        for values in itertools.product(*choices.values()):
            yield {**given, **dict(zip(choices, values, strict=True))}


def parse_variations(options: Iterable[str]) -> dict[str, list[Any]]:
    """From options such as `num_warps=4,8`."""
    varied: dict[str, list[Any]] = {}
    for option in options:
        name, _, values = (part.strip() for part in option.partition("="))
        if not name.isidentifier() or not values.strip(","):
            raise InputError(f"cannot vary {option!r}: expected NAME=VALUE[,VALUE...], such as num_warps=4,8")
        varied.setdefault(name, []).extend(
            _literal(each.strip()) for each in values.split(",") if each.strip()
        )
    return varied


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
