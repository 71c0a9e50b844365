"""What the shim knows about each allocation. Every tensor really lives on the CPU."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from unrace.sources.tensors import MAX_CONTENTS_BYTES
from unrace.streams.timeline import History
from unrace.streams.torch_operators import tensors_in
from unrace.virtual.memory import Place, host_bytes, pages
from unrace.virtual.shim.allocator import Block

CUDA = torch.device("cuda", 0)
LARGE_BYTES = 4 << 20
_MAX_RECIPE_STEPS = 16


@dataclass(frozen=True)
class Recipe:
    """How to compute a large integer tensor if it is ever needed. `steps` counts the operations."""

    compute: Callable[[], Any]
    steps: int


@dataclass
class State:
    """`unknown` names what was not computed, if the contents hang on that. `blank` is never written."""

    on_device: bool = False
    is_pinned: bool = False
    unknown: str | None = None
    blank: bool = False
    recipe: Recipe | None = None
    block: Block | None = None

    def was_written(self, unknown: str | None) -> None:
        self.unknown, self.blank, self.recipe = unknown, False, None


@dataclass(frozen=True, repr=False)  # A storage spells out every byte.
class TensorMemory:
    """A storage, as an allocation of the absent GPU. Its device address is its address on the host."""

    storage: Any
    history: History

    @property
    def place(self) -> Place:
        state = storage_state(self.storage)
        return Place.DEVICE if state.on_device else Place.PINNED if state.is_pinned else Place.PAGEABLE

    @property
    def address(self) -> int:
        return self.storage.data_ptr()

    @property
    def size_bytes(self) -> int:
        return self.storage.nbytes()

    @property
    def uncomputed(self) -> str | None:
        return storage_state(self.storage).unknown

    def contents(self) -> NDArray[np.uint8]:
        _materialise(self.storage)
        return host_bytes(self.address, self.size_bytes)

    def known_contents(self) -> bytes | None:
        is_known = not self.uncomputed and not storage_state(self.storage).blank
        return self.contents().tobytes() if is_known and self.size_bytes <= MAX_CONTENTS_BYTES else None

    def was_written(self, uncomputed: str | None, *, is_whole: bool = False) -> None:
        storage_state(self.storage).was_written(uncomputed if is_whole else uncomputed or self.uncomputed)


def plain_torch() -> ExitStack:
    """Tensors as they really are, whatever a shim tells the program."""
    stack = ExitStack()
    stack.enter_context(torch._C.DisableTorchFunction())
    stack.enter_context(torch._C._DisableTorchDispatch())
    return stack


def state_of(tensor: Any) -> State:
    """Call with torch functions disabled. Views share a state, since they share a storage."""
    return storage_state(tensor.untyped_storage()) if torch._C._has_storage(tensor) else State()


def storage_state(storage: Any) -> State:
    attributes = vars(storage)
    return attributes.get("_unrace") or attributes.setdefault("_unrace", State())


def map_tensors(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map_tensors(change, item) for item in value)
    return value


def size_bytes(tensor: Any) -> int:
    return tensor.untyped_storage().nbytes()


def geometry(tensor: Any) -> tuple[Any, ...]:
    return tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def view(storage: Any, dtype: Any, offset: int, shape: Any, strides: Any) -> Any:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def placeholder(like: Any) -> Any:
    """Zeros laid out as the meta tensor `like`. Large ones are pages that take no memory until written."""
    size = size_bytes(like)
    if size > LARGE_BYTES:
        memory = torch.frombuffer(pages(size), dtype=torch.uint8)
    else:
        memory = torch.zeros(size, dtype=torch.uint8, device="cpu")
    return view(memory.untyped_storage(), *geometry(like))


def recipe_for(func: Any, args: Any, kwargs: Any, layout: Any) -> Recipe | None:
    """Large index tensors often only meet unknown ones, so those made from constants wait until needed."""
    if not isinstance(layout, torch.Tensor) or size_bytes(layout) <= LARGE_BYTES:
        return None
    recipes = [state_of(tensor).recipe for tensor in tensors_in((args, kwargs))]
    steps = 1 + sum(recipe.steps if recipe else _MAX_RECIPE_STEPS for recipe in recipes)
    if steps > _MAX_RECIPE_STEPS or torch.Tag.nondeterministic_seeded in func.tags:
        return None
    # Inputs are computed afresh, because the program may change the tensors that now hold them.
    shapes = [geometry(tensor) for tensor in tensors_in((args, kwargs))]

    def compute() -> Any:
        inputs = (
            view(recipe.compute().untyped_storage(), *shape)
            for recipe, shape in zip(filter(None, recipes), shapes, strict=True)
        )
        fresh_args, fresh_kwargs = map_tensors(lambda _: next(inputs), (args, kwargs))
        return placeholder(layout).copy_(func(*fresh_args, **fresh_kwargs))

    return Recipe(compute, steps)


def materialise(tensor: Any) -> None:
    if torch._C._has_storage(tensor):
        _materialise(tensor.untyped_storage())


def _materialise(storage: Any) -> None:
    state = storage_state(storage)
    if state.recipe:
        recipe, state.recipe = state.recipe, None
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            storage.copy_(recipe.compute().untyped_storage())
