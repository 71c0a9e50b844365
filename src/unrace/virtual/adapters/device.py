"""The absent GPU as the adapters see it: they launch with the program's tensors."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from unrace.model.launch import Buffer, Launch, Struct
from unrace.model.results import Gap
from unrace.plumbing.cache import Cache
from unrace.sources.tensors import Buffers, unobserved
from unrace.sources.triton.configs import Config
from unrace.streams.clocks import Stream
from unrace.streams.sites import call_site
from unrace.virtual.gpu import Gpu, Start
from unrace.virtual.memory import STAND_IN_ADDRESS, Allocation, Block

if TYPE_CHECKING:
    from unrace.sources.triton.calls import Call
    from unrace.virtual.shim.machine import Machine

_STAND_IN_ADDRESSES = itertools.count(
    STAND_IN_ADDRESS + (1 << 48), 1 << 38
)  # far enough apart for any tensor


class CallObserver(Protocol):
    def called(self, call: "Call") -> None:
        """It is to be checked once it is compiled."""

    def skipped(self, kernel: str, config: Config, reason: str) -> None: ...


class Device:
    def __init__(self, gpu: Gpu, cache: Cache, calls: CallObserver) -> None:
        self.gpu, self.card, self.cache = gpu, gpu.card, cache
        self.calls = calls
        self._machine: Machine | None = None
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()

    @property
    def target(self) -> str:
        """The architecture as compilers spell it: wgmma and tcgen05 need the `a`."""
        return self.card.arch + ("a" if self.card.capability >= (9, 0) else "")

    @contextmanager
    def with_torch(self) -> Iterator[None]:
        from unrace.virtual.shim.machine import Machine

        self._machine = Machine(self.gpu)
        with self._machine.installed():
            yield

    def on_unchecked(self, kernel: str, reason: str) -> None:
        self.gpu.observer.unchecked(kernel, Gap(reason))

    def is_known(self, tensor: Any) -> bool:
        return self._machine is None or self._machine.is_known(tensor)

    def allocations(self, tensors: Mapping[str, Any], stream: Stream) -> dict[str, Allocation | None]:
        def allocation(tensor: Any) -> Allocation | None:
            if isinstance(tensor, Block):
                return tensor
            return self._machine.allocation_of(tensor, stream) if self._machine else None

        return {name: allocation(tensor) for name, tensor in tensors.items()}

    def address_of(self, tensor: Any) -> int:
        """An address for the tensor, aligned as on a GPU. `Pointers` can trace it, and the true one, back."""
        from unrace.virtual.shim.storages import plain_torch

        with plain_torch():
            self._storages.add(storage := tensor.untyped_storage())
            vars(storage)["_unrace_dtype"] = tensor.dtype
            if "_unrace_address" not in vars(storage):
                vars(storage)["_unrace_address"] = next(_STAND_IN_ADDRESSES)
            return vars(storage)["_unrace_address"] + tensor.storage_offset() * tensor.element_size()

    def pointers(self) -> "Pointers":
        return Pointers(list(self._storages), self.is_known)

    def start(self, launch: Launch, tensors: Mapping[str, Any], stream: int | None = None) -> None:
        """`tensors` holds one for each buffer of the launch, by its name."""
        from unrace.sources.cuda.usage import buffers_in, usage_of

        launch = replace(launch, arch=self.card.arch, sm_count=self.card.sm_count)
        usage, queues = usage_of(launch.ptx, launch.kernel or ""), self.gpu.queues
        is_captured, site = queues.stream(stream) in queues.captures, call_site()

        def run(on: Stream) -> None:
            now = self._with_present_contents(launch, tensors) if is_captured else launch
            self.gpu.observer.launched(now)
            buffers = dict.fromkeys(each.name for each in buffers_in(now.args.values())) | self.allocations(
                tensors, on
            )
            self.gpu.run(
                Start(now, buffers, usage.written_buffers(now), usage.writes_indirectly, site=site), on
            )

        queues.submit(queues.stream(stream), run)

    def _with_present_contents(self, launch: Launch, tensors: Mapping[str, Any]) -> Launch:
        with unobserved():
            data = {name: Buffers(self.is_known).of(tensor, name).data for name, tensor in tensors.items()}

        def renewed(argument: Any) -> Any:
            if isinstance(argument, Struct):
                return replace(argument, fields={at: renewed(each) for at, each in argument.fields.items()})
            return (
                replace(argument, data=data.get(argument.name)) if isinstance(argument, Buffer) else argument
            )

        return replace(launch, args={key: renewed(each) for key, each in launch.args.items()})


class Pointers:
    """Turns the addresses of one launch into buffers. `tensors` holds each allocation under its name."""

    def __init__(self, storages: Sequence[Any], is_known: Callable[[Any], bool]) -> None:
        self.tensors: dict[str, Any] = {}
        self._storages = storages
        self._buffers = Buffers(is_known)

    def buffer_at(self, address: int, name: str) -> Buffer | None:
        import torch

        from unrace.virtual.shim.storages import plain_torch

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
