"""How results name a tuning configuration. Safe to import without Triton."""

import math
from collections.abc import Mapping
from typing import Any

Config = Mapping[str, int | float | str | bool | None]


def plain_config(values: Mapping[str, Any]) -> Config:
    """Values that JSON can hold. Others become their name or text."""
    return {name: _plain(getattr(value, "value", value)) for name, value in values.items()}


def label(values: Mapping[str, Any]) -> Config:
    """How results name a configuration: without the cluster size, if that is one."""
    return plain_config({name: value for name, value in values.items() if (name, value) != ("num_ctas", 1)})


def _plain(value: Any) -> int | float | str | bool | None:
    if value is None or type(value) in (int, bool, str) or (type(value) is float and math.isfinite(value)):
        return value
    return getattr(value, "__name__", None) or str(value)


def describe(kernel: str, config: Config) -> str:
    return f"{kernel}[{', '.join(f'{name}={value}' for name, value in config.items())}]" if config else kernel
