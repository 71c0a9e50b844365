"""Where a tensor argument lies in its allocation, and what a small integer one holds."""

import sys
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from unrace.model.errors import InputError
from unrace.model.launch import Buffer
from unrace.sources.specs import TensorSpec

if TYPE_CHECKING:  # `unrace run` loads this module before the program has had its say on NumPy's threads.
    import numpy as np

MAX_CONTENTS_BYTES = 1 << 20


class ArraySpec(TensorSpec):
    """A NumPy array as it would be on a GPU: the array that it is a view of starts an aligned allocation."""

    def __init__(self, array: "np.ndarray") -> None:
        import numpy as np

        self.root = array
        while isinstance(self.root.base, np.ndarray):
            self.root = self.root.base
        start, end = np.lib.array_utils.byte_bounds(self.root)
        self._size_bytes = end - start
        self.offset_bytes = array.ctypes.data - start
        if any(stride < 0 or stride % array.itemsize for stride in array.strides):
            raise InputError(f"a kernel cannot take an array with strides {array.strides}; pass a copy")
        strides = [stride // array.itemsize for stride in array.strides]
        super().__init__(
            array.shape, array.dtype, strides=strides, offset=self.offset_bytes // array.itemsize
        )

    def ptr_range(self) -> int:
        return self._size_bytes


def adapt(value: Any) -> Any:
    """`value` with NumPy's arrays and scalars turned into what Triton takes."""
    import numpy as np

    if isinstance(value, np.ndarray):
        return ArraySpec(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, tuple) and any(isinstance(item, np.ndarray | np.generic | tuple) for item in value):
        items = map(adapt, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


def unwrap(tensor: Any) -> Any:
    """The tensor inside a `triton.reinterpret`."""
    return tensor.base if type(tensor).__name__ == "TensorWrapper" else tensor


def unobserved() -> AbstractContextManager[Any]:
    """Hides our own look at tensors from torch's function modes."""
    torch = sys.modules.get("torch")
    return torch._C.DisableTorchFunction() if torch else nullcontext()


@dataclass(frozen=True)
class _Place:
    allocation: Hashable
    offset_bytes: int
    size_bytes: int | None
    read: Callable[[], bytes] | None = None


class Buffers:
    """Turns the tensors of one launch into `Buffer`s, so that views of one allocation share its name."""

    def __init__(self, is_known: Callable[[Any], bool]) -> None:
        self._is_known = is_known
        self._names: dict[Hashable, str] = {}
        self.tensors: dict[str, Any] = {}  # one for each buffer, by its name

    def of(self, tensor: Any, name: str) -> Buffer:
        if isinstance(tensor, int):  # a raw address
            return Buffer()
        is_float = any(mark in str(tensor.dtype) for mark in ("float", "fp", "bf"))
        tensor = unwrap(tensor)
        place = _place(tensor)
        is_small = place.size_bytes is not None and place.size_bytes <= MAX_CONTENTS_BYTES
        data = place.read() if place.read and is_small and not is_float and self._is_known(tensor) else None
        name = self._names.setdefault(place.allocation, name)
        self.tensors.setdefault(name, tensor)
        return Buffer(name, place.offset_bytes, place.size_bytes, data, *_view(tensor))


def _view(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """The shape, the strides and the bytes of an element. Triton takes anything with a `data_ptr`."""
    if not all(hasattr(tensor, name) for name in ("shape", "stride", "element_size")):
        return (), (), 0
    return tuple(map(int, tensor.shape)), tuple(map(int, tensor.stride())), tensor.element_size()


def _place(tensor: Any) -> _Place:
    if isinstance(tensor, ArraySpec):
        root = tensor.root
        read = (lambda: root.tobytes(order="A")) if root.flags.forc else None
        return _Place(id(root), tensor.offset_bytes, tensor.ptr_range(), read)
    if isinstance(tensor, TensorSpec):
        return _Place(id(tensor), tensor.data_ptr(), tensor.ptr_range())
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return _Place(id(tensor), 0, None)
    storage = tensor.untyped_storage()

    def read_storage() -> bytes:
        with unobserved(), torch._C._DisableTorchDispatch():
            return (
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cpu().numpy().tobytes()
            )

    offset_bytes = tensor.storage_offset() * tensor.element_size()
    has_memory = storage.device.type != "meta"
    return _Place(storage._cdata, offset_bytes, storage.nbytes(), read_storage if has_memory else None)
