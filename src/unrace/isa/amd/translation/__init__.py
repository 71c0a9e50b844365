"""Translates a kernel for gfx942 or gfx950 to the operations that PTX decodes to.

Each lane becomes a thread. A scalar register holds the same value in all 64, a mask is a predicate, `exec`
guards the accesses, and whole waves take a branch. What has no rule here and may touch memory is `Unknown`.
"""

import re
from dataclasses import replace

from unrace.ir import ops
from unrace.ir.operands import Scalar, Variable
from unrace.ir.program import Program
from unrace.isa.amd.listing import PADDING, AmdProgram
from unrace.isa.amd.metadata import Description
from unrace.isa.amd.opcodes import Kind
from unrace.isa.amd.translation import lanes, scalar, vector
from unrace.isa.amd.translation.addresses import Unsupported
from unrace.isa.amd.translation.counters import Counters
from unrace.isa.amd.translation.definitions import CONDITION, ENTRY, VCC, Definitions, Place, View
from unrace.isa.amd.translation.entry import Entry
from unrace.isa.amd.translation.lds_flags import flag_accesses
from unrace.isa.amd.translation.memory import Memory
from unrace.isa.amd.translation.registers import Renaming, Step
from unrace.model.errors import InputError

_HAS_EFFECT = Kind.VMEM | Kind.SMEM | Kind.DS | Kind.CONTROL | Kind.BARRIER
_HARMLESS = re.compile(r"s_(?:nop|code_end|mem(?:real)?time|dcache_inv\w*|atc_probe\w*)|buffer_wbinvl1\w*")
# These change which registers or lanes other instructions use, or talk to the host.
_NOT_FOLLOWED = re.compile(r"s_(?:set_gpr_idx_(?!off)|movrel|setvskip|sendmsg|sethalt|setkill|trap)|v_movrel")
_CONDITIONS = {"scc": CONDITION, "vcc": Place(View.MASK, VCC)}


def translate(code: AmdProgram, kernel: Description, *, has_dynamic_lds: bool) -> Program:
    code.link()
    entry = Entry(kernel)
    body, labels = _Translation(code, kernel, entry).operations()
    stack = Variable("<stack>", "local", "b8", kernel.settings.get("private_segment_fixed_size", 0), 1, True)
    variables = {
        each.name: each
        for each in (*entry.params, *entry.variables.values(), *_lds(kernel, has_dynamic_lds), stack)
    }
    return Program(kernel.name, code.file, body, labels, entry.params, variables, splits_pointers=True)


def _lds(kernel: Description, is_given: bool) -> list[Variable]:
    """If a kernel has hidden arguments at all, one of them tells that it uses dynamic LDS."""
    hidden = {each.kind for each in kernel.arguments if each.kind.startswith("hidden_")}
    size = kernel.settings.get("group_segment_fixed_size", 0)
    static = Variable("<static LDS>", "shared", "b8", size, 1, is_array=True)
    may_be_dynamic = is_given or not size or not hidden or "hidden_dynamic_lds_size" in hidden
    return [static] * bool(size) + [replace(static, name="<dynamic LDS>", size_bytes=0)] * may_be_dynamic


class _Translation:
    def __init__(self, code: AmdProgram, kernel: Description, entry: Entry) -> None:
        has_windows = any(
            "src_shared_base" in each.text or "src_private_base" in each.text for each in code.instructions
        )
        stack_bytes = 0 if has_windows else kernel.settings.get("private_segment_fixed_size", 0)
        self.code, self.entry, self.definitions = code, entry, Definitions(code, stack_bytes)
        self.renaming = Renaming(self.definitions, self._translate)
        self.counters = Counters(self.definitions, has_windows)
        self.memory = Memory(entry, self.counters.queued, flag_accesses(self.definitions), has_windows)
        self.indexers = {move.start for move in self.definitions.indexed.values()}
        self.reasons = code.open_end(PADDING) | code.lost_jumps()
        if kernel.settings.get("tg_split"):
            self.reasons[0] = "there are no rules for a workgroup that is split over compute units (tgsplit)"
        self.endings: dict[int, ops.Op] = {}

    def operations(self) -> tuple[list[ops.Op], dict[str, int]]:
        renaming, blocks = self.renaming, self.code.blocks
        reachable = [blocks[number] for number in sorted(self.definitions.reachable) if number < len(blocks)]
        for position in (position for block in reachable for position in block):
            each = self.code.instructions[position]
            if (
                each.kind & _HAS_EFFECT
                or each.unknown
                or position in self.reasons
                or _NOT_FOLLOWED.match(each.opcode)
            ):
                renaming.step(position).translate()
        renaming.pay_debts()
        body, labels = [*renaming.body[ENTRY], *renaming.copies[ENTRY]], {}
        for block in reachable:
            labels[str(block.start)] = len(body)
            for position in block:
                body += (*renaming.body.get(position, ()), *renaming.copies.get(position, ()))
                body += [self.endings[position]] if position in self.endings else []
        renaming.let_go()
        return body, labels

    def _translate(self, step: Step) -> None:
        if step.position == ENTRY:
            self.entry.translate(step)
            return
        instruction = self.code.instructions[step.position]
        try:
            if reason := instruction.unknown or self.reasons.get(step.position):
                step.emit(ops.Unknown(f"cannot follow {instruction.opcode}: {reason}"))
            else:
                self._dispatch(step, instruction.kind)
        except Unsupported:
            step.emit(ops.Unknown(f"there is no rule for the instruction {instruction.opcode}"))
        except (AssertionError, LookupError, TypeError, ValueError) as error:
            place = f"{self.code.file}:{self.code.places[step.position]}"
            raise InputError(f"{place}: {instruction.opcode} has malformed modifiers or operands") from error

    def _dispatch(self, step: Step, kind: int) -> None:
        if step.name == "s_trap" and not step.position and self.entry.preloaded:
            return  # for firmware that cannot preload arguments; other firmware starts past it
        if step.position in self.indexers or step.name == "s_set_gpr_idx_off":
            return
        if step.name == "s_trap" and step.terms == (2,):
            self.endings[step.position] = step.made(ops.Trap())
        elif move := self.definitions.indexed.get(step.position):
            lanes.move_indexed(step, move)
        elif _NOT_FOLLOWED.match(step.name):
            raise Unsupported
        elif kind & (Kind.VALU | Kind.MFMA):
            vector.translate(step)
        elif step.name == "s_waitcnt":
            self.counters.wait(step)
        elif kind & Kind.BARRIER:
            self.counters.barrier(step)
        elif step.name in ("buffer_wbl2", "buffer_inv"):
            self.counters.fence(step)
        elif kind & Kind.SALU:
            if not self.entry.gives_address(step):
                scalar.translate(step)
        elif _HARMLESS.fullmatch(step.name):
            return
        elif kind & Kind.CONTROL:
            self._steer(step)
        else:
            self.memory.translate(step)
            self.counters.count(step)

    def _steer(self, step: Step) -> None:
        if step.name == "s_endpgm":
            self.endings[step.position] = step.made(ops.Exit(returns=False))
        elif not (targets := self.code.jumps(step.position)):
            raise Unsupported
        elif (taken := _is_taken(step)) != 0:
            self.endings[step.position] = step.made(ops.Branch((str(targets[0]),)), guard=taken)


def _is_taken(step: Step) -> Scalar:
    if not step.name.startswith("s_cbranch"):
        return 1
    if not (test := re.fullmatch(r"s_cbranch_(scc|vcc|exec)(0|1|n?z)", step.name)):
        raise Unsupported
    value = step.read(_CONDITIONS[test[1]]) if test[1] in _CONDITIONS else step.active
    value = value if test[1] == "scc" else step.any_lane(value)
    return value if test[2] in ("1", "nz") else step.opposite(value)
