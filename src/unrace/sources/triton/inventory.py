"""Which Triton kernels a program defines, to name those that it never launches."""

import re
from typing import Any

from triton.runtime.jit import JITFunction

from unrace.plumbing.patching import Patches

_TOOLKITS = ("triton", "torch")


class Definitions:
    def __init__(self, patches: Patches) -> None:
        self._files: dict[str, str] = {}
        self._helpers: set[str] = set()
        define = JITFunction.__init__

        def define_and_note(kernel: JITFunction, *args: Any, **kwargs: Any) -> None:
            define(kernel, *args, **kwargs)
            self._note(kernel)

        patches.set(JITFunction, "__init__", define_and_note)

    def kernels(self) -> dict[str, str]:
        """Each name with its file. One that another names, or that returns a value, is a helper."""
        return {name: file for name, file in self._files.items() if name not in self._helpers}

    def _note(self, kernel: JITFunction) -> None:
        function = kernel.fn
        if str(function.__module__).partition(".")[0] in _TOOLKITS:
            return
        self._files[function.__name__] = function.__code__.co_filename
        self._helpers.update(function.__code__.co_names)
        if re.search(r"^\s*return +[^\s#]", kernel.src, re.MULTILINE):
            self._helpers.add(function.__name__)
