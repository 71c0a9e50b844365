"""Scanning binaries, listings and whole folders with the machine-code rules."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from unrace.binaries import elf, folders, images
from unrace.binaries.images import Image
from unrace.isa.ptx.parser import MAX_TEXT_BYTES, parse
from unrace.model.errors import InputError, UnraceError
from unrace.model.results import Report, Result
from unrace.plumbing import fields
from unrace.plumbing.interrupts import as_partial
from unrace.plumbing.reading import PathLike, decode
from unrace.scanner import code_objects as binaries
from unrace.scanner import listings
from unrace.scanner import ptx_modules as sources
from unrace.sources import nvcc as cuda

_CUDA_SUFFIXES = (".cu", ".cuh")
_IMAGES_IN_FLIGHT = 32
_NAMED_IN_NOTE = 5
_EXPECTED = "a cubin, a fatbin, a library, a wheel, an AMD code object or bundle, PTX, SASS or AMDGCN"

Outcome = Result | UnraceError


def scan(
    *paths: PathLike | Iterable[PathLike],
    arch: str | None = None,
    kernel: str | None = None,
    ptxas: PathLike | Sequence[PathLike] = (),
    include: Sequence[PathLike] = (),
    define: Sequence[str] = (),
    executor: Executor | None = None,
) -> Report:
    """Apply the machine-code rules to every kernel in these files and folders.

    `arch` keeps the code for one target, and `kernel` the kernels whose name contains it. PTX and CUDA C++
    are assembled by each program in `ptxas`; "all" stands for every version that can be found.

    A file that is damaged or foreign is named in `Report.failures`, and the scan goes on.
    """
    given = [each for path in paths for each in _listed(path)]
    if not given:
        raise InputError("scan needs at least one file or folder")
    assemblers = sources.choose_assemblers([os.fspath(each) for each in _listed(ptxas)])
    target = re.sub(r"^(sm_\d+)[af]$", r"\1", fields.arch(arch)) if arch else None
    scanner = _Scanner(_Choice(target, kernel or "", assemblers), executor)
    try:
        for path in map(Path, given):
            scanner.scan_path(path, include, define)
        return scanner.report()
    except KeyboardInterrupt as cause:
        scanner.pending.clear()
        return as_partial(scanner.report() if scanner.outcomes else Report(), cause)


def _listed(paths: PathLike | Iterable[PathLike]) -> list[PathLike]:
    listed = [paths] if isinstance(paths, str | os.PathLike) or not isinstance(paths, Iterable) else [*paths]
    for each in listed:
        if not isinstance(each, str | os.PathLike) or each == "":
            raise fields.expected("a path", each)
    return listed


@dataclass(frozen=True)
class _Choice:
    """What to scan and how. It travels to worker processes."""

    arch: str | None
    kernel: str
    assemblers: tuple[Path, ...]

    def wants(self, name: str) -> bool:
        return self.kernel in name

    def check(self, image: Image, name: str) -> list[Outcome]:
        is_machine_code = image.data.startswith(elf.MAGIC)
        return _collected(
            name, binaries.check_image(image, name, self.wants) if is_machine_code else self._ptx(image, name)
        )

    def _ptx(self, image: Image, name: str) -> Iterator[Result]:
        module = parse(decode(image.data, name), name)
        if self.arch in (None, sources.target_of(module)):
            yield from sources.check_module(module, self.assemblers, self.wants)


def _collected(name: str, results: Iterable[Result]) -> list[Outcome]:
    """The results up to a failure, and then the failure."""
    outcomes: list[Outcome] = []
    try:
        for result in results:
            outcomes.append(result)
    except UnraceError as error:
        outcomes.append(_named(name, error))
    return outcomes


def _named(name: str, error: UnraceError) -> UnraceError:
    return error if name in str(error) else type(error)(f"{name}: {error}")


@dataclass
class _Scanner:
    choice: _Choice
    executor: Executor | None
    outcomes: list[Outcome] = field(default_factory=list)
    pending: deque[Future[list[Outcome]]] = field(default_factory=deque)
    passed_over: list[str] = field(default_factory=list)
    passed_over_count: int = 0
    held_code: bool = False

    def scan_path(self, path: Path, include: Sequence[PathLike], define: Sequence[str]) -> None:
        self.held_code = False
        if path.suffix.lower() in _CUDA_SUFFIXES and not path.is_dir():
            try:
                ptx = cuda.compile_cuda(path, self.choice.arch, include=include, define=define)
                self._submit(Image("", ptx.encode()), f"{path} (PTX)")
            except UnraceError as error:
                self._fail(_named(str(path), error))
            return
        for found in folders.walk(path):
            if isinstance(found, UnraceError):
                self._fail(found)
            elif not (found.file and self._scan_file(found.name, found.file)):
                self._pass_over(found)
        if not self.held_code:
            self._fail(InputError(f"{path} holds no GPU code; expected {_EXPECTED}"))

    def _scan_file(self, name: str, file: IO[bytes]) -> bool:
        """Whether the file holds GPU code, for any target."""
        file.seek(0)
        if file.read(32).startswith(images.MAGICS):
            return self._scan_binary(name, file)
        kind = listings.language(file)
        if kind == "ptx":
            file.seek(0)
            self._submit(Image("", file.read(MAX_TEXT_BYTES + 1)), name)
        elif kind:
            self._drain(0)
            results = listings.check_listing(file, name, kind, self.choice.arch, self.choice.wants)
            outcomes = _collected(name, results)
            self.outcomes += outcomes
            if not (outcomes or self.choice.arch or self.choice.kernel):
                return False
        self.held_code |= bool(kind)
        return bool(kind)

    def _scan_binary(self, name: str, file: IO[bytes]) -> bool:
        file.seek(0)
        is_container = elf.machine(file.read(elf.HEADER_BYTES)) not in (elf.CUDA, elf.AMDGPU)
        number = 0
        for number, found in enumerate(images.images(file, self.choice.arch), 1):
            if isinstance(found, UnraceError):
                self._fail(_named(name, found))
            else:
                self._submit(found, f"{name} ({found.arch} image {number})" if is_container else name)
        holds_code = bool(number or (self.choice.arch and next(images.images(file), None)))
        self.held_code |= holds_code
        return holds_code

    def _submit(self, image: Image, name: str) -> None:
        self.held_code = True
        if self.executor:
            self.pending.append(self.executor.submit(self.choice.check, image, name))
            self._drain(_IMAGES_IN_FLIGHT)
        else:
            self.outcomes += self.choice.check(image, name)

    def _drain(self, keep: int) -> None:
        while len(self.pending) > keep:
            self.outcomes += self.pending.popleft().result()

    def _fail(self, error: UnraceError) -> None:
        self._drain(0)
        self.held_code = True
        self.outcomes.append(error)

    def _pass_over(self, found: folders.Found) -> None:
        if found.must_hold_code:
            self._fail(InputError(f"{found.name} holds no GPU code; expected {_EXPECTED}"))
            return
        self.passed_over_count += 1
        if len(self.passed_over) < _NAMED_IN_NOTE:
            self.passed_over.append(found.name)

    def report(self) -> Report:
        self._drain(0)
        results = tuple(each for each in self.outcomes if isinstance(each, Result))
        failures = [str(each) for each in self.outcomes if isinstance(each, UnraceError)]
        if not results and not failures:
            named = f" with {self.choice.kernel!r} in its name" if self.choice.kernel else ""
            failures.append(
                f"no kernel{named} was found{f' for {self.choice.arch}' if self.choice.arch else ''}"
            )
        return Report(results, tuple(dict.fromkeys(failures)), self._notes())

    def _notes(self) -> tuple[str, ...]:
        if not self.passed_over:
            return ()
        unnamed = self.passed_over_count - len(self.passed_over)
        more = f" and {unnamed} more" if unnamed else ""
        return (f"passed over as holding no GPU code: {', '.join(self.passed_over)}{more}",)
