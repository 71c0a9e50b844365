"""Act on a package as soon as the program has imported it, so that one which never does pays nothing."""

import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


class _Watcher:
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name = name
        self._action = action
        self._is_looking = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec = find_spec(name)
        finally:
            self._is_looking = False
        if spec and spec.loader and spec.origin:
            spec.loader = _Loader(spec.loader, self._action)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, action: Callable[[], object]) -> None:
        self._loader = loader
        self._action = action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action()


def when_imported(name: str, action: Callable[[], object]) -> Callable[[], None]:
    """Call `action` once the top-level package `name` is imported. Returns a function that calls it off."""
    watcher = _Watcher(name, action)
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, watcher)

    def call_off() -> None:
        with suppress(ValueError):
            sys.meta_path.remove(watcher)

    return call_off
