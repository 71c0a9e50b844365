"""A kernel as one flat list of instructions: calls inlined, and 128-bit registers split in two."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from itertools import count

from unrace.isa.ptx.declarations import type_bytes
from unrace.isa.ptx.operands import names_in, rename
from unrace.isa.ptx.syntax import Address, Function, Instruction, Module, Operand, Variable, Vector

MAX_INSTRUCTIONS = 2_000_000
MAX_CALL_DEPTH = 32
CARRY = "<carry>"
_NO_RESULT = frozenset(["bra", "brx", "call", "nanosleep", "pmevent", "setmaxnreg", "stackrestore"])
_ENDS_THE_KERNEL = ("__assertfail", "__assert_fail", "abort", "__trap")
_HARMLESS_CALLS = ("vprintf", "malloc", "free")


def results_of(instruction: Instruction) -> tuple[str, ...]:
    """The registers that an instruction writes."""
    if not instruction.operands:
        return ()
    first, name = instruction.operands[0], instruction.parts[0]
    if type(first) is Vector:
        return (
            () if name == "call" else tuple(item for item in first.items if type(item) is str and item != "_")
        )
    if type(first) is not str or first == "_" or name in _NO_RESULT:
        return ()
    if name in ("bar", "barrier"):
        return (first,) if "red" in instruction.parts else ()
    if "cc" in instruction.parts:
        return first, CARRY
    if name == "tcgen05":
        return (first,) if instruction.parts[1] == "ld" else ()
    return (first,)


def sources_of(instruction: Instruction) -> list[str]:
    """The registers and symbols that an instruction reads, its guard aside."""
    operands = instruction.operands[1:] if results_of(instruction) else instruction.operands
    return [name for operand in operands for name in names_in(operand)]


def items_of(operand: Operand) -> tuple[Operand, ...]:
    return operand.items if isinstance(operand, Vector) else (operand,)


class Program:
    """`writers` gives the positions of the instructions that write each register."""

    def __init__(self, module: Module, kernel: Function) -> None:
        self.module, self.kernel = module, kernel
        self.body: list[Instruction] = []
        self.labels: dict[str, int] = {}
        self.branch_tables: dict[str, tuple[str, ...]] = {}
        self.variables: dict[str, Variable] = module.variables | {
            param.name: param for param in kernel.params
        }
        self._has: dict[tuple[str, ...], bool] = {}
        self._call_numbers = count()
        self._passed: dict[str, str] = {}
        self._append(kernel, {}, (kernel.name,))
        self.writers: dict[str, list[int]] = defaultdict(list)
        self.by_name: dict[str, list[int]] = defaultdict(list)
        for index, instruction in enumerate(self.body):
            self.by_name[instruction.parts[0]].append(index)
            for register in results_of(instruction):
                self.writers[register].append(index)
        self.opcodes = {instruction.opcode for instruction in self.body}

    @cached_property
    def symbols(self) -> set[str]:
        """The variables that the kernel mentions."""
        operands = (operand for instruction in self.body for operand in instruction.operands)
        return {name for operand in operands for name in names_in(operand) if name in self.variables}

    def has(self, *fragments: str) -> bool:
        """Whether some opcode contains all of these."""
        if fragments not in self._has:
            self._has[fragments] = any(all(part in opcode for part in fragments) for opcode in self.opcodes)
        return self._has[fragments]

    def _append(self, function: Function, names: dict[str, str], stack: tuple[str, ...]) -> None:
        """`names` renames a callee's registers and labels; it is empty for the kernel itself."""
        for name, variable in function.variables.items():
            name = names.get(name, name)
            if variable.space == "param":
                self._passed[name] = name
            else:
                self.variables[name] = replace(variable, name=name)
        for name, targets in function.branch_tables.items():
            self.branch_tables[names.get(name, name)] = tuple(names.get(label, label) for label in targets)
        positions = []
        for instruction in function.body:
            positions.append(len(self.body))
            if names:
                operands = tuple(rename(operand, names) for operand in instruction.operands)
                guard = instruction.guard and names.get(instruction.guard, instruction.guard)
                instruction = replace(instruction, operands=operands, guard=guard)
            name = instruction.parts[0]
            if name == "call":
                self._call(instruction, stack)
            elif name == "ret" and names:
                self.body.append(_become(instruction, "bra", names["#end"]))
            elif self._passed and "param" in instruction.opcode and self._is_passing(instruction):
                self._pass(instruction)
            else:
                self.body.append(_split_wide(instruction) if instruction.parts[-1] == "b128" else instruction)
        positions.append(len(self.body))
        for label, index in function.labels.items():
            self.labels[names.get(label, label)] = positions[index]

    def _call(self, call: Instruction, stack: tuple[str, ...]) -> None:
        at = next((index for index, operand in enumerate(call.operands) if isinstance(operand, str)), 0)
        name = str(call.operands[at]) if call.operands else ""
        callee = self.module.functions.get(name)
        if callee is None and name in _ENDS_THE_KERNEL:
            self.body.append(_become(call, "trap"))
        elif callee is None and name in _HARMLESS_CALLS:
            return
        elif (
            callee is None
            or name in stack
            or len(stack) > MAX_CALL_DEPTH
            or len(self.body) > MAX_INSTRUCTIONS
        ):
            self.body.append(call)
        else:
            returned = items_of(call.operands[0]) if at else ()
            passed = items_of(call.operands[at + 1]) if len(call.operands) > at + 1 else ()
            self._inline(call, callee, passed, returned, (*stack, name))

    def _inline(
        self,
        call: Instruction,
        callee: Function,
        passed: tuple[Operand, ...],
        returned: tuple[Operand, ...],
        stack: tuple[str, ...],
    ) -> None:
        suffix = f"@{next(self._call_numbers)}"
        own = {register for instruction in callee.body for register in results_of(instruction)}
        own |= {
            "#end",
            *callee.labels,
            *callee.branch_tables,
            *(v.name for v in callee.params + callee.returns),
        }
        own |= {name for name, variable in callee.variables.items() if variable.space != "shared"}
        names = {name: name + suffix for name in own}
        if call.guard:
            self.body.append(replace(_become(call, "bra", "#skip" + suffix), negated=not call.negated))
        plain = replace(call, guard=None)
        for formal, actual in zip(callee.params + callee.returns, (*passed, *returned), strict=False):
            if actual in self._passed:
                self._passed[names[formal.name]] = self._passed[str(actual)]
            else:
                self._passed[names[formal.name]] = names[formal.name]
                if formal in callee.params:
                    self.body.append(_become(plain, "mov.b64", _register(formal, names), actual))
        self._append(callee, names, stack)
        self.labels[names["#end"]] = len(self.body)
        for formal, actual in zip(callee.returns, returned, strict=False):
            if actual not in self._passed:
                self.body.append(_become(plain, "mov.b64", actual, _register(formal, names)))
        self.labels["#skip" + suffix] = len(self.body)

    def _is_passing(self, instruction: Instruction) -> bool:
        return instruction.parts[0] in ("ld", "st") and any(
            isinstance(operand, Address) and operand.base in self._passed for operand in instruction.operands
        )

    def _pass(self, instruction: Instruction) -> None:
        """Each element of a call's parameter becomes a register."""
        loads = instruction.parts[0] == "ld"
        address, values = instruction.operands[:2][:: -1 if loads else 1]
        assert isinstance(address, Address)
        kind = instruction.parts[-1]
        size = type_bytes(kind)
        move = f"cvt.s64.{kind}" if loads and kind[0] == "s" else f"mov.b{size * 8}"
        for index, value in enumerate(items_of(values)):
            element = f"{self._passed[str(address.base)]}+{address.offset + index * size}"
            self.body.append(_become(instruction, move, *((value, element) if loads else (element, value))))


def _register(formal: Variable, names: dict[str, str]) -> str:
    return names[formal.name] + ("+0" if formal.space == "param" else "")


def _become(instruction: Instruction, opcode: str, *operands: Operand) -> Instruction:
    return replace(instruction, opcode=opcode, parts=tuple(opcode.split(".")), operands=operands)


def _split_wide(instruction: Instruction) -> Instruction:
    """The opcode stays as written, for reports; `parts` says what is done."""

    def halves(operand: Operand) -> Operand:
        return Vector((operand + ".low", operand + ".high")) if isinstance(operand, str) else operand

    name, operands = instruction.parts[0], instruction.operands
    if name in ("mov", "ld", "st"):
        parts = (*instruction.parts[:-1], "v2", "b64")
        return replace(instruction, parts=parts, operands=(*map(halves, operands[:2]), *operands[2:]))
    if "query_cancel" in instruction.parts:
        return replace(instruction, operands=(*operands[:-1], *map(halves, operands[-1:])))
    return instruction
