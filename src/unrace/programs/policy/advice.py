"""Advice in the words of the language that a kernel is written in.

The catalogue speaks PTX. In Triton the compiler owns shared memory, barriers and fences, so a fault there is
the compiler's, and the user's choices are another release, a repair or another configuration.
docs/scorecard.md has the measurements behind `_FIXED_IN`.
"""

import ast
import re
from dataclasses import replace

from unrace.model.results import Finding, Result
from unrace.programs.policy.source_lines import SourceLines

# The release that mends the known cause of a code.
_FIXED_IN = {
    "missing-proxy-fence": "3.7.1",
    "missing-proxy-fence-after-copy": "3.9.0",
    "phase-overrun": "3.8.0",
    "read-write-race": "3.8.0",
    "operand-overwritten": "3.9.0",
    "fragment-overwritten": "3.9.0",
    "missing-waitcnt": "3.8.0",
}
_ORDER_PROGRAMS = 'give each program its own output, or order the two with `tl.atomic_*` and `sem="acq_rel"`'
_ORDER_THREADS = (
    "if two elements share an address, mask one; if not, put `tl.debug_barrier()` between the two"
)
# Faults in global memory, which the kernel's author addresses.
_IN_TRITON = {
    "global-race": _ORDER_THREADS,
    "read-write-race": _ORDER_THREADS,
    "write-write-race": _ORDER_THREADS,
    "out-of-bounds": "add a `mask`, or correct the offsets or the grid",
    "access-before-grid-wait": "call `gdc_wait()` first, unless the kernel before never touches this tensor",
    "packed-fp32-beside-mfma": "call `unrace.fix_triton()`, which compiles without packed FP32",
}
_IN_GLUON = {
    "missing-proxy-fence": "call `fence_async_shared()` after the stores",
    "missing-proxy-fence-after-copy": "call `fence_async_shared()` after the wait for the copy",
    "missing-proxy-fence-after-read": "call `fence_async_shared()` before the buffer is released",
    "operand-overwritten": "put a CTA barrier between the wait and the refill, as Triton 3.9.0 does",
}
# The author's, even where the compiler has made the access a copy or a tensor-core operation.
_AUTHORS = {
    *("global-race", "out-of-bounds", "misaligned-access", "non-coherent-read", "execution-fault"),
    *("stream-race", "reused-in-flight", "early-dependent-access", "access-before-grid-wait"),
    *("unordered-float-reduction", "release-before-store-completes", "packed-fp32-beside-mfma"),
}
_COMPILER_MANAGED = (
    *("wgmma", "tcgen05", "mbarrier", "bar", "ldmatrix", "stmatrix", "cp.async", "tensormap"),
    *("ld.shared", "st.shared", "ds_", "v_", "s_", "HGMMA"),
)


def advised(result: Result, lines: SourceLines) -> Result:
    return replace(result, findings=tuple(_advised(each, result, lines) for each in result.findings))


def _advised(finding: Finding, result: Result, lines: SourceLines) -> Finding:
    language = _language(finding, result, lines)
    opcodes = [access.opcode.startswith(_COMPILER_MANAGED) for access in finding.accesses]
    # In a hang on the author's own flag, the other warps stand at the compiler's barrier.
    is_compilers = finding.code not in _AUTHORS and (all if finding.kind == "hang" else any)(opcodes)
    if language == "triton" and is_compilers and finding.tolerance and finding.severity == "warning":
        finding = replace(finding, severity="note")  # Production code relies on it, and no edit removes it.
    return replace(finding, help=_help(finding, result, language, is_compilers) or finding.help)


def _help(finding: Finding, result: Result, language: str, is_compilers: bool) -> str:
    if language == "gluon" and finding.code in _IN_GLUON:
        return f"{_IN_GLUON[finding.code]}; or call `unrace.fix_triton()` before the launch"
    if not language:
        return ""
    if finding.code == "global-race" and len({access.ctas for access in finding.accesses}) > 1:
        return _ORDER_PROGRAMS
    if finding.code in _IN_TRITON and not is_compilers:
        return _IN_TRITON[finding.code]
    return _against_the_compiler(finding, result) if language == "triton" and is_compilers else ""


def _against_the_compiler(finding: Finding, result: Result) -> str:
    if finding.severity != "error":
        mended = f"; Triton {_FIXED_IN[finding.code]} mends it" if finding.code in _FIXED_IN else ""
        return f"Triton's compiler chose this code, so there is nothing to change in the kernel{mended}"
    choices = ["`unrace.guard()` keeps an autotuner from choosing such a configuration"]
    if finding.kind == "race" and not result.arch.startswith("gfx"):
        choices.insert(0, "`unrace.fix_triton()` repairs the kernel before it runs, or refuses to run it")
    release = _FIXED_IN.get(finding.code)
    if release and _numbers(release) > _numbers(_installed_triton(result)):
        return f"Triton's compiler makes this code; Triton {release} mends the known cause. Until then, " + (
            ", and ".join(choices)
        )
    return (
        f"Triton's compiler makes this code, so report it there. Until it is mended, {', and '.join(choices)}"
    )


def _language(finding: Finding, result: Result, lines: SourceLines) -> str:
    """`triton`, `gluon` or nothing, by the decorators of the functions that the finding names."""
    functions = (lines.function_at(access.file, access.line, result.source) for access in finding.accesses)
    decorators = " ".join(
        ast.unparse(each) for function in functions if function for each in function.decorator_list
    )
    if "gluon.jit" in decorators:
        return "gluon"
    return "triton" if re.search(r"(?<![\w.])(triton\.)?jit\b", decorators) else ""


def _installed_triton(result: Result) -> str:
    """The release that compiled the kernel; empty for PTX that came from elsewhere."""
    from importlib import metadata

    if result.source.endswith(".py"):
        return next((each.version for each in metadata.distributions(name="triton")), "")
    return ""


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.partition("+")[0].split(".") if part.isdigit()]
