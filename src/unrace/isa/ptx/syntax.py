"""The syntax tree of a PTX module. Names are already resolved: those from inner scopes are made unique."""

from dataclasses import dataclass, field

from unrace.ir.operands import Location, Operand, Variable


@dataclass(slots=True, eq=False)
class Instruction:
    """`opcode` is the whole dotted name and `parts` its pieces. `span` is its place in the module's text."""

    opcode: str
    parts: tuple[str, ...]
    operands: tuple[Operand, ...]
    guard: str | None
    negated: bool
    ptx_line: int
    location: Location
    span: tuple[int, int]


@dataclass(eq=False)
class Function:
    """A kernel or device function. `labels` maps to indices in `body`; `branch_tables` serve `brx.idx`.

    `directives` holds the likes of `reqntid` and `maxnreg`. `body_start` is the text offset after its `{`.
    """

    name: str
    is_kernel: bool
    ptx_line: int
    params: list[Variable] = field(default_factory=list)
    returns: list[Variable] = field(default_factory=list)
    directives: dict[str, tuple[int, ...]] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    body: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    branch_tables: dict[str, tuple[str, ...]] = field(default_factory=dict)
    body_start: int = 0

    @property
    def static_shared_bytes(self) -> int:
        return sum(each.size_bytes for each in self.variables.values() if each.space == "shared")


@dataclass(eq=False)
class Module:
    """`text` is the source with its BOM dropped and line ends made LF. `functions` all have bodies."""

    name: str
    text: str
    version: str = ""
    target: str = ""
    variables: dict[str, Variable] = field(default_factory=dict)
    functions: dict[str, Function] = field(default_factory=dict)

    @property
    def kernels(self) -> list[Function]:
        return [function for function in self.functions.values() if function.is_kernel]
