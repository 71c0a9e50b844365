"""Joins a kernel and its functions into one body with a stack, for `alloca`, recursion and indirect calls.

The stack is in local memory. A function's variables, and the parameters that it passes, are in its frame, and
their names become registers that hold their addresses. A call saves what is live if it can come back to its
caller's code before it returns, and a return is a jump through a table of the places that call.
"""

from dataclasses import replace
from functools import partial

from unrace.ir import ops
from unrace.ir.flow import Flow
from unrace.ir.operands import Address, Operand, Variable, Vector, names_in
from unrace.isa.ptx.inlining import as_written
from unrace.isa.ptx.operands import rename
from unrace.isa.ptx.syntax import Function, Instruction, Module

# A GPU gives each thread 1 KiB unless the program asks for more.
STACK_BYTES = 16 << 10
_STACK, _TOP, _FRAME, _LINK, _FLAG = "<stack>", "<top>", "<frame>", "<link>", "<flag>"
_ALIGNMENT = 128


def linked(module: Module, kernel: Function) -> Function:
    """A kernel that calls only the functions which the module does not define."""
    return _Linker(module, kernel).result


class _Linker:
    def __init__(self, module: Module, kernel: Function) -> None:
        self.module = module
        self.programs = {name: as_written(module, each) for name, each in module.functions.items()}
        named = {name for program in self.programs.values() for op in program.body for name in op.sources}
        initializers = " ".join(text for each in module.variables.values() for text in each.symbolic)
        self.pointed_at = [name for name in module.functions if name in named or name in initializers]
        stack = Variable(_STACK, "local", "b8", STACK_BYTES, _ALIGNMENT, is_array=True)
        self.result = replace(kernel, variables={_STACK: stack}, body=[], labels={}, branch_tables={})
        self._source = kernel.body[0]
        self._emit("mov.u64", _TOP, _STACK)
        for name in dict.fromkeys((kernel.name, *sorted(self._reached(kernel.name)))):
            self._add(module.functions[name])

    def _callees(self, call: ops.Call, caller: str) -> list[str]:
        if call.callee not in self.programs[caller].writers:
            return [call.callee] if call.callee in self.programs else []
        functions = (self.module.functions[name] for name in self.pointed_at)
        signature = len(call.arguments), len(call.destinations), False
        return [
            each.name
            for each in functions
            if (len(each.params), len(each.returns), each.is_kernel) == signature
        ]

    def _reached(self, start: str) -> set[str]:
        found, work = set[str](), [start]
        while work:
            calls = self.programs[caller := work.pop()].find(ops.Call)
            new = {name for _, call in calls for name in self._callees(call, caller)} - found
            found |= new
            work += new
        return found

    def _emit(self, opcode: str, *operands: Operand, guard: str | None = None, negated: bool = False) -> None:
        parts = tuple(opcode.split("."))
        self.result.body.append(
            replace(self._source, opcode=opcode, parts=parts, operands=operands, guard=guard, negated=negated)
        )

    def _label(self, name: str) -> None:
        self.result.labels[name] = len(self.result.body)

    def _add(self, function: Function) -> None:
        program, formals = (
            self.programs[function.name],
            [] if function.is_kernel else function.params + function.returns,
        )
        framed = {name: each for name, each in function.variables.items() if each.space in ("local", "param")}
        addresses = [*framed, *(formal.name for formal in formals), _FRAME, _LINK]
        own = {*program.writers, *addresses, *function.labels, *function.branch_tables}
        names = {
            name: f"{name}@{function.name}" for name in own | {name.removesuffix(".low") for name in own}
        }
        self.result.variables |= {
            name: each for name, each in function.variables.items() if name not in framed
        }
        for table, targets in function.branch_tables.items():
            self.result.branch_tables[names[table]] = tuple(names[target] for target in targets)
        self._label(f"<start>{function.name}")
        self._enter(framed, formals, names)
        flow = Flow(program) if function.name in self._reached(function.name) else None
        starts = []
        for position, (instruction, op) in enumerate(zip(function.body, program.body, strict=True)):
            starts.append(len(self.result.body))
            self._source = _renamed(instruction, names, addresses)
            if isinstance(op, ops.Call):
                live = [name for name in sorted(program.writers) if flow and flow.is_live(name, position + 1)]
                saved = [
                    names[name]
                    for name in dict.fromkeys(live + addresses * bool(flow))
                    if name not in op.results or name in framed
                ]
                self._call(op, function, names, saved)
            elif isinstance(op, ops.Exit) and op.returns and not function.is_kernel:
                self._emit("bra", f"<end>{function.name}", guard=self._source.guard, negated=op.negated)
            elif instruction.parts[0] in ("alloca", "stacksave", "stackrestore"):
                self._use_stack()
            else:
                self.result.body.append(self._source)
        starts.append(len(self.result.body))
        self.result.labels |= {names[label]: starts[position] for label, position in function.labels.items()}
        self._leave(function, names)

    def _enter(self, framed: dict[str, Variable], formals: list[Variable], names: dict[str, str]) -> None:
        self._emit("mov.b64", names[_FRAME], _TOP)
        self._emit("mov.b64", names[_LINK], _LINK)
        for index, formal in enumerate(formals):
            self._emit("mov.b64", names[formal.name], f"<passed>{index}")
        end = 0
        for name, variable in framed.items():
            end += -end % variable.align
            self._emit("add.u64", names[name], _TOP, end)
            end += variable.size_bytes
        end += -end % _ALIGNMENT
        self._emit("add.u64", _TOP, _TOP, end)

    def _use_stack(self) -> None:
        """The stack grows upwards here, and its top stays aligned for the next frame."""
        (name, kind), (pointer, *rest) = self._source.parts, self._source.operands
        emit = partial(self._emit, guard=self._source.guard, negated=self._source.negated)
        if name == "stackrestore":
            emit(f"cvt.u64.{kind}", _TOP, pointer)
            return
        if name == "alloca":
            size, alignment = (
                rest[0],
                max(_ALIGNMENT, rest[-1] if rest[1:] and isinstance(rest[-1], int) else 0),
            )
            emit(f"cvt.u64.{kind}", "<size>", size)
            emit("add.u64", _TOP, _TOP, alignment - 1)
            emit("and.b64", _TOP, _TOP, -alignment)
        emit(f"cvt.{kind}.u64", pointer, _TOP)
        if name == "alloca":
            emit("add.u64", _TOP, _TOP, "<size>")
            emit("add.u64", _TOP, _TOP, _ALIGNMENT - 1)
            emit("and.b64", _TOP, _TOP, -_ALIGNMENT)

    def _leave(self, function: Function, names: dict[str, str]) -> None:
        self._label(f"<end>{function.name}")
        if function.is_kernel:
            self._emit("exit")
            return
        for index, formal in enumerate(function.returns):
            self._emit("mov.b64", f"<returned>{index}", names[formal.name])
        self._emit("mov.b64", _TOP, names[_FRAME])
        self.result.branch_tables.setdefault(f"<callers>{function.name}", ())
        self._emit("brx.idx", names[_LINK], f"<callers>{function.name}")

    def _call(self, call: ops.Call, caller: Function, names: dict[str, str], saved: list[str]) -> None:
        back, after = (f"<{word}>{len(self.result.body)}" for word in ("back", "after"))
        if call.guard:
            self._emit("bra", after, guard=self._source.guard, negated=not call.negated)
        is_indirect, callees = call.callee in names, self._callees(call, caller.name)
        if is_indirect or callees:
            for index, actual in enumerate((*call.arguments, *call.destinations)):
                self._emit("mov.b64", f"<passed>{index}", rename(actual, names))
            self._move_saved(saved, stores=True)
            for callee in callees:
                sites = self.result.branch_tables.get(f"<callers>{callee}", ())
                self.result.branch_tables[f"<callers>{callee}"] = (*sites, back)
                self._emit("mov.u32", _LINK, len(sites))
                self._emit("setp.eq.u64", _FLAG, names.get(call.callee, callee), callee)
                self._emit("bra", f"<start>{callee}", guard=_FLAG if is_indirect else None)
            self._emit("call", call.callee)  # a pointer to no function of the module
            self._label(back)
            self._move_saved(saved, stores=False)
            for index, actual in enumerate(call.destinations):
                self._emit("mov.b64", rename(actual, names), f"<returned>{index}")
        else:
            self._call_out(call, caller, names)
        self._label(after)

    def _move_saved(self, saved: list[str], *, stores: bool) -> None:
        size = 8 * len(saved) + -8 * len(saved) % _ALIGNMENT
        self._emit("add.u64", _TOP, _TOP, size * stores)
        for index, register in enumerate(saved):
            at = Address(_TOP, 8 * index - size)
            self._emit(*(("st.local.b64", at, register) if stores else ("ld.local.b64", register, at)))
        self._emit("sub.u64", _TOP, _TOP, size * (not stores))

    def _call_out(self, call: ops.Call, caller: Function, names: dict[str, str]) -> None:
        """The driver's functions take and give plain values."""

        def bits(actual: Operand) -> int:
            return 8 * caller.variables[str(actual)].size_bytes

        values = [f"<passed>{index}" for index in range(len(call.arguments))]
        for value, actual in zip(values, call.arguments, strict=True):
            self._emit(f"ld.local.b{min(bits(actual), 64)}", value, Address(names[str(actual)]))
        self._emit(
            "call", *[Vector(("<returned>0",))] * len(call.destinations), call.callee, Vector(tuple(values))
        )
        for actual in call.destinations:
            self._emit(f"st.local.b{min(bits(actual), 64)}", Address(names[str(actual)]), "<returned>0")


def _renamed(instruction: Instruction, names: dict[str, str], in_frames: list[str]) -> Instruction:
    mentioned = {name for operand in instruction.operands for name in names_in(operand)}
    parts = instruction.parts
    if not mentioned.isdisjoint(in_frames):
        parts = tuple("local" if part.startswith("param") else part for part in parts)
    operands = tuple(rename(operand, names) for operand in instruction.operands)
    guard = instruction.guard and names.get(instruction.guard, instruction.guard)
    return replace(instruction, parts=parts, operands=operands, guard=guard)
