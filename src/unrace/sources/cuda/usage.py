"""What a kernel does with its parameters, judged from its code alone."""

from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from unrace.ir import ops
from unrace.ir.operands import names_in
from unrace.ir.pointers import LOADED, PARAM, Pointers, Root
from unrace.isa.ptx.inlining import inlined
from unrace.isa.ptx.parser import parse
from unrace.model.launch import Argument, Buffer, Launch, Struct, TensorMap
from unrace.sources.cuda.images import ptx_name
from unrace.sources.cuda.tensor_maps import MAP_BYTES, TensorMaps


class Usage:
    def __init__(self, ptx: str, kernel: str) -> None:
        module = parse(ptx, ptx_name(ptx))
        self._program = inlined(module, module.functions[kernel])
        self._pointers = Pointers(self._program)
        self.parameters = self._program.params

    @cached_property
    def loaded_bytes(self) -> dict[str, NDArray[np.bool_]]:
        """For each struct that is only loaded from at constant offsets."""
        pointers = self._pointers
        loaded = {each.name: np.zeros(each.size_bytes, bool) for each in self.parameters if each.is_array}
        for _, store in self._program.find(ops.Store):
            if any(PARAM in pointers.roots(name) for value in store.values for name in names_in(value)):
                return {}
        for _, load in self._program.find(ops.Load):
            if (place := pointers.parameter_place(load.address)) and place[0] in loaded:
                loaded[place[0]][place[1] : place[1] + load.size_bytes] = True
            elif PARAM in (roots := pointers.roots(load.address.base)):
                loaded = {name: mask for name, mask in loaded.items() if (name, 0) not in roots}
        return loaded

    def without_padding(self, parameter: str, data: bytes, maps: TensorMaps) -> bytes:
        """Padding holds whatever was on the stack, which would make every launch a new one."""
        if (loaded := self.loaded_bytes.get(parameter)) is None:
            return data
        kept = loaded.copy()
        for offset in range(0, len(data), 8):
            if maps.find(data[offset : offset + MAP_BYTES]):
                kept[offset : offset + MAP_BYTES] = True
        return (np.frombuffer(data, np.uint8) * kept).tobytes()

    @cached_property
    def written_parameters(self) -> set[int]:
        """The positions of those that can reach the address of a global store, on any path."""
        names = {name for name, _ in self._written_roots}
        return {
            position
            for position, parameter in enumerate(self.parameters)
            if parameter.name in names or self.writes_indirectly
        }

    def written_buffers(self, launch: Launch) -> set[str]:
        """The names of the buffers and the module's variables that the launch may write."""
        given = (launch.args.get(position, 0) for position in self.written_parameters)
        return {buffer.name for buffer in buffers_in(given)} | {name for name, _ in self._written_roots}

    @cached_property
    def writes_indirectly(self) -> bool:
        """Whether it may also write through a pointer that it finds in memory."""
        return LOADED in self._written_roots or bool(self._program.find(ops.Unknown, ops.TensorMapEdit))

    @cached_property
    def variables(self) -> dict[str, str]:
        """The state space of each variable that it names."""
        named = {name for op in self._program.body for name in op.sources}
        return {name: each.space for name, each in self._program.variables.items() if name in named}

    @cached_property
    def signals_host(self) -> bool:
        """Whether it has a fence or an atomic of system scope, or a volatile global store."""
        stores = (self._program.body[at] for at, _, writes in self._pointers.global_accesses if writes)
        return any(
            fence.scope is ops.Scope.SYSTEM for _, fence in self._program.find(ops.MemoryFence)
        ) or any(
            op.order is ops.Order.VOLATILE
            or (op.order is not ops.Order.WEAK and op.scope is ops.Scope.SYSTEM)
            for op in stores
            if isinstance(op, ops.MemoryOp)
        )

    @cached_property
    def _written_roots(self) -> set[Root]:
        stores = (address for _, address, writes in self._pointers.global_accesses if writes)
        return {root for address in stores for root in self._pointers.roots(address.base) or {LOADED}}


def buffers_in(arguments: Iterable[Argument]) -> Iterator[Buffer]:
    for argument in arguments:
        if isinstance(argument, Struct):
            yield from buffers_in(argument.fields.values())
        elif isinstance(argument, Buffer | TensorMap):
            yield argument if isinstance(argument, Buffer) else argument.buffer


@lru_cache(maxsize=256)
def usage_of(ptx: str, kernel: str) -> Usage:
    return Usage(ptx, kernel)
