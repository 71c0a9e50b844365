"""A kernel's operations as written, with what an editor needs: their text, branches and register types."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

from unrace.ir import ops
from unrace.ir.flow import Flow
from unrace.ir.operands import Address, Operand, Vector
from unrace.ir.ops import Op
from unrace.isa.ptx.inlining import as_written
from unrace.isa.ptx.parser import parse
from unrace.isa.ptx.syntax import Function
from unrace.model.errors import InputError

Test = Callable[[Op], bool]

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_REGISTERS = re.compile(r"\.reg\s*\.(\w+)\s+([^;]+);")
_MAX_DEFINITIONS = 8
_TOP_LEVEL_OPERAND = re.compile(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+")


class Listing:
    """The kernel comes first, then the device functions. Operations are known by their index."""

    def __init__(self, ptx: str, kernel: str | None = None, name: str = "<ptx>") -> None:
        self.module = parse(ptx, name)
        self.text = self.module.text
        kernels = [each for each in self.module.kernels if kernel in (None, each.name)]
        if len(kernels) != 1:
            raise InputError(
                f"{name} has {len(kernels)} kernels that fit, and one was expected; use --kernel"
            )
        self.kernel = kernels[0]
        self.functions = [
            self.kernel,
            *(each for each in self.module.functions.values() if not each.is_kernel),
        ]
        self.body: list[Op] = []
        self.owners: list[Function] = []
        self.targets: dict[int, tuple[int, ...]] = {}
        self._flows: dict[Function, tuple[int, Flow]] = {}
        self._lines: dict[int, list[int]] = defaultdict(list)
        for function in self.functions:
            self._add(function)

    def _add(self, function: Function) -> None:
        first, program = len(self.body), as_written(self.module, function)
        self._flows[function] = first, Flow(program)
        for index, op in enumerate(program.body, first):
            self.body.append(op)
            self.owners.append(function)
            self._lines[op.ptx_line].append(index)
            if isinstance(op, ops.Branch):
                self.targets[index] = tuple(first + program.labels[label] for label in op.targets)

    def __getitem__(self, index: int) -> Op:
        return self.body[index]

    def last_of(self, function: Function) -> Op:
        return self._flows[function][1].program.body[-1]

    def where(self, test: Test) -> list[int]:
        return [index for index, instruction in enumerate(self.body) if test(instruction)]

    def find(self, ptx_line: int, opcode: str = "") -> int | None:
        """The instruction on a line. Inline assembly puts several there; `opcode` tells them apart."""
        indices = self._lines.get(ptx_line)
        if not indices:
            return None
        parts = opcode.split(".")

        def likeness(index: int) -> tuple[bool, int]:
            own = self.body[index].opcode.split(".")
            return own[0] == parts[0], len(set(own) & set(parts))

        return max(indices, key=likeness)

    def successors(self, index: int) -> list[int]:
        """Paths that can only trap are followed too: they are part of the text."""
        first, flow = self._flows[self.owners[index]]
        block = flow.block_of[index - first]
        if flow.last(block) is not self.body[index]:
            return [index + 1]
        return [first + flow.starts[each] for each in reversed(flow.targets[block]) if each < flow.exit]

    def if_around(self, index: int) -> tuple[int, bool] | None:
        """The branch that alone decides whether this runs, and whether it is on the side that is taken.

        None unless the branch could be decided again here, with the same outcome.
        """
        first, flow = self._flows[self.owners[index]]
        own = flow.block_of[index - first]
        if len(flow.controllers[own]) != 1 or not self.owners[index].is_kernel:
            return None
        (block,) = flow.controllers[own]
        branch, inside = flow.last(block), flow.region(block)
        if not isinstance(branch, ops.Branch) or branch.index is not None or not branch.guard:
            return None
        sides = [own in flow.reach([to], inside.__contains__) for to in flow.targets[block]]
        rewrites = any(flow.block_of[at] in inside for at in flow.program.writers.get(branch.guard, ()))
        is_scoped = any("#" in name for name in (branch.guard, *branch.targets))
        if rewrites or is_scoped or block in inside or all(sides):
            return None
        return first + flow.program.position_of[branch], sides[1]

    def nearest(self, start: int, test: Test, *, backwards: bool = False) -> list[int]:
        """On each path from `start`, the first instruction that passes `test`; the closest comes first."""
        return [index for index in self.walk(start, test, backwards=backwards) if test(self.body[index])]

    def walk(self, start: int, stop: Test, *, backwards: bool = False) -> Iterator[int]:
        """What can run after (or before) `start`, closest first, going no further than a `stop`."""
        step = self._predecessors.__getitem__ if backwards else self.successors
        queue, seen = list(step(start)), set()
        for index in queue:
            if index not in seen:
                seen.add(index)
                yield index
                if not stop(self.body[index]):
                    queue += step(index)

    @cached_property
    def _predecessors(self) -> dict[int, list[int]]:
        table: dict[int, list[int]] = defaultdict(list)
        for index in range(len(self.body)):
            for successor in self.successors(index):
                table[successor].append(index)
        return table

    def reaches(self, first: int, second: int) -> bool:
        return second in self.walk(first, lambda _: False)

    def between(self, first: int, second: int) -> list[int]:
        """What can run after `first` and before the next `second`, closest to `first` first."""

        def is_end(instruction: Op) -> bool:
            return instruction is self.body[first] or instruction is self.body[second]

        leading = set(self.walk(second, is_end, backwards=True)) - {first, second}
        return [index for index in self.walk(first, is_end) if index in leading]

    def straight_run(self, start: int) -> Iterator[int]:
        """The instructions after `start`, for as long as there is one way on and no other way in."""
        index = start
        while self.successors(index) == [index + 1] and self._predecessors[index + 1] == [index]:
            index += 1
            yield index

    def source(self, index: int) -> str:
        """The instruction as written, on one line."""
        start, end = self.body[index].span
        return " ".join(_COMMENT.sub(" ", self.text[start:end]).split())

    def guard_text(self, index: int) -> str:
        """`@!p `, or nothing."""
        instruction = self.body[index]
        return f"@{'!' * instruction.negated}{written(instruction.guard)} " if instruction.guard else ""

    def operand_texts(self, index: int) -> list[str]:
        operands = self.source(index).removesuffix(";").partition(self.body[index].opcode)[2]
        return [each.strip() for each in _TOP_LEVEL_OPERAND.findall(operands) if each.strip()]

    def with_opcode(self, index: int, opcode: str) -> str:
        return self.source(index).replace(self.body[index].opcode, opcode, 1)

    def with_operand(self, index: int, position: int, text: str) -> str:
        operands = self.operand_texts(index)
        operands[position] = text
        return f"{self.guard_text(index)}{self.body[index].opcode} {', '.join(operands)};"

    def register_type(self, index: int, name: str) -> str | None:
        """The declared type of a register that an instruction names; None for any other name."""
        name = written(name)
        code = self.text[self.owners[index].body_start : self.body[index].span[0]]
        spellings = "|".join([re.escape(name) + r"(?![\w$<])", re.escape(name.rstrip("0123456789")) + "<"])
        for kind, declared in reversed(_REGISTERS.findall(code)):
            if re.search(rf"(?<![\w$%])(?:{spellings})", declared):
                return kind
        return None

    def fixed_address(self, index: int, address: Address) -> Address | None:
        """The variable and offset that an address always is. Unlike its register, they hold anywhere."""
        base, offset = address.base, address.offset
        variables = self.module.variables.keys() | self.owners[index].variables.keys()
        for _ in range(_MAX_DEFINITIONS):
            if base in variables:
                return Address(base, offset)
            match self._flows[self.owners[index]][1].program.written_by(base):
                case [ops.Move(values=(str(base),))] | [
                    ops.Compute(operation=("cvt", *_), arguments=(str(base),))
                ]:
                    pass
                case [ops.Compute(operation=("add", *_), arguments=(str(base), int(step)))]:
                    offset += step
                case _:
                    return None
        return None


def renamed(statement: str, new_names: Mapping[str, str]) -> str:
    return re.sub(r"(?<![\w.:$%])[\w$%]+", lambda word: new_names.get(word[0], word[0]), statement)


def written(name: str) -> str:
    """A name as the text spells it, without the mark that the parser gives those of inner scopes."""
    return name.removeprefix("!").partition("#")[0]


def names(*operands: Operand | None) -> list[str]:
    """The registers, variables and labels in these operands, each once."""
    found: list[str] = []
    for operand in operands:
        if isinstance(operand, str):
            found.append(operand.removeprefix("!"))
        elif isinstance(operand, Address):
            found += names(operand.base, *operand.coordinates)
        elif isinstance(operand, Vector):
            found += names(*operand.items)
    return list(dict.fromkeys(found))
