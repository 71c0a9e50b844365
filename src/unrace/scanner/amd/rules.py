"""All the rules for gfx942 and gfx950, applied to one function."""

from dataclasses import replace

from unrace.isa.amd.listing import PADDING, AmdProgram
from unrace.isa.amd.opcodes import Kind
from unrace.isa.amd.translation.definitions import Definitions
from unrace.isa.amd.translation.exec_masks import partly_masked
from unrace.model.results import Coverage, Result
from unrace.scanner import summary
from unrace.scanner.amd import clauses, counters, lds, mfma, packed, wait_states

TARGETS = ("gfx942", "gfx950")
_ON_REGISTERS = (
    "AMD: registers used before their s_waitcnt",
    "AMD: wait states after MFMA and VALU instructions",
)
_ON_LDS = Coverage(
    checks=("AMD: loads to LDS that are not awaited", "AMD: LDS operations pending at s_barrier"),
    assumptions=("called functions wait for all memory operations on entry and before they return",),
    skipped=("addresses in LDS were not analysed, so a missing barrier or a wrong buffer goes unseen",),
)


def check_registers(program: AmdProgram) -> Result:
    """The rules that need no addresses to be sure."""
    return _check(program, program.arch, with_lds=False)


def check_program(program: AmdProgram) -> Result:
    if not program.arch:
        # What gfx942 forbids, gfx950 forbids too, so errors stand. Only the verdict cannot be clean.
        result = _check(program, "gfx942")
        return replace(result, arch="", gaps=summary.no_rules(program.name, "", program.file).gaps)
    if program.arch not in TARGETS:
        return summary.no_rules(program.name, program.arch, program.file)
    return _check(program, program.arch)


def _check(program: AmdProgram, arch: str, *, with_lds: bool = True) -> Result:
    program.link()
    result = _apply_rules(program, arch, with_lds)
    if any(each.severity != "note" for each in result.findings) and (pruned := _without_dead_edges(program)):
        return _apply_rules(pruned, arch, with_lds)
    return result


def _without_dead_edges(program: AmdProgram) -> AmdProgram | None:
    """LLVM leaves tests of `exec` where no lane can be off. Finding them is too slow for every kernel."""
    code = program.instructions
    tests = {at for at in program.branches if code[at].opcode.startswith("s_cbranch_exec")}
    if not tests or not (decided := tests - partly_masked(Definitions(program))):
        return None
    pruned = replace(program, instructions=code.copy())
    for at in decided:
        is_taken = code[at].opcode.endswith("nz")
        pruned.replace(
            at, replace(code[at], falls=not is_taken, targets=code[at].targets if is_taken else ())
        )
    return pruned


def _apply_rules(program: AmdProgram, arch: str, with_lds: bool) -> Result:
    memory = counters.Counters(program)
    found = [
        *counters.violations(memory),
        *wait_states.violations(program, arch),
        *clauses.violations(memory),
    ]
    found += counters.unawaited_write_backs(memory, "warning" if with_lds else "note")
    checks, coverage = [*_ON_REGISTERS], _ON_LDS if with_lds else Coverage()
    if with_lds:
        found += lds.violations(memory)
    if arch == "gfx950":
        checks.append("AMD: packed FP32 arithmetic beside MFMAs")
        found += packed.violations(program)
    reasons = _undecided(program, arch)
    for each in found:
        if program.instructions[each.second].kind & Kind.INDEXING:
            reasons[each.second] = "it picks a register at run time while some are in flight"
    found = [each for each in found if each.second not in reasons]
    for each in found:
        if each.message == counters.RESTS_ON_BRANCHES:
            reasons[each.second] = "whether a load is still in flight depends on values that branches compare"
    return summary.result(
        program, arch, found, reasons, replace(coverage, checks=(*checks, *coverage.checks))
    )


def _undecided(program: AmdProgram, arch: str) -> dict[int, str]:
    reasons = program.open_end(PADDING) | program.lost_jumps()
    code, matrix = program.instructions, Kind.MFMA
    for index in [index for index, each in enumerate(code) if each.unknown or each.kind & matrix]:
        if code[index].unknown or not mfma.describe(code[index], arch):
            reasons[index] = code[index].unknown or f"the guide for {arch} gives no wait states for it"
    return reasons
