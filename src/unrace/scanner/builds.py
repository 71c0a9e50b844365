"""Settle a latent register hazard: assemble the PTX and apply the SASS rules to what comes out."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from unrace.binaries import ptxas, tools
from unrace.binaries.images import Image
from unrace.isa.ptx.syntax import Module
from unrace.model.errors import ToolError, UnraceError
from unrace.model.results import Coverage, Finding, Result
from unrace.scanner.code_objects import check_image
from unrace.scanner.latent import ACCUMULATOR_USED
from unrace.scanner.sass.rules import TARGET

_SERIALISED = re.compile(r"\((C75\d\d)\)[^\n]*serialized due to ([^\n]*?) (?:in|for) (?:the )?function")
_INJECTED = re.compile(r"\((C75\d\d)\)[^\n]*warpgroup\.wait is injected")


class Build(NamedTuple):
    """One kernel as one ptxas assembled it. `remark` is what it did to the wgmmas, and `cause` why."""

    version: str
    result: Result
    remark: str
    cause: str


def build(module: Module, kernel: str, among: tuple[Path, ...] = ()) -> Build:
    """By the first ptxas of `among`, or of all at hand, that accepts the PTX."""
    among = among or tuple(ptxas.assemblers(module.text)) or (tools.require("ptxas"),)
    return _build(module.text, module.name, kernel, among)


@lru_cache(maxsize=32)
def _build(ptx: str, name: str, kernel: str, among: tuple[Path, ...]) -> Build:
    tools.require("nvdisasm")
    made = ptxas.assemble(ptx, [f"--gpu-name={TARGET}a", "-lineinfo", f"--entry={kernel}", "-v"], among)
    version = tools.release(made.ptxas)
    results = list(check_image(Image(TARGET, made.cubin), f"{name} (ptxas {version})"))
    if not results:
        raise ToolError(f"ptxas {version} made no code for {kernel}")
    findings = tuple(finding for result in results for finding in result.findings)
    gaps = tuple(gap for result in results for gap in result.gaps)
    result = replace(results[0], kernel=kernel, findings=findings, gaps=gaps)
    return Build(version, result, *_remark(made.log))


def _remark(log: str) -> tuple[str, str]:
    if serialised := _SERIALISED.search(log):
        return f"serialises the wgmmas ({serialised[1]})", " ".join(serialised[2].split())
    injected = _INJECTED.search(log)
    return f"adds a wait ({injected[1]})" if injected else "", ""


def settled(latent: Sequence[Finding], built: Build) -> Result:
    """The build's errors if it has any. Otherwise the source's findings, as notes if the build is clean."""
    result, assembler = built.result, f"ptxas {built.version}"
    remark = f", which {built.remark}" if built.remark else ""
    cause = (
        f"; ptxas {built.version} blames {built.cause}" if built.cause else f", in the build by {assembler}"
    )
    if result.errors:
        findings = [
            _added(_at_source(each, latent), f", in the build by {assembler}") for each in result.errors
        ]
    else:
        findings = [_added(each, cause) for each in result.findings]
        absent = f"; latent in the source, not present in the build by {assembler}{remark}"
        findings += (each if result.gaps else _added(_absent(each), absent) for each in latent)
    assumption = f"the kernel is assembled by {assembler} with its compiler's usual options"
    coverage = replace(result.coverage, assumptions=(*result.coverage.assumptions, assumption))
    return replace(result, findings=tuple(findings), coverage=coverage)


def unsettled(latent: Sequence[Finding], kernel: str, error: UnraceError) -> Result:
    """The source's findings stay warnings."""
    reason = str(error).splitlines()[0]
    findings = tuple(_added(each, "; no build could be scanned") for each in latent)
    return Result(
        kernel, TARGET, findings, coverage=Coverage(skipped=(f"registers in the machine code: {reason}",))
    )


def _absent(finding: Finding) -> Finding:
    """Correct code can rest on register allocation, but none uses an accumulator early."""
    return finding if finding.message.startswith(ACCUMULATOR_USED) else replace(finding, severity="note")


def _added(finding: Finding, words: str) -> Finding:
    return replace(finding, message=finding.message + words)


def _at_source(error: Finding, latent: Sequence[Finding]) -> Finding:
    """ptxas often gives a GMMA the line of a neighbour. The PTX knows better, if one wgmma is in question."""
    wgmmas = {(each.accesses[0].file, each.accesses[0].line): each.accesses[0] for each in latent}
    if len(wgmmas) != 1:
        return error
    (wgmma,), (gmma, other) = wgmmas.values(), error.accesses
    if not other.line:  # the PTX has no line table
        use = latent[0].accesses[1]
        other = replace(other, file=use.file, line=use.line, ptx_line=use.ptx_line)
    return replace(
        error, accesses=(replace(gmma, file=wgmma.file, line=wgmma.line, ptx_line=wgmma.ptx_line), other)
    )
