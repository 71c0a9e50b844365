"""On a GPU, the driver sees only code and bytes. This adds Triton's configuration and source file."""

import dataclasses
import threading
from typing import Any

from unrace.model.launch import Launch
from unrace.plumbing.patching import Patches


class Labels(threading.local):
    _kernel: Any = None
    _given: dict[str, Any] | None = None

    def install(self, patches: Patches) -> None:
        from triton.runtime.autotuner import Autotuner
        from triton.runtime.jit import JITFunction

        run = JITFunction.run

        def run_labelled(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._kernel, self._given = kernel, dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            try:
                return run(kernel, *args, **kwargs)
            finally:
                self._kernel = self._given = None

        patches.set(JITFunction, "run", run_labelled)
        # With timings from disk only the winner would run, and ours are slowed by the capture.
        patches.set(Autotuner, "check_disk_cache", lambda tuner, key, configs, time_all: bool(time_all()))

    def applied(self, launch: Launch) -> tuple[Launch, str]:
        """The launch with its configuration, and the file that it comes from."""
        if self._given is None:
            return launch, launch.ptx_name
        from unrace.sources.triton.configs import plain_config

        names = [param.name for param in self._kernel.params if param.is_constexpr]
        given = {
            name: self._given[name] for name in (*names, "num_warps", "num_stages") if name in self._given
        }
        return dataclasses.replace(launch, config=plain_config(given)), self._kernel.fn.__code__.co_filename
