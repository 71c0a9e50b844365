"""Remove or weaken one barrier, wait, fence, count or parity in a launch's PTX."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from unrace import Launch
from unrace.isa.ptx.parser import parse
from unrace.isa.ptx.syntax import Instruction

_ASYNC_WAIT = r"cp\.async\.(bulk\.)?wait_|wgmma\.wait_group|tcgen05\.wait"
_MBARRIER_WAIT = r"mbarrier\.(try|test)_wait"
_GUARD = re.compile(r"@\s*!?\s*[%\w$]+\s+")
_OPERAND = re.compile(r"\[[^\]]*\]|[^,\s;][^,;]*")


def _remove(guard: str, opcode: str, operands: list[str]) -> str:
    return ""


def _pass_at_once(guard: str, opcode: str, operands: list[str]) -> str:
    return f"{guard}setp.eq.u32 {operands[0]}, 0, 0;"


def _raise_count(guard: str, opcode: str, operands: list[str]) -> str:
    return f"{guard}{opcode} {int(operands[0], 0) + 1};"


def _relax(guard: str, opcode: str, operands: list[str]) -> str:
    return f"{guard}barrier.cluster.arrive.relaxed{'.aligned' * opcode.endswith('.aligned')};"


def _change(operation: str, constant: int) -> Callable[[str, str, list[str]], str]:
    """Changes the number that follows the barrier's address."""

    def edit(guard: str, opcode: str, operands: list[str]) -> str:
        at = 1 + next(index for index, each in enumerate(operands) if each.startswith("["))
        changed = ", ".join([*operands[:at], "mutated", *operands[at + 1 :]])
        computed = f".reg .b32 mutated; {operation} mutated, {operands[at]}, {constant};"
        return f"{{ {computed} {guard}{opcode} {changed}; }}"

    return edit


KINDS = {
    "barrier removed": (r"(bar|barrier)(\.cta)?\.sync", _remove),
    "warp barrier removed": (r"bar\.warp\.sync", _remove),
    "cluster arrival relaxed": (r"barrier\.cluster\.arrive(?!\.relaxed)", _relax),
    "proxy fence removed": (r"fence\.proxy\.async", _remove),
    "tensor-map fence removed": (r"fence\.proxy\.tensormap", _remove),
    "asynchronous wait removed": (_ASYNC_WAIT, _remove),
    "wait count raised": (r"(cp\.async(\.bulk)?|wgmma)\.wait_group", _raise_count),
    "commit removed": (r"(cp\.async(\.bulk)?|wgmma)\.commit_group|tcgen05\.commit", _remove),
    "mbarrier wait removed": (_MBARRIER_WAIT, _pass_at_once),
    "parity flipped": (_MBARRIER_WAIT + r"\.parity", _change("xor.b32", 1)),
    "arrival removed": (r"mbarrier\.arrive", _remove),
    "arrival count raised": (r"mbarrier\.init", _change("add.u32", 1)),
    "expected bytes halved": (r"mbarrier\.(arrive\.)?expect_tx", _change("shr.u32", 1)),
}


@dataclass(frozen=True)
class Mutation:
    kind: str
    instruction: Instruction

    def __str__(self) -> str:
        return f"{self.kind} at {self.instruction.ptx_line}.{self.instruction.span[0]}"

    def applied(self, launch: Launch) -> Launch:
        return self._edited(launch, KINDS[self.kind][1])

    def probed(self, launch: Launch) -> Launch:
        """With a wild store in the instruction's place, the launch is clean only if it never gets there."""
        return self._edited(
            launch,
            lambda guard, *_: (
                f"{{ .reg .b32 wild; mov.b32 wild, 1000000; {guard}st.shared.b32 [wild], wild; }}"
            ),
        )

    def _edited(self, launch: Launch, edit: Callable[[str, str, list[str]], str]) -> Launch:
        start, end = self.instruction.span
        old, opcode = launch.ptx[start:end], self.instruction.opcode
        guard = _GUARD.match(old)
        operands = [each.strip() for each in _OPERAND.findall(old.partition(opcode)[2])]
        new = edit(guard[0] if guard else "", opcode, operands) + "\n" * old.count("\n")
        return replace(launch, ptx=launch.ptx[:start] + new + launch.ptx[end:])


def mutations(launch: Launch) -> list[Mutation]:
    module = parse(launch.ptx, launch.ptx_name)
    kernel = module.functions[launch.kernel] if launch.kernel else module.kernels[0]
    return [
        Mutation(kind, instruction)
        for instruction in kernel.body
        for kind, (pattern, _) in KINDS.items()
        if re.match(pattern, instruction.opcode)
    ]
