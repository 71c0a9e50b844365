"""A kernel as one flat program: its calls inlined, and their parameters made registers."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import count
from typing import Any

from unrace.ir import ops
from unrace.ir.operands import Address, Operand, Variable, Vector, items_of, names_in
from unrace.ir.program import Program
from unrace.isa.ptx.declarations import type_bytes
from unrace.isa.ptx.decoding import decode
from unrace.isa.ptx.operands import rename
from unrace.isa.ptx.syntax import Function, Instruction, Module

MAX_INSTRUCTIONS = 2_000_000
MAX_CALL_DEPTH = 32
_MAX_INSTRUCTIONS_TO_DISPATCH = 20_000
_FIRST_FUNCTION, _FUNCTION_BYTES = 0x1000, 16
_ENDS_THE_KERNEL = ("__assertfail", "__assert_fail", "abort", "__trap")
# Cooperative groups keep their barriers for wide tiles in shared memory that the driver reserves. They clear
# each bit before they use it, so any first contents will do.
_SCRATCH = Variable("%reserved_smem_offset_1", "shared", "b8", 288, 8, is_array=True, initial=bytes(288))
_MASKED = ops.Exchange | ops.WarpBarrier
_OWN_SPACES = (ops.StateSpace.PARAM, ops.StateSpace.LOCAL, ops.StateSpace.CONST)


@lru_cache(maxsize=1)  # the checker and the register rule ask in turn
def inlined(module: Module, kernel: Function) -> Program:
    """External and recursive calls stay as calls. An indirect one stays too, after a test for each target."""
    flat = _Inliner(module, kernel)
    body = _decoded(flat.body, flat.branch_tables, module.name)
    for op, instruction in zip(body, flat.body, strict=True) if flat.scalar_calls else ():
        if isinstance(op, ops.Call):
            op.passes_scalars = flat.scalar_calls[instruction]
            op.target = _target(module, op.callee, body)
    for branch in (body[position] for position in flat.dispatches):
        assert isinstance(branch, ops.Branch)
        branch.picks_callee = True
    variables = flat.variables
    if _SCRATCH.name in module.text and any(_SCRATCH.name in op.sources for op in body):
        variables[_SCRATCH.name] = _SCRATCH
    if len(module.functions) > 1:  # The other kernels' variables take no room in this one.
        used = {name for op in body for operand in op.inputs for name in names_in(operand)}
        variables = {name: each for name, each in variables.items() if name in used or each.space == "param"}
    return Program(kernel.name, module.name, body, flat.labels, kernel.params, variables, kernel.directives)


def as_written(module: Module, function: Function) -> Program:
    """One operation for each of the function's own instructions."""
    body = _decoded(function.body, function.branch_tables, module.name)
    variables = module.variables | {param.name: param for param in function.params} | function.variables
    return Program(
        function.name, module.name, body, function.labels, function.params, variables, function.directives
    )


def _pointed_at(module: Module) -> list[str]:
    """The functions whose addresses are taken."""
    moves = (
        each for function in module.functions.values() for each in function.body if each.parts[0] == "mov"
    )
    named = {each.operands[-1] for each in moves if each.operands}
    named.update(text for variable in module.variables.values() for text in variable.symbolic)
    return [name for name, function in module.functions.items() if name in named and not function.is_kernel]


def _target(module: Module, callee: str, body: list[ops.Op]) -> Any:
    if callee not in module.functions:
        return "indirect" if any(callee in op.results for op in body) else "external"
    names, seen = [callee], {callee}
    while names:
        for op in as_written(module, module.functions[names.pop()]).body:
            if isinstance(op, ops.Call) and op.callee in module.functions:
                names += {op.callee} - seen
                seen.add(op.callee)
            elif (
                (
                    not isinstance(op, ops.Compute | ops.Move | ops.Branch | ops.Exit)
                    and not (isinstance(op, ops.Load | ops.Store) and op.space in _OWN_SPACES)
                )
                or (isinstance(op, ops.Exit) and not op.returns)
                or _takes_an_address(op)
            ):
                return "defined"
    return "pure"


def _takes_an_address(op: ops.Op) -> bool:
    """A generic pointer that is made local may be into the caller's stack."""
    return isinstance(op, ops.Compute) and op.operation.name == "cvta" and op.operation.has("to")


def _decoded(
    body: list[Instruction], tables: Mapping[str, tuple[str, ...]], source_name: str
) -> list[ops.Op]:
    decoded = [decode(instruction, source_name) for instruction in body]
    for op in decoded if tables else ():
        if isinstance(op, ops.Branch) and op.index is not None:
            op.targets = tables.get(op.targets[0], op.targets)
    _fold_member_masks(decoded)
    return decoded


def _fold_member_masks(body: list[ops.Op]) -> None:
    """nvcc moves each literal mask into a register of its own."""
    users = [op for op in body if isinstance(op, _MASKED) and isinstance(op.members, str)]
    writers: dict[Operand | None, list[ops.Op]] = {op.members: [] for op in users}
    for op in body if users else ():
        for register in op.results:
            if register in writers:
                writers[register].append(op)
    for op in users:
        match writers[op.members]:
            case [ops.Move(values=(int(mask),), destinations=(_,), guard=None)]:
                op.members = mask


class _Inliner:
    def __init__(self, module: Module, kernel: Function) -> None:
        self.module = module
        self.body: list[Instruction] = []
        self.labels: dict[str, int] = {}
        self.branch_tables: dict[str, tuple[str, ...]] = {}
        self.variables = module.variables | {param.name: param for param in kernel.params}
        self._call_numbers = count()
        self._passed: dict[str, str] = {}
        self._structs: set[str] = set()
        self.scalar_calls: dict[Instruction, bool] = {}
        self.dispatches: list[int] = []  # the branches that try the targets of indirect calls
        self._append(kernel, {}, (kernel.name,))
        if self.dispatches:
            self._place_functions()

    @cached_property
    def _addresses(self) -> dict[Operand, int]:
        names = enumerate(_pointed_at(self.module))
        return {name: _FIRST_FUNCTION + index * _FUNCTION_BYTES for index, name in names}

    def _place_functions(self) -> None:
        """Puts each function's address in place of its name, in the code and in tables."""
        for position, each in enumerate(self.body):
            if each.parts[0] == "mov" and each.operands and each.operands[-1] in self._addresses:
                self.body[position] = replace(
                    each, operands=(each.operands[0], self._addresses[each.operands[-1]])
                )
        for name, table in self.variables.items():
            entries = [str(self._addresses.get(text, text)) for text in table.symbolic]
            if entries and table.type in ("u64", "b64") and all(map(str.isdecimal, entries)):
                contents = b"".join((int(entry) % 2**64).to_bytes(8, "little") for entry in entries)
                self.variables[name] = replace(
                    table, initial=contents.ljust(table.size_bytes, b"\0"), symbolic=()
                )

    def _append(self, function: Function, names: dict[str, str], stack: tuple[str, ...]) -> None:
        """`names` renames a callee's registers and labels; it is empty for the kernel itself."""
        for name, variable in function.variables.items():
            name = names.get(name, name)
            if variable.space == "param":
                self._passed[name] = name
                self._structs |= {name} if variable.is_array else set()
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
                self.body.append(instruction)
        positions.append(len(self.body))
        for label, index in function.labels.items():
            self.labels[names.get(label, label)] = positions[index]

    def _call(self, call: Instruction, stack: tuple[str, ...]) -> None:
        at = next((index for index, operand in enumerate(call.operands) if isinstance(operand, str)), 0)
        name = str(call.operands[at]) if call.operands else ""
        callee = self.module.functions.get(name)
        returned = items_of(call.operands[0]) if at else ()
        passed = next((each.items for each in call.operands[at + 1 :] if isinstance(each, Vector)), ())
        done = f"#called@{len(self.body)}"
        is_indirect = callee is None and len(call.operands) > at + 1 and isinstance(call.operands[-1], str)
        is_covered = is_indirect and self._dispatch(call, name, passed, returned, stack, done)
        if (
            callee is None
            or name in stack
            or len(stack) > MAX_CALL_DEPTH
            or len(self.body) > MAX_INSTRUCTIONS
        ):
            operands = tuple(map(self._in_registers, call.operands))
            is_fatal = callee is None and name in _ENDS_THE_KERNEL
            self.body.append(
                _become(call, "trap", *operands[1:2]) if is_fatal else replace(call, operands=operands)
            )
            named = (name for operand in call.operands for name in names_in(operand))
            self.scalar_calls[self.body[-1]] = self._structs.isdisjoint(named)
            if is_covered:
                self.body.append(replace(_become(call, "trap"), guard=None, negated=False))
            if is_indirect:
                self.labels[done] = len(self.body)
        else:
            self._inline(call, callee, passed, returned, (*stack, name))

    def _dispatch(
        self,
        call: Instruction,
        pointer: str,
        passed: tuple[Operand, ...],
        returned: tuple[Operand, ...],
        stack: tuple[str, ...],
        done: str,
    ) -> bool:
        """Tries in turn each function that the pointer could name, and says whether that left none out."""
        if call.guard:
            self.body.append(replace(_become(call, "bra", done), negated=not call.negated))
        plain = replace(call, guard=None, negated=False)
        functions = (self.module.functions[str(name)] for name in self._addresses)
        fitting = [
            each
            for each in functions
            if (len(each.params), len(each.returns)) == (len(passed), len(returned))
        ]
        for callee in fitting:
            if callee.name in stack or len(self.body) > _MAX_INSTRUCTIONS_TO_DISPATCH:
                return False
            other = f"#other@{len(self.body)}"
            self.body.append(
                _become(plain, "setp.ne.u64", "%is" + other, pointer, self._addresses[callee.name])
            )
            self.dispatches.append(len(self.body))
            self.body.append(replace(_become(plain, "bra", other), guard="%is" + other))
            self._inline(plain, callee, passed, returned, (*stack, callee.name))
            self.body.append(_become(plain, "bra", done))
            self.labels[other] = len(self.body)
        return bool(fitting)

    def _in_registers(self, operand: Operand) -> Operand:
        if not isinstance(operand, Vector):
            return operand
        return Vector(
            tuple(f"{self._passed[str(at)]}+0" if at in self._passed else at for at in operand.items)
        )

    def _inline(
        self,
        call: Instruction,
        callee: Function,
        passed: tuple[Operand, ...],
        returned: tuple[Operand, ...],
        stack: tuple[str, ...],
    ) -> None:
        suffix = f"@{next(self._call_numbers)}"
        own = {register for op in as_written(self.module, callee).body for register in op.results}
        own |= {register.removesuffix(".low") for register in own}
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
