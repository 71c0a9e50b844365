"""`scan` on PTX: the source's register rule, and the SASS rules on a build by each chosen ptxas."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from unrace.binaries import tools
from unrace.isa.ptx.syntax import Module
from unrace.model.errors import InputError, UnraceError
from unrace.model.results import Coverage, Gap, Result, merged
from unrace.scanner import builds, summary
from unrace.scanner.code_objects import Wanted
from unrace.scanner.launches import SOURCE_CHECK, source_hazards
from unrace.scanner.sass.rules import TARGET

EVERY_PTXAS = "all"


def choose_assemblers(names: Sequence[str]) -> tuple[Path, ...]:
    """Each name is a program, or `all` for one copy of every version that can be found."""
    chosen: list[Path] = []
    for name in names:
        if name == EVERY_PTXAS:
            tools.require("ptxas")
            versions = {tools.version(path): path for path in reversed(tools.candidates("ptxas"))}
            chosen += (versions[version] for version in sorted(versions))
        elif found := shutil.which(name):
            chosen.append(Path(found))
        else:
            raise InputError(f"--ptxas {name}: that is not a program")
    return tuple(dict.fromkeys(chosen))


def target_of(module: Module) -> str:
    return module.target.rstrip("af")


def check_module(module: Module, assemblers: Sequence[Path], wanted: Wanted) -> Iterator[Result]:
    """With no `assemblers`, the first that accepts the PTX is used."""
    for kernel in (each.name for each in module.kernels if wanted(each.name)):
        checked = Result(kernel, TARGET, coverage=Coverage(checks=(SOURCE_CHECK,)), source=module.name)
        if target_of(module) != TARGET:
            yield summary.no_rules(kernel, target_of(module), module.name)
        elif "wgmma.mma_async" not in module.text:
            yield checked
        else:
            yield from [_built(checked, module, each) for each in assemblers] or [
                _built(checked, module, None)
            ]


def _built(checked: Result, module: Module, ptxas: Path | None) -> Result:
    kernel, latent = checked.kernel, source_hazards(module, checked.kernel)
    try:
        built = builds.build(module, kernel, (ptxas,) if ptxas else ())
    except UnraceError as error:
        config = {"ptxas": tools.release(ptxas)} if ptxas else {}
        reason = str(error).splitlines()[0]
        result = merged(checked, builds.unsettled(latent, kernel, error))
        return replace(result, gaps=(Gap(f"no machine code could be scanned: {reason}"),), config=config)
    return replace(merged(checked, builds.settled(latent, built)), config={"ptxas": built.version})
