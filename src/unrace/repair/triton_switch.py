"""The switch that repairs Triton kernels between their compilation and their first launch.

A repair is found for a launch, and a loop that a short launch never enters may hide a race. So a kernel is
checked again for each new shape, and a repaired one is assembled again by Triton's own backend.
"""

import base64
import logging
import re
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from triton.backends.amd.compiler import HIPBackend
from triton.compiler import CompiledKernel, make_backend
from triton.runtime.errors import PTXASError

from unrace.engine.result_cache import checker_version
from unrace.model.errors import UnraceError
from unrace.model.launch import Launch
from unrace.plumbing.cache import Cache, default_folder, digest
from unrace.plumbing.patching import Patches
from unrace.repair.fixing import repair
from unrace.repair.steps import Change
from unrace.sources.tensors import Buffers
from unrace.sources.triton import arguments as triton_arguments
from unrace.sources.triton import hooks as triton_hooks
from unrace.sources.triton.calls import Call
from unrace.sources.triton.driver import active_card
from unrace.sources.triton.pipeline import Build, Compiled
from unrace.sources.triton.writes import Writes

EXACT_SHAPES = 16  # After this many, only a size of another power of two counts as a new shape.
_UNPACKED = "-packed-fp32-ops"
_log = logging.getLogger("unrace.fix")


class UnrepairableError(UnraceError, PTXASError):
    """An autotuner drops a configuration that raises this, as it does one that ptxas rejects."""

    def __init__(self, message: str) -> None:
        PTXASError.__init__(self, message)
        self.args = (message,)

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass
class _History:
    """What one compiled kernel was at first, and the launches that it has been checked for."""

    asm: dict[str, Any]
    launches: list[Launch] = field(default_factory=list)
    shapes: dict[object, str] = field(default_factory=dict)  # why it is refused, or nothing


class Switch:
    """On from the moment it is made. `changes` has what it has changed so far, by kernel."""

    def __init__(self) -> None:
        self.changes: dict[str, tuple[Change, ...]] = {}
        self._cache = Cache(default_folder())
        self._histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()
        self._patches = Patches()
        self._patch_launches()
        _patch_amd(self._patches)

    def off(self) -> None:
        self._patches.close()
        for kernel, history in list(self._histories.items()):
            _load(kernel, history.asm["ptx"], history.asm["cubin"])
        self._histories.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.off()

    def _patch_launches(self) -> None:
        describe, switch = CompiledKernel.launch_metadata, self

        # Triton calls this with the grid and arguments just before it takes the kernel's handle to launch it.
        def launch_metadata(kernel: Any, grid: Any, stream: Any, *args: Any) -> Any:
            if "ptx" in kernel.asm and hasattr(kernel.src, "fn"):
                switch._before_launch(kernel, grid, args)
            return describe(kernel, grid, stream, *args)

        class RepairedCall(Call):
            """So that `unrace run` and `unrace.check` judge what would run."""

            def launch(self) -> Launch:
                launch = super().launch()
                return launch if self.card.is_amd else replace(launch, ptx=switch._repaired([launch])[0])

        self._patches.set(CompiledKernel, "launch_metadata", launch_metadata)
        self._patches.set(triton_hooks, "Call", RepairedCall)

    def _before_launch(self, kernel: Any, grid: Any, args: Sequence[Any]) -> None:
        if all(grid):
            with self._lock:
                history = self._histories.get(kernel) or self._histories.setdefault(
                    kernel, _History({**kernel.asm})
                )
                sizes = (*grid, *_sizes(args))
                rough = "about", tuple(size.bit_length() for size in sizes)
                shape = sizes if sizes in history.shapes or len(history.launches) < EXACT_SHAPES else rough
                if shape not in history.shapes:
                    history.shapes[shape] = self._admit(kernel, history, _launch_of(kernel, grid, args))
                    history.shapes.setdefault(rough, history.shapes[shape])
            if refusal := history.shapes[shape]:
                raise UnrepairableError(refusal)

    def _admit(self, kernel: Any, history: _History, launch: Launch) -> str:
        ptx, refusal = self._repaired([launch])
        if ptx != launch.ptx and history.launches:  # A step for this shape must not upset the earlier ones.
            ptx, refusal = self._repaired(
                [replace(each, ptx=history.asm["ptx"]) for each in (*history.launches, launch)]
            )
        if refusal:
            return f"{kernel.name} has a hazard that unrace cannot repair: {refusal}"
        history.launches.append(launch)
        if ptx != launch.ptx:
            _load(kernel, ptx, self._assembled(kernel, ptx))
        return ""

    def _repaired(self, launches: list[Launch]) -> tuple[str, str]:
        """The PTX to run, and why it must not be run, if so."""
        name = str(launches[0].kernel)

        def work() -> dict[str, Any]:
            fix = repair(launches, only_these=True)
            gaps = [gap.reason for result in fix.after for gap in result.gaps]
            changes = [asdict(change) for change in fix.changes] if fix.ptx else []
            return {
                "ptx": fix.ptx if changes else None,
                "changes": changes,
                "refusal": fix.reason,
                "gaps": gaps,
            }

        try:
            entry = self._cached(work, "repair", *map(Launch.identity, launches))
        except UnraceError as error:
            entry = {"ptx": None, "changes": [], "refusal": "", "gaps": [str(error)]}
        for gap in entry["gaps"][:1]:
            _log.warning("%s runs although it could not be checked in full: %s", name, gap)
        for change in (Change(**each) for each in entry["changes"]):
            if change not in self.changes.get(name, ()):
                self.changes[name] = (*self.changes.get(name, ()), change)
                _log.info("%s: %s (%s:%d)", name, change.description, change.file, change.line)
        return entry["ptx"] or launches[0].ptx, entry["refusal"]

    def _assembled(self, kernel: Any, ptx: str) -> bytes:
        def work() -> str:
            metadata = kernel.metadata._asdict()
            backend = make_backend(metadata["target"])
            cubin = backend.make_cubin(
                ptx, metadata, backend.parse_options(metadata), metadata["target"].arch
            )
            return base64.b64encode(cubin).decode()

        return base64.b64decode(self._cached(work, "cubin", kernel.hash, ptx))

    def _cached(self, work: Callable[[], Any], *parts: str) -> Any:
        key = digest(checker_version(), *parts)
        if (entry := self._cache.get(key)) is None:
            self._cache.put(key, entry := work())
        return entry


def _sizes(values: Sequence[Any]) -> list[int]:
    """The integers among a launch's arguments, and the size of each tensor."""
    sizes: list[int] = []
    for value in values:
        if isinstance(value, int):
            sizes.append(value)
        elif isinstance(value, tuple):
            sizes += _sizes(value)
        else:
            sizes += getattr(value, "shape", ())
    return sizes


def _launch_of(kernel: Any, grid: Sequence[int], args: Sequence[Any]) -> Launch:
    torch = sys.modules.get("torch")
    is_recording = bool(torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    signature = kernel.src.signature
    if len(args) < len(signature):  # A compiled kernel may be called without its constants.
        signature = {name: kind for name, kind in signature.items() if kind != "constexpr"}
    arguments = triton_arguments.record(signature, args, Buffers(lambda _: not is_recording))
    compiled: Future[Compiled] = Future()
    compiled.set_result(Compiled(kernel.asm["ptx"], kernel.metadata._asdict()))
    x, y, z = (*grid, 1, 1)[:3]
    build = Build(kernel.hash, Writes((), False), lambda: compiled)
    return Call(kernel.name, "", active_card(), build, (x, y, z), arguments, {}).launch()


def _load(kernel: Any, ptx: str, cubin: bytes) -> None:
    """The old module stays loaded, since a CUDA graph may still hold it."""
    if ptx != kernel.asm["ptx"]:
        kernel.asm.update(ptx=ptx, cubin=cubin)
        kernel.asm.pop("sass", None)
        kernel.kernel, kernel.module, kernel.function, kernel._run = cubin, None, None, None


def _patch_amd(patches: Patches) -> None:
    compile_listing, key = HIPBackend.make_amdgcn, HIPBackend.hash

    def make_amdgcn(source: str, metadata: Any, options: Any) -> Any:
        is_affected = options.arch.startswith("gfx950")
        return compile_listing(without_packed_fp32(source) if is_affected else source, metadata, options)

    patches.set(HIPBackend, "make_amdgcn", staticmethod(make_amdgcn))
    patches.set(
        HIPBackend, "hash", lambda backend: key(backend) + _UNPACKED * ("gfx950" in str(backend.target))
    )


def without_packed_fp32(llvm_ir: str) -> str:
    """The module with the feature turned off in every attribute group that a definition uses."""
    groups = set(re.findall(r"^define .* (#\d+)[^#\n]*\{$", llvm_ir, re.MULTILINE))

    def extended(group: re.Match[str]) -> str:
        if group[1] not in groups:
            return group[0]
        attributes, found = re.subn(r'("target-features"="[^"]+)"', rf'\1,{_UNPACKED}"', group[2])
        addition = "" if found else f' "target-features"="{_UNPACKED}"'
        return f"attributes {group[1]} = {{ {attributes}{addition} }}"

    return re.sub(r"^attributes (#\d+) = \{ (.*) \}$", extended, llvm_ir, flags=re.MULTILINE)
