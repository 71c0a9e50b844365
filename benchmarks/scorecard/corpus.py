"""The corpus on disk: a folder for each source, with a saved launch for each case and one manifest."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from unrace import Launch, ToolError, save_launch
from unrace.binaries import tools

MANIFEST = "manifest.jsonl"
Timed = tuple[Launch, float]  # with the CPU seconds of its cold compile


@dataclass(frozen=True)
class Recipe:
    """How to compile some launches."""

    name: str
    build: Callable[[], Iterable[Timed]]


@dataclass(frozen=True)
class Case:
    """One saved launch. `kernel` is the same for all instances of a template."""

    source: str
    recipe: str
    name: str
    kernel: str
    arch: str
    is_specialised: bool
    compile_seconds: float

    @property
    def key(self) -> str:
        return f"{self.source}/{self.name}"

    def path(self, folder: Path) -> Path:
        return folder / f"{self.key}.json"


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


def direct(name: str, compile_one: Callable[[], list[Launch]]) -> Recipe:
    """A recipe for a function that compiles one launch as far as PTX."""

    def build() -> list[Timed]:
        start = cpu_seconds()
        (launch,) = compile_one()
        assemble(launch.ptx)
        return [(launch, cpu_seconds() - start)]

    return Recipe(name, build)


def cases(folder: Path, source: str = "*") -> Iterator[Case]:
    for manifest in sorted(folder.glob(f"{source}/{MANIFEST}")):
        for line in manifest.read_text().splitlines():
            yield Case(**json.loads(line))


def build(folder: Path, source: str, recipe: Recipe) -> list[Case]:
    """Compile and save a recipe's launches."""
    (folder / source).mkdir(parents=True, exist_ok=True)
    launches, built = list(recipe.build()), []
    for index, (launch, seconds) in enumerate(launches):
        kernel = _family(launch)
        name = recipe.name if len(launches) == 1 else f"{recipe.name}.{index}-{kernel[:48]}"
        arch = launch.arch.removesuffix("a")
        built.append(
            Case(source, recipe.name, name, kernel, arch, _is_specialised(launch), round(seconds, 2))
        )
        save_launch(launch, built[-1].path(folder))
    with (folder / source / MANIFEST).open("a") as manifest:
        manifest.writelines(json.dumps(asdict(case)) + "\n" for case in built)
    return built


def _family(launch: Launch) -> str:
    name = launch.kernel or ""
    if cute_class := re.search(r"([A-Z]\w+?)_object", name):
        return cute_class[1]
    if not name or name.startswith("kernel_cutlass"):
        name = Path(launch.ptx_name).stem
    return re.sub(r"_\d+$|\W", "", name)


def _is_specialised(launch: Launch) -> bool:
    """Warp groups with roles of their own: they trade registers, or pass stages back through barriers."""
    return "setmaxnreg" in launch.ptx or bool(re.search(r"mbarrier\.arrive\.shared::cluster", launch.ptx))
