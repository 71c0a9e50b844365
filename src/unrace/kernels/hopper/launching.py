"""Start planned kernel calls on torch's current stream, or describe them to a checker."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import byref, c_uint64, c_void_p
from functools import partial
from threading import Lock
from typing import Any

import torch

from unrace.kernels.hook import Diversion, current_diversion
from unrace.kernels.hopper import driver
from unrace.kernels.hopper.build import ARCH, ptx_of
from unrace.kernels.hopper.parameters import KernelCall, Pointer, Tiles, pack
from unrace.model.launch import Buffer, Launch, Struct, TensorMap
from unrace.sources.tensors import Buffers

Start = Callable[..., None]
_MAP_ALIGNMENT = 128
_MAX_CHECKED = 256


def starter(calls: Sequence[KernelCall], device: torch.device, check: Start | None = None) -> Start:
    """A function of the tensors that `calls` number. `check` sees them whenever they are in new places."""
    if diversion := current_diversion():
        return partial(_divert, diversion, calls)
    return _Launcher(calls, device.index, check).start


class _Launcher:
    """Holds the calls' parameters ready for the driver, and rewrites only the addresses that change."""

    def __init__(self, calls: Sequence[KernelCall], device_index: int, check: Start | None) -> None:
        self._calls, self._device_index, self._check = calls, device_index, check
        self._library, self._context = driver.library(), driver.primary_context(device_index).value
        self._current, self._address = c_void_p(), c_void_p()
        self._current_reference = byref(self._current)
        self._lock = Lock()  # The driver reads the parameters with the interpreter's lock released.
        self._addresses: list[int] = []
        self._checked: set[tuple[int, ...]] = set()
        self._memory: list[Any] = []
        self._pointers: list[tuple[int, int, c_uint64]] = []
        self._maps: list[tuple[int, int, c_void_p]] = []
        self._launches: list[tuple[driver.LaunchConfig, tuple[Any, ...]]] = []

    def start(self, *tensors: torch.Tensor | None) -> None:
        addresses = [0 if each is None else each.data_ptr() for each in tensors]
        with self._lock:
            self._library.cuCtxGetCurrent(self._current_reference)
            if is_foreign := self._current.value != self._context:
                driver.call("cuCtxPushCurrent_v2", c_void_p(self._context))
            try:
                if addresses != self._addresses:
                    if self._check and (places := tuple(addresses)) not in self._checked:
                        self._check(*tensors)
                        self._remember_checked(places)
                    self._move(addresses) if self._addresses else self._prepare(addresses)
                    self._addresses = addresses
                stream = torch._C._cuda_getCurrentRawStream(self._device_index)
                for config, arguments in self._launches:
                    config.stream = stream
                    if status := self._library.cuLaunchKernelEx(*arguments):
                        raise driver.failure("cuLaunchKernelEx", status)
            finally:
                if is_foreign:
                    driver.query("cuCtxPopCurrent_v2")

    def _remember_checked(self, places: tuple[int, ...]) -> None:
        """Torch's allocator hands a model the same addresses step after step."""
        if len(self._checked) >= _MAX_CHECKED:
            self._checked.clear()
        self._checked.add(places)

    def _move(self, addresses: list[int]) -> None:
        before, self._addresses = self._addresses, []  # If this is interrupted, the next call starts afresh.
        for tensor, offset, pointer in self._pointers:
            pointer.value = addresses[tensor] + offset
        for tensor, offset, tensor_map in self._maps:
            if addresses[tensor] != before[tensor]:
                self._address.value = addresses[tensor] + offset
                if status := self._library.cuTensorMapReplaceAddress(tensor_map, self._address):
                    raise driver.failure("cuTensorMapReplaceAddress", status)

    def _prepare(self, addresses: list[int]) -> None:
        self._memory, self._pointers, self._maps, self._launches = [], [], [], []
        for call in self._calls:
            starts = [self._place(*pack(fields), addresses) for fields in call.parameters.values()]
            config, function = driver.launch_config(call), driver.function(call.variant, self._device_index)
            self._launches.append(
                (config, (byref(config), function, (c_void_p * len(starts))(*starts), None))
            )

    def _place(self, data: bytes, blanks: dict[int, Pointer | Tiles], addresses: list[int]) -> int:
        """The address of a lasting copy of one parameter, with its blanks filled in."""
        self._memory.append(room := ctypes.create_string_buffer(len(data) + _MAP_ALIGNMENT))
        start = ctypes.addressof(room) + -ctypes.addressof(room) % _MAP_ALIGNMENT
        ctypes.memmove(start, data, len(data))
        for at, field in blanks.items():
            tensor, offset = field.start if isinstance(field, Tiles) else field
            if isinstance(field, Tiles):
                self._maps.append((tensor, offset, tensor_map := c_void_p(start + at)))
                driver.encode(tensor_map, field, addresses[tensor] + offset)
            else:
                self._pointers.append((tensor, offset, pointer := c_uint64.from_address(start + at)))
                pointer.value = addresses[tensor] + offset
        return start


def _divert(diversion: Diversion, calls: Sequence[KernelCall], *tensors: torch.Tensor | None) -> None:
    for call in calls:
        buffers = Buffers(diversion.is_known)
        diversion.on_launch(_described(call, tensors, buffers, diversion.sm_count), buffers.tensors)


def _described(
    call: KernelCall, tensors: Sequence[torch.Tensor | None], buffers: Buffers, sm_count: int
) -> Launch:
    def describe(field: Pointer | Tiles, name: str) -> Buffer | TensorMap:
        pointer = field.start if isinstance(field, Tiles) else field
        buffer = buffers.of(tensors[pointer.tensor], name)
        if pointer.offset_bytes:
            buffer = Buffer(buffer.name, buffer.offset + pointer.offset_bytes, buffer.size_bytes)
        if isinstance(field, Pointer):
            return buffer
        bits = 8 * field.element_bytes
        return TensorMap(
            bits, field.box, field.swizzle_bytes, field.shape, field.strides_bytes, buffer=buffer
        )

    structs = []
    for name, fields in call.parameters.items():
        data, blanks = pack(fields)
        structs.append(Struct(data, {at: describe(field, f"{name}+{at}") for at, field in blanks.items()}))
    return Launch(
        ptx=ptx_of(call.variant),
        kernel=call.variant.name,
        arch=ARCH,
        grid=call.grid,
        block=(call.threads, 1, 1),
        cluster=call.cluster,
        smem=call.shared_bytes,
        args=dict(enumerate(structs)),
        arg_names=tuple(call.parameters),
        sm_count=sm_count,
        dependent_launch=call.is_dependent,
        config=dict(call.variant.macros),
        ptx_name=f"{call.variant.name}.ptx",
    )
