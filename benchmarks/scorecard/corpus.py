"""The corpus on disk: a folder for each source, with a saved launch for each case and one manifest."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from unrace import Launch, ToolError, save_launch
from unrace.machine_code import tools

MANIFEST = "manifest.jsonl"


@dataclass(frozen=True)
class Recipe:
    """How to compile some launches. `fault` is the finding code that they are known to deserve.

    Unless `assembles`, `build` stops at PTX, and ptxas is timed here.
    """

    name: str
    build: Callable[[], Iterable[Launch]]
    fault: str = ""
    assembles: bool = False


@dataclass(frozen=True)
class Case:
    """One saved launch. `compile_seconds` is the CPU time of its cold compile."""

    source: str
    recipe: str
    name: str
    compile_seconds: float
    fault: str = ""

    def path(self, folder: Path) -> Path:
        return folder / self.source / f"{self.name}.json"


def cpu_seconds() -> float:
    """CPU time of this process and of the compilers that it has run."""
    return sum(os.times()[:4])


def assemble(ptx: str) -> bytes:
    """The cubin, from the first ptxas that accepts this PTX."""
    target = re.search(r"^\s*\.target\s+(\w+)", ptx, re.MULTILINE)[1]
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        failure = ToolError("ptxas was not found")
        for ptxas in tools.candidates("ptxas"):
            try:
                tools.run([ptxas, "-lineinfo", f"-arch={target}", source, "-o", cubin])
                return cubin.read_bytes()
            except ToolError as error:
                failure = error
        raise failure


def cases(folder: Path, source: str = "*") -> Iterator[Case]:
    for manifest in sorted(folder.glob(f"{source}/{MANIFEST}")):
        for line in manifest.read_text().splitlines():
            yield Case(**json.loads(line))


def build(folder: Path, source: str, recipe: Recipe) -> list[Case]:
    """Compile and save a recipe's launches. Each is charged the time since the one before it."""
    (folder / source).mkdir(parents=True, exist_ok=True)
    built: list[Case] = []
    start = cpu_seconds()
    for launch in recipe.build():
        if not recipe.assembles:
            assemble(launch.ptx)
        seconds = round(cpu_seconds() - start, 2)
        suffix = f".{len(built)}-{re.sub(r'[^A-Za-z0-9_]', '', launch.kernel or '')[:40]}" if built else ""
        built.append(Case(source, recipe.name, recipe.name + suffix, seconds, recipe.fault))
        save_launch(launch, built[-1].path(folder))
        start = cpu_seconds()
    with (folder / source / MANIFEST).open("a") as manifest:
        manifest.writelines(json.dumps(asdict(case)) + "\n" for case in built)
    return built
