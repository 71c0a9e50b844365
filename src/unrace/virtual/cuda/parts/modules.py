"""The code that a program loads or registers: its kernels and its variables.

The runtime's handles are addresses in the program: a kernel's is its host stub, and a variable's its shadow.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

from unrace.binaries import ptxas
from unrace.executor import module_variables
from unrace.isa.ptx.parser import parse
from unrace.isa.ptx.syntax import Function
from unrace.model.errors import ToolError
from unrace.sources.cuda.arguments import holds_integers
from unrace.sources.cuda.images import Code, image_at, ptx_name
from unrace.virtual.cuda.calls import Int, Refusal, Status, answers, require
from unrace.virtual.cuda.parts.allocations import HostBlock
from unrace.virtual.cuda.state import Part, State
from unrace.virtual.memory import Block, Place

_DECLARATION = re.compile(r"\.extern\s+\.func\s+cudaGraphSetConditional\s*\([^)]*\)\s*;")
_DEFINITION = (
    ".func cudaGraphSetConditional(.param .b64 handle, .param .b32 value) { .reg .b64 %at; .reg .b32 %is; "
    "ld.param.b64 %at, [handle]; ld.param.b32 %is, [value]; st.relaxed.gpu.global.b32 [%at], %is; ret; }"
)


class Module:
    """Its image is read only when it is needed: a large library registers hundreds."""

    def __init__(self, state: State, read_code: Callable[[], Code]) -> None:
        self._state, self._read_code = state, read_code
        self._variables: dict[str, dict[str, Block]] = {}
        self.kernels: dict[str, int] = {}

    @cached_property
    def code(self) -> Code:
        return self._read_code()

    def variables(self, ptx: str) -> dict[str, Block]:
        if ptx not in self._variables:
            arrays = module_variables(ptx, ptx_name(ptx))
            self._variables[ptx] = {
                name: Block(len(each), contents=each) for name, each in arrays.items() if len(each)
            }
            for block in self._variables[ptx].values():
                self._state.gpu.memory.add(block)
        return self._variables[ptx]

    def holding(self, variable: str) -> dict[str, Block]:
        """The variables of the piece of PTX that has this one."""
        texts = (_with_conditions(ptx) for ptx in self.code.texts(self._state.card.arch) if variable in ptx)
        for variables in map(self.variables, texts):
            if variable in variables:
                return variables
        raise Refusal(Status.NOT_FOUND)


@dataclass(eq=False)
class Kernel:
    """`settings` are by CUfunction_attribute."""

    module: Module
    read_name: Callable[[], str]
    arch: str
    settings: dict[int, int] = field(default_factory=dict)

    @cached_property
    def name(self) -> str:
        return self.read_name()

    @cached_property
    def ptx(self) -> str | None:
        ptx = self.module.code.ptx_of(self.name, None, self.arch)
        return ptx and _with_conditions(ptx)

    @cached_property
    def function(self) -> Function | None:
        return parse(self.ptx, ptx_name(self.ptx)).functions[self.name] if self.ptx else None

    @cached_property
    def registers(self) -> int | None:
        with suppress(ToolError):
            return ptxas.registers_of(self.ptx, self.name, self.arch) if self.ptx else None
        return None

    @property
    def static_smem_bytes(self) -> int:
        return self.function.static_shared_bytes if self.function else 0

    def ptx_to_check(self) -> str:
        """With the initial value of each variable that has been written replaced by its present one."""
        ptx = self.ptx or ""
        for name, block in self.module.variables(ptx).items():
            if not block.is_blank:
                data = block.known_contents()
                ptx = _with_contents(
                    ptx, name, block.size_bytes, data if data and holds_integers(data) else None
                )
        return ptx


class Modules(Part):
    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._shadows: dict[int, tuple[Module, int]] = {}

    @answers("__cudaRegisterFatBinary")
    def register_module(self, wrapper: int) -> int:
        return self._state.handle(Module(self._state, lambda: Code(image_at(wrapper, self._program.read))))

    @answers("__cudaRegisterFunction")
    def register_kernel(self, module: int, stub: int, _function: int, name: int) -> None:
        owner = self._state.find(module, Module)
        self._state.objects[stub] = Kernel(owner, lambda: self._program.string(name), self._card.arch)

    @answers("__cudaRegisterVar")
    def register_variable(self, module: int, shadow: int, _address: int, name: int) -> None:
        self._shadows[shadow] = self._state.find(module, Module), name

    @answers("__cudaRegisterManagedVar")
    def register_managed(self, module: int, pointer: int, _address: int, name: int) -> None:
        variables = self._state.find(module, Module).holding(label := self._program.string(name))
        contents = variables[label].contents()
        self._program.store("Q", pointer, address := self._program.map(len(contents)))
        self._program.write(address, contents.tobytes())
        variables[label] = HostBlock(self._state, address, len(contents), Place.MANAGED, contents)
        self._gpu.memory.add(variables[label])

    @answers("__cudaRegisterFatBinaryEnd __cudaUnregisterFatBinary __cudaRegisterHostVar cuModuleUnload")
    @answers("cuLibraryUnload")
    @answers("cuLinkDestroy")
    def change_nothing(self) -> None:
        """Code is kept, since a graph may still hold its kernels."""

    @answers("__cudaInitModule")
    def initialise(self) -> int:
        return 1

    @answers("cuModuleLoadData cuModuleLoadDataEx cuModuleLoadFatBinary cuLibraryLoadData")
    @answers("cudaLibraryLoadData")
    def load(self, result: int, image: int) -> None:
        self._add(result, Code(image_at(image, self._program.read)))

    @answers("cuModuleLoad cuLibraryLoadFromFile cudaLibraryLoadFromFile")
    def load_file(self, result: int, name: int) -> None:
        require((path := Path(self._program.string(name))).is_file(), Status.FILE_NOT_FOUND)
        self._add(result, Code.from_file(path))

    @answers("cuLinkCreate")
    def start_link(self, _count: int, _options: int, _values: int, result: int) -> None:
        self._state.handle([], result)

    @answers("cuLinkAddData")
    def link_data(self, link: int, _kind: int, data: int, size: int) -> None:
        self._state.find(link, list).append(self._program.read(data, size))

    @answers("cuLinkAddFile")
    def link_file(self, link: int, _kind: int, name: int) -> None:
        require((path := Path(self._program.string(name))).is_file(), Status.FILE_NOT_FOUND)
        self._state.find(link, list).append(path.read_bytes())

    @answers("cuLinkComplete")
    def finish_link(self, link: int, image: int, size: int) -> None:
        """The result is the input, so that its PTX is kept."""
        if len(inputs := self._state.find(link, list)) != 1:
            raise NotImplementedError("only one input can be linked")
        self._program.store("Q", image, address := self._program.map(len(inputs[0]) + 1))
        self._program.store("Q", size, len(inputs[0]))
        self._program.write(address, inputs[0])

    @answers("cuModuleGetFunction cuLibraryGetKernel cudaLibraryGetKernel")
    def kernel(self, result: int, module: int, name: int) -> None:
        self._program.store(
            "Q", result, self._kernel(self._state.find(module, Module), self._program.string(name))
        )

    @answers("cuLibraryGetKernelCount cuModuleGetFunctionCount")
    def count_kernels(self, result: int, module: int) -> None:
        self._program.store("I", result, len(self._state.find(module, Module).code.kernels(self._card.arch)))

    @answers("cuLibraryEnumerateKernels cuModuleEnumerateFunctions")
    def list_kernels(self, result: int, room: Int, module: int) -> None:
        names = (owner := self._state.find(module, Module)).code.kernels(self._card.arch)[:room]
        self._program.store(f"{len(names)}Q", result, *(self._kernel(owner, name) for name in names))

    @answers("__cudaGetKernel cudaGetKernel cudaGetFuncBySymbol cuKernelGetFunction cuLibraryGetModule")
    def same_handle(self, result: int, handle: int) -> None:
        require(handle in self._state.objects, Status.INVALID_HANDLE)
        self._program.store("Q", result, handle)

    @answers("cuFuncGetName cuKernelGetName cudaFuncGetName")
    def kernel_name(self, result: int, handle: int) -> None:
        self._program.store("Q", result, self._program.text(self._state.find(handle, Kernel).name))

    @answers("cuModuleGetGlobal cuLibraryGetGlobal")
    def global_variable(self, address: int, size: int, module: int, name: int) -> None:
        block = self._state.find(module, Module).holding(label := self._program.string(name))[label]
        self._program.store("Q", address, block.address)
        self._program.store("Q", size, block.size_bytes)

    @answers("cudaGetSymbolAddress", field="address")
    @answers("cudaGetSymbolSize", field="size_bytes")
    def symbol(self, result: int, shadow: int, *, field: str) -> None:
        self._program.store("Q", result, getattr(self.variable(shadow), field))

    def variable(self, shadow: int) -> Block:
        require(shadow in self._shadows, Status.INVALID_SYMBOL)
        module, name = self._shadows[shadow]
        return module.holding(label := self._program.string(name))[label]

    def _add(self, result: int, code: Code) -> None:
        self._state.handle(Module(self._state, lambda: code), result)

    def _kernel(self, module: Module, name: str) -> int:
        """Any name will do in an image with no PTX, whose launch is what gets reported."""
        known = module.code.kernels(self._card.arch)
        require(name in known or not known, Status.NOT_FOUND)
        if name not in module.kernels:
            module.kernels[name] = self._state.handle(Kernel(module, lambda: name, self._card.arch))
        return module.kernels[name]


@lru_cache(maxsize=16)
def _with_contents(ptx: str, name: str, size: int, data: bytes | None) -> str:
    declaration = rf"(\.(?:global|const)\b[^;\n]*?\.align\s+\d+)\s+\.\w+\s+{re.escape(name)}(?![\w$])[^;\n]*;"
    initial = "" if data is None else f" = {{{', '.join(map(str, data))}}}"
    return re.sub(declaration, lambda found: f"{found[1]} .b8 {name}[{size}]{initial};", ptx, count=1)


def _with_conditions(ptx: str) -> str:
    """With the function that a driver links in. A handle is its condition's address. No line moves."""
    return _DECLARATION.sub(lambda found: _DEFINITION + "\n" * found[0].count("\n"), ptx)
