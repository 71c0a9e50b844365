"""The absent GPU that the adapters launch on. Its memory is that of the program's CPU tensors."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from unrace.isa.ptx.syntax import Function
from unrace.model.cards import Card
from unrace.model.launch import Argument, Buffer, Launch, Struct, TensorMap
from unrace.plumbing.cache import Cache
from unrace.sources.cuda.arguments import STAND_IN_ADDRESS
from unrace.sources.cuda.usage import usage_of
from unrace.sources.tensors import Buffers
from unrace.sources.triton.listening import Listener

_STAND_IN_ADDRESSES = itertools.count(STAND_IN_ADDRESS, 1 << 38)  # far enough apart for any tensor


@dataclass
class Device:
    """`on_unchecked` hears of a kernel that yields no launch, and why."""

    card: Card
    cache: Cache
    listener: Listener
    on_launch: Callable[[Launch], None]
    on_unchecked: Callable[[str, str], None]
    _storages: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)

    @property
    def target(self) -> str:
        """The architecture as compilers spell it: wgmma and tcgen05 need the `a`."""
        return self.card.arch + ("a" if self.card.capability >= (9, 0) else "")

    def address_of(self, tensor: Any) -> int:
        """An address for the tensor, aligned as on a GPU. `Pointers` can trace it, and the true one, back."""
        with plain_torch():
            self._storages.add(storage := tensor.untyped_storage())
            vars(storage)["_unrace_dtype"] = tensor.dtype
            if "_unrace_address" not in vars(storage):
                vars(storage)["_unrace_address"] = next(_STAND_IN_ADDRESSES)
            return vars(storage)["_unrace_address"] + tensor.storage_offset() * tensor.element_size()

    def pointers(self) -> "Pointers":
        return Pointers(list(self._storages), self.listener.is_known)

    def launch(self, launch: Launch, kernel: Function, pointers: "Pointers") -> None:
        self.on_launch(replace(launch, arch=self.card.arch, sm_count=self.card.sm_count))
        written = (launch.args[position] for position in usage_of(launch.ptx, kernel.name).written_parameters)
        names = {buffer.name for argument in written for buffer in _buffers_in(argument)}
        tensors = [tensor for name, tensor in pointers.tensors.items() if name in names]
        self.listener.wrote(kernel.name, tensors, indirect=False)


class Pointers:
    """Turns the addresses of one launch into buffers. `tensors` holds each allocation under its name."""

    def __init__(self, storages: Sequence[Any], is_known: Callable[[Any], bool]) -> None:
        self.tensors: dict[str, Any] = {}
        self._storages = storages
        self._buffers = Buffers(is_known)

    def buffer_at(self, address: int, name: str) -> Buffer | None:
        import torch

        with plain_torch():
            for storage in self._storages:
                start = vars(storage)["_unrace_address"]
                offset = address - (start if address >= start else storage.data_ptr())
                if 0 <= offset < storage.nbytes():
                    whole = torch.empty(0, dtype=vars(storage)["_unrace_dtype"], device="cpu").set_(storage)
                    buffer = self._buffers.of(whole, name)
                    self.tensors[buffer.name] = whole
                    return replace(buffer, offset=offset)
        return None


def plain_torch() -> ExitStack:
    """Tensors as they really are, whatever a shim tells the program."""
    import torch

    stack = ExitStack()
    stack.enter_context(torch._C.DisableTorchFunction())
    stack.enter_context(torch._C._DisableTorchDispatch())
    return stack


def _buffers_in(argument: Argument) -> list[Buffer]:
    if isinstance(argument, Struct):
        return [buffer for member in argument.fields.values() for buffer in _buffers_in(member)]
    if isinstance(argument, TensorMap):
        return [argument.buffer]
    return [argument] if isinstance(argument, Buffer) else []
