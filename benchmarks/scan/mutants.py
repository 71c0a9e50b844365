"""Remove one wait or `s_nop` at a time from kernels without errors, and count the mutants that are caught.

    python -m benchmarks.scan.mutants PATH... [--every N] [--per-kernel N]

Compilers emit waits that guard nothing these rules are about. Each mutant that is not an error is put under
a reason, worked out from the instructions around it; the reasons marked "needed" count as misses.
"""

import argparse
import random
from collections import Counter, defaultdict

from benchmarks.scan.functions import Function, functions
from unrace.ir.machine_program import Program
from unrace.isa.amd.opcodes import Kind
from unrace.scanner.paths import Paths

CAUGHT = "caught as an error"
_REMOVED = ("WARPGROUP.DEPBAR", "s_waitcnt", "s_nop")
_MEMORY = Kind.VMEM | Kind.SMEM


def candidates(program: Program) -> dict[str, list[int]]:
    """By kind. Padding, which no path reaches, is left out."""
    found = defaultdict(list)
    for index, each in enumerate(program.instructions):
        for kind in _REMOVED:
            if each.opcode.startswith(kind):
                found[kind].append(index)
    reached = Paths(program, (index for indices in found.values() for index in indices)).from_position(0)
    return {kind: [index for index in indices if index in reached] for kind, indices in found.items()}


def outcome(function: Function, program: Program, index: int, before: Counter) -> str:
    result = function.check(function.read(without_line=program.places[index]))
    if result.errors:
        return CAUGHT
    added = _tally(result) - before
    if any(severity == "warning" for severity, _ in added):
        return "needed: caught as a warning"
    opcode = program.instructions[index].opcode
    if opcode == "s_nop":
        return "LLVM's rule, not the guide's: a note" if added else _why_nop(program, index)
    return _why_waitcnt(program, index) if opcode == "s_waitcnt" else _why_depbar(program, index)


def _tally(result) -> Counter:
    return Counter((each.severity, each.code) for each in result.findings)


def _why_depbar(program: Program, index: int) -> str:
    """A plain walk that shares nothing with the rule: is any accumulator named before the next wait?"""
    code = program.instructions
    mmas = {at for at, each in enumerate(code) if each.accumulator}
    drains = {at for at, each in enumerate(code) if each.keeps == 0 and at != index}
    if index not in Paths(program, {*mmas, *drains, index}).after(mmas, until=drains):
        return "no GMMA is in flight"
    if code[index].keeps:
        return "it leaves groups in flight and only frees shared memory"
    held = 0
    for at in mmas:
        held |= code[at].accumulator
    uses = {at for at, each in enumerate(code) if at not in mmas and (each.reads | each.writes) & held}
    if uses.isdisjoint(Paths(program, uses | drains).after([index], until=drains)):
        return "another wait comes before any use of an accumulator"
    return "needed: unexplained"


def _why_waitcnt(program: Program, index: int) -> str:
    code, wait = program.instructions, program.instructions[index]
    for counter, kinds in (("vm_keeps", Kind.LOAD_TO_LDS), ("lgkm_keeps", Kind.LDS_READ | Kind.LDS_WRITE)):
        if getattr(wait, counter) is None:
            continue
        keeps = getattr(wait, counter)
        others = {at for at, each in enumerate(code) if at != index and getattr(each, counter) is not None}
        drains = {at for at in others if getattr(code[at], counter) == 0}
        stricter = {at for at in others if getattr(code[at], counter) <= keeps}
        traffic = {at for at, each in enumerate(code) if each.kind & kinds}
        barriers = {at for at, each in enumerate(code) if each.kind & Kind.BARRIER}
        paths = Paths(program, {*others, *traffic, *barriers, index})
        is_pending = index in paths.after(traffic, until=drains)
        if is_pending and not barriers.isdisjoint(paths.after([index], until=stricter)):
            if counter == "vm_keeps":
                return "needed: it awaits a load to LDS in a pipeline, which takes addresses to see"
            if keeps == 0:
                return "only reads are pending at the barrier, and no write follows before the next"
    return "nothing is pending, or a later wait covers every use"


def _why_nop(program: Program, index: int) -> str:
    code = program.instructions
    earlier = next(each for each in reversed(code[:index]) if each.opcode != "s_nop")
    later = next(each for each in code[index:] if each.opcode != "s_nop")
    recent = code[max(index - 2, 0) : index]
    if earlier.kind & later.kind & _MEMORY:
        return "it splits a memory clause, for replay after a page fault"
    if earlier.opcode.startswith(("v_pk_", "v_fma_mix", "v_cvt_scale")) and later.kind & Kind.VALU:
        return "LLVM's rule, not the guide's: after packed or scaled arithmetic"
    if later.kind & Kind.DPP and any(each.writes & later.writes for each in recent):
        return "LLVM's rule, not the guide's: a DPP instruction's destination"
    return "needed: unexplained"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--every", type=int, default=1, help="take one binary in this many")
    parser.add_argument("--per-kernel", type=int, default=3, help="mutants of each kind from one kernel")
    parser.add_argument("--show", default="unexplained", help="print the mutants whose reason has this word")
    options = parser.parse_args()
    chance, outcomes = random.Random(0), defaultdict(Counter)
    for function in functions(options.paths, options.every):
        program = function.read()
        original = function.check(program)
        for kind, indices in candidates(program).items() if original.verdict == "clean" else ():
            for index in chance.sample(indices, min(options.per_kernel, len(indices))):
                reason = outcome(function, program, index, _tally(original))
                outcomes[kind][reason] += 1
                if options.show in reason:
                    print(f"{function.source[:150]}, line {program.places[index]}:")
                    print(
                        "".join(f"    {each.text}\n" for each in program.instructions[index - 2 : index + 3]),
                        end="",
                    )
    for kind, tally in sorted(outcomes.items()):
        needed = tally[CAUGHT] + sum(count for reason, count in tally.items() if reason.startswith("needed"))
        print(
            f"{kind}: {tally.total()} mutants, {needed} needed, {tally[CAUGHT] / max(needed, 1):.1%} caught"
        )
        print("".join(f"  {count:>6} {reason}\n" for reason, count in tally.most_common()), end="")


if __name__ == "__main__":
    main()
