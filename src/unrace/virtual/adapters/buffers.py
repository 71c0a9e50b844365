"""A launch's buffers, where a pointer may also be a bare address or anything with a `data_ptr`."""

import sys
from collections.abc import Callable
from typing import Any

from unrace.model.launch import Buffer
from unrace.sources.specs import TensorSpec
from unrace.sources.tensors import Buffers, unwrap
from unrace.virtual.memory import Memory


class DeviceBuffers(Buffers):
    """For such a pointer, `tensors` holds the allocation that it leads to."""

    def __init__(self, memory: Memory, is_known: Callable[[Any], bool]) -> None:
        super().__init__(is_known)
        self._memory = memory

    def of(self, tensor: Any, name: str) -> Buffer:
        if isinstance(unwrap(tensor), (TensorSpec, getattr(sys.modules.get("torch"), "Tensor", TensorSpec))):
            return super().of(tensor, name)
        address = tensor if isinstance(tensor, int) else tensor.data_ptr()
        if (allocation := self._memory.at(address)) is None:
            self.tensors[name] = None
            return Buffer(name)
        storage = getattr(allocation, "storage", None)
        name = self._names.setdefault(allocation.address if storage is None else storage._cdata, name)
        self.tensors.setdefault(name, allocation)
        is_index = any(mark in str(getattr(tensor, "dtype", "")) for mark in ("int", "bool"))
        data = allocation.known_contents() if is_index else None
        return Buffer(name, address - allocation.address, allocation.size_bytes, data)
