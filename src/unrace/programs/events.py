"""What a program under `unrace run` or pytest tells the checker, and the files that carry it between them."""

import os
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from unrace.model.launch import Launch
from unrace.model.results import Finding, Gap
from unrace.plumbing.cache import digest
from unrace.sources.triton.configs import Config
from unrace.streams.uses import Meeting

PROGRAM = "<program>"  # stands for the kernel in what concerns no one kernel


@dataclass(frozen=True, slots=True)
class Announced:
    """A launch was made. Unless another event with its token follows, it was lost."""

    token: str
    kernel: str
    arch: str
    config: Config
    source: str = ""


@dataclass(frozen=True)
class Captured:
    token: str
    launch: Launch


@dataclass(frozen=True)
class Unchecked:
    token: str
    gap: Gap


@dataclass(frozen=True)
class Binary:
    """A kernel that ran on the GPU and gave no PTX. `image` is its machine code, or empty."""

    token: str
    gap: Gap
    image: bytes


@dataclass(frozen=True)
class Dropped:
    """A configuration that an autotuner would drop as well."""

    token: str
    reason: str


@dataclass(frozen=True)
class Compiling:
    """The cache did not have a kernel."""


@dataclass(frozen=True)
class ReadUnknown:
    """The program asked for a value that was not computed."""

    description: str


@dataclass(frozen=True)
class NotExecuted:
    """A launch was only checked."""

    description: str


@dataclass(frozen=True)
class Faulted:
    """Executing the launch with this identity stopped at a fault of the kernel's."""

    launch: str
    problem: Finding | Gap


@dataclass(frozen=True)
class Met:
    """Two operations use one allocation, and nothing orders them."""

    meeting: Meeting
    arch: str


@dataclass(frozen=True)
class Parallel:
    """The program has work whose order matters, even if it launches no kernel of its own.

    Unless it `is_known`, there is also a kernel with no PTX that is none of torch's operators.
    """

    arch: str
    is_known: bool = True


@dataclass(frozen=True)
class Inventory:
    """The program's Triton kernels, each with its file, and the names of those that it used."""

    defined: Mapping[str, str]
    used: frozenset[str]


@dataclass(frozen=True)
class Failed:
    message: str


@dataclass(frozen=True)
class Halted:
    """The program was stopped before this kernel started."""

    kernel: str


Event = (
    Announced
    | Captured
    | Unchecked
    | Binary
    | Dropped
    | Compiling
    | ReadUnknown
    | NotExecuted
    | Faulted
    | Met
    | Parallel
    | Inventory
    | Failed
    | Halted
)
Emit = Callable[[Event], None]
_SUFFIX = ".events"
_KEPT_TEXTS = 64


class SpoolWriter:
    """Appends to a file for each process, so that whatever was written outlives a crash."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def __call__(self, event: Event) -> None:
        if not self._folder.exists():  # A process that the program left running has outlived the run.
            return
        if isinstance(event, Captured):
            event = replace(event, launch=replace(event.launch, ptx=self._file_of(event.launch.ptx)))
        data = pickle.dumps(event)
        with self._lock, open(self._folder / f"{os.getpid()}{_SUFFIX}", "ab") as file:
            file.write(len(data).to_bytes(8, "little") + data)

    def _file_of(self, ptx: str) -> str:
        """A kernel's text is written once, however many launches it has."""
        path = self._folder / f"{os.getpid()}-{digest(ptx)}.ptx"
        with self._lock:
            if not path.exists():
                path.write_bytes(pickle.dumps(ptx))
        return path.name

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()


class SpoolReader:
    """`folder` must be private to this user, since its files are unpickled."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: dict[Path, int] = {}
        self._text = lru_cache(_KEPT_TEXTS)(lambda name: pickle.loads((folder / name).read_bytes()))

    def new_events(self) -> Iterator[Event]:
        for path in sorted(self._folder.glob(f"*{_SUFFIX}")):
            with path.open("rb") as file:
                file.seek(self._offsets.get(path, 0))
                while len(header := file.read(8)) == 8:
                    data = file.read(size := int.from_bytes(header, "little"))
                    if len(data) < size:
                        break
                    self._offsets[path] = file.tell()
                    yield self._with_ptx(pickle.loads(data))

    def _with_ptx(self, event: Event) -> Event:
        if not isinstance(event, Captured):
            return event
        return replace(event, launch=replace(event.launch, ptx=self._text(event.launch.ptx)))
