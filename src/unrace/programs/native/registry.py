"""The kernels and device variables that the program registers as it starts."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial

from unrace.programs.native.channel import Channel, Refusal, Status
from unrace.programs.native.memory import Block, Memory
from unrace.sources.cuda.images import Code, image_at


@dataclass(eq=False)
class Module:
    """`wrapper` is where the program keeps the fatbin."""

    wrapper: int
    variables: dict[str, Block] = field(default_factory=dict)
    code: Code | None = None


@dataclass(frozen=True)
class Entry:
    """A kernel."""

    name: str
    module: Module


class Registry:
    """Handles are addresses: a module's is its wrapper's, and a kernel's that of its host stub."""

    def __init__(self, program: Channel, memory: Memory, arch: str) -> None:
        self._program, self._memory, self._arch = program, memory, arch
        self._modules: dict[int, Module] = {}
        self._entries: dict[int, Entry] = {}
        self._variables: dict[int, Callable[[], Block]] = {}

    def calls(self) -> Mapping[str, Callable[..., int | None]]:
        return {
            "__cudaRegisterFatBinary": self._add_module,
            "__cudaRegisterFunction": self._add_kernel,
            "__cudaRegisterVar": self._add_variable,
            "__cudaInitModule": lambda: 1,
            **dict.fromkeys(("__cudaGetKernel", "cudaGetKernel", "cudaGetFuncBySymbol"), self._handle),
            **dict.fromkeys(("cudaMemcpyToSymbol", "cudaMemcpyToSymbolAsync"), self._copy_to),
            **dict.fromkeys(("cudaMemcpyFromSymbol", "cudaMemcpyFromSymbolAsync"), self._copy_from),
            "cudaGetSymbolAddress": lambda result, at: self._program.store("Q", result, self._address(at)),
        }

    def entry(self, handle: int) -> Entry:
        if handle not in self._entries:
            raise Refusal(Status.cudaErrorInvalidValue)
        return self._entries[handle]

    def code(self, entry: Entry) -> Code:
        module = entry.module
        module.code = module.code or Code(image_at(module.wrapper, self._program.read))
        return module.code

    def ptx(self, entry: Entry) -> str | None:
        """With the initial value of each variable that has been touched replaced by its present one."""
        ptx = self.code(entry).ptx_of(entry.name, None, self._arch)
        for name, block in entry.module.variables.items() if ptx else ():
            if block.is_set or block.is_stale:
                ptx = _with_contents(ptx, name, block.size, self._memory.read(block.address, block.size))
        return ptx

    def variable(self, module: Module, name: str, size: int) -> Block:
        if name not in module.variables:
            module.variables[name] = self._memory.reserve(size)
        return module.variables[name]

    def _add_module(self, wrapper: int) -> int:
        self._modules[wrapper] = Module(wrapper)
        return wrapper

    def _add_kernel(self, module: int, stub: int, _function: int, name: int) -> None:
        self._entries[stub] = Entry(self._program.string(name), self._modules[module])

    def _add_variable(
        self, module: int, shadow: int, _address: int, name: int, _extern: int, size: int
    ) -> None:
        self._variables[shadow] = partial(
            self.variable, self._modules[module], self._program.string(name), size
        )

    def _handle(self, result: int, stub: int) -> None:
        self._program.store("Q", result, stub)

    def _address(self, shadow: int) -> int:
        if shadow not in self._variables:
            raise Refusal(Status.cudaErrorInvalidValue)
        block = self._variables[shadow]()
        block.is_stale |= not block.is_set  # The initial value is in the PTX, not here.
        return block.address

    def _copy_to(self, shadow: int, source: int, size: int, offset: int) -> None:
        self._memory.copy(self._address(shadow) + offset, source, size)

    def _copy_from(self, target: int, shadow: int, size: int, offset: int) -> None:
        self._memory.copy(target, self._address(shadow) + offset, size)


@lru_cache(maxsize=16)
def _with_contents(ptx: str, name: str, size: int, data: bytes | None) -> str:
    declaration = rf"(\.(?:global|const)\s+\.align\s+\d+)\s+\.\w+\s+{re.escape(name)}(?![\w$])[^;\n]*;"
    initial = "" if data is None else f" = {{{', '.join(map(str, data))}}}"
    return re.sub(declaration, lambda found: f"{found[1]} .b8 {name}[{size}]{initial};", ptx, count=1)
