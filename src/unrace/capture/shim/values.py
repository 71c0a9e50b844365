"""Decides, for each of torch's operations, whether to compute it.

An operation is skipped, and its result marked unknown, if an input is unknown or if it makes a large float
tensor on the device. Its result's layout then comes from torch's meta kernels.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from unrace.capture.shim import storages
from unrace.capture.shim.storages import LARGE_BYTES, Recipe, map_tensors, size_bytes, state_of, tensors_in

TOO_LARGE = "a tensor too large to compute"
MAX_INTEGER_BYTES = 1 << 30
_MAX_RECIPE_STEPS = 16
_MAX_LAYOUTS = 4096
_Key = torch._C.DispatchKey

_BLANK = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_"}
# Made-up answers say that things agree, so that a program gets past its assertions to its other launches.
_AGREES = {"all", "allclose", "eq", "equal", "le", "lt"}


class Placement(threading.local):
    """Where the call in progress puts new tensors: on the device, on the host, or (None) with its inputs."""

    on_device: bool | None = None


@dataclass(frozen=True)
class _Operation:
    """`written` has the position and name of each argument that it changes."""

    name: str
    written: tuple[tuple[int, str], ...]
    is_view: bool
    is_composite: bool
    reveals_values: bool

    def targets(self, args: Any, kwargs: Any) -> list[Any]:
        given = [args[index] if index < len(args) else kwargs.get(name) for index, name in self.written]
        return list(tensors_in(given))

    def sources(self, args: Any, kwargs: Any) -> list[Any]:
        """The tensors whose contents reach the result."""
        if self.name.endswith("_like") or self.name.startswith("new_"):
            return []
        inputs = {name: value for name, value in kwargs.items() if name != "out"}
        return list(tensors_in((args[1:] if self.name in _OVERWRITES else args, inputs)))


@cache
def _describe(func: Any) -> _Operation:
    arguments = enumerate(func._schema.arguments)
    return _Operation(
        func.overloadpacket.__name__,
        tuple(
            (index, each.name) for index, each in arguments if each.alias_info and each.alias_info.is_write
        ),
        func.is_view or torch.Tag.inplace_view in func.tags or func is torch.ops.aten._unsafe_view.default,
        _has_kernel(func, _Key.CompositeImplicitAutograd) and not _has_kernel(func, _Key.CPU),
        torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags,
    )


def _has_kernel(func: Any, key: Any) -> bool:
    name = func.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


class ValueMode(TorchDispatchMode):
    """`as_program` brings back the device mapping, for the Python code inside a custom operator."""

    def __init__(
        self,
        placement: Placement,
        on_read: Callable[[str], None],
        as_program: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        super().__init__()
        self._placement = placement
        self._on_read = on_read
        self._as_program = as_program
        self._layouts: dict[str, Any] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import Dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types:  # A tensor subclass unwraps itself, and its operations come back here.
            return NotImplemented
        if func.namespace != "aten":
            return self._run_custom(func, args, kwargs)
        operation = _describe(func)
        with torch._C.DisableTorchFunction():
            if operation.is_composite:  # These arrive whole in inference mode.
                with self:
                    return func._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)
            if operation.name == "record_stream":
                return None
            inputs = list(tensors_in((args, kwargs)))
            is_plain = all(tensor.is_cpu and tensor.layout == torch.strided for tensor in inputs)
            if operation.is_view or not is_plain or str(kwargs.get("device") or "cpu") != "cpu":
                return func(*args, **kwargs)
            on_device = self._placement.on_device
            if on_device is None:
                on_device = any(state_of(tensor).on_device for tensor in inputs)
            if operation.written:
                return self._change(func, operation, args, kwargs)
            result = self._make(func, operation, args, kwargs, on_device)
            for tensor in tensors_in(result):
                state = state_of(tensor)
                state.on_device, state.blank = on_device, on_device and operation.name in _BLANK
            return result

    def _run_custom(self, func: Any, args: Any, kwargs: Any) -> Any:
        keys = (_Key.CUDA, _Key.CompositeExplicitAutograd, _Key.CompositeImplicitAutograd)
        key = next((key for key in keys if _has_kernel(func, key)), None)
        with torch._C.DisableTorchFunction():
            states = [state_of(tensor) for tensor in tensors_in((args, kwargs))]
        if key is not None and any(state.on_device for state in states):
            with self, self._as_program():
                return func._op_dk(key, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            return _compute(func, args, kwargs, next(filter(None, (state.unknown for state in states)), None))

    def _make(self, func: Any, operation: _Operation, args: Any, kwargs: Any, on_device: bool) -> Any:
        sources = operation.sources(args, kwargs)
        unknown = _first_unknown(sources)
        layout = self._layout(func, args, kwargs) if unknown or on_device else None
        if layout is None:
            if unknown and operation.reveals_values:
                self._on_read(unknown)
                if operation.name in _AGREES:
                    return True
            return _compute(func, args, kwargs, unknown)
        if unknown or any(map(_is_too_large, tensors_in(layout))):
            return _skip(layout, unknown or TOO_LARGE, agrees=operation.name in _AGREES)
        if operation.name in _BLANK:
            return storages.placeholder(layout)
        if recipe := _recipe(func, args, kwargs, layout):
            result = storages.placeholder(layout)
            state_of(result).recipe = recipe
            return result
        try:
            return _compute(func, args, kwargs, None)
        except NotImplementedError:
            return _skip(layout, f"the result of {operation.name}, which torch cannot compute on a CPU")

    def _change(self, func: Any, operation: _Operation, args: Any, kwargs: Any) -> Any:
        targets = operation.targets(args, kwargs)
        unknown = _first_unknown(operation.sources(args, kwargs))
        unknown = unknown or _first_unknown([target for target in targets if not _is_renewed(target)])
        if not unknown:
            result = _compute(func, args, kwargs, None)
            for target in targets:
                state = state_of(target)
                state.unknown, state.blank = None, False
            return result
        returns = func._schema.returns
        is_in_place = operation.name.endswith("_") and len(returns) <= 1
        layout = None if is_in_place else self._layout(func, args, kwargs)
        if is_in_place:
            result = args[0] if returns else None
        elif layout is not None and len(returns) == len(targets) == 1 and returns[0].alias_info:
            (result,) = targets
            if result.shape != layout.shape:  # An empty `out=` grows to fit.
                result.set_(storages.placeholder(layout))
                state_of(result).on_device = bool(self._placement.on_device)
        else:
            result = _compute(func, args, kwargs, unknown)
        for target in targets:
            state_of(target).forget(unknown)
        return result

    def _layout(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The result as meta tensors, or None if it takes the values to tell."""
        key = repr((func, torch.get_default_dtype(), map_tensors(storages.geometry, (args, kwargs))))
        if key not in self._layouts:
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            self._layouts[key] = _run_on_meta(func, args, kwargs)
        return self._layouts[key]


def _run_on_meta(func: Any, args: Any, kwargs: Any) -> Any:
    def to_meta(tensor: Any) -> Any:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    args, kwargs = map_tensors(to_meta, (args, kwargs))
    if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
        kwargs["device"] = torch.device("meta")
    try:
        layout = func(*args, **kwargs)
    except Exception:  # If the call is wrong, the real kernel says so.
        return None
    made = list(tensors_in(layout))
    return layout if made and all(tensor.layout == torch.strided for tensor in made) else None


def _compute(func: Any, args: Any, kwargs: Any, unknown: str | None) -> Any:
    for tensor in tensors_in((args, kwargs)):
        storages.materialise(tensor)
    result = func(*args, **kwargs)
    if unknown:
        for tensor in tensors_in(result):
            state_of(tensor).forget(unknown)
    return result


def _skip(layout: Any, origin: str, *, agrees: bool = False) -> Any:
    result = map_tensors(storages.placeholder, layout)
    for tensor in tensors_in(result):
        if agrees and tensor.numel() == 1:
            tensor.fill_(True)
        state_of(tensor).forget(origin)
    return result


def _recipe(func: Any, args: Any, kwargs: Any, layout: Any) -> Recipe | None:
    """Large index tensors often only meet unknown ones, so those made from constants wait until needed."""
    if not isinstance(layout, torch.Tensor) or size_bytes(layout) <= LARGE_BYTES:
        return None
    recipes = [state_of(tensor).recipe for tensor in tensors_in((args, kwargs))]
    steps = 1 + sum(recipe.steps if recipe else _MAX_RECIPE_STEPS for recipe in recipes)
    if steps > _MAX_RECIPE_STEPS or torch.Tag.nondeterministic_seeded in func.tags:
        return None
    # Inputs are computed afresh, because the program may change the tensors that now hold them.
    shapes = [storages.geometry(tensor) for tensor in tensors_in((args, kwargs))]

    def compute() -> Any:
        inputs = (
            storages.view(recipe.compute().untyped_storage(), *shape)
            for recipe, shape in zip(filter(None, recipes), shapes, strict=True)
        )
        fresh_args, fresh_kwargs = map_tensors(lambda _: next(inputs), (args, kwargs))
        return storages.placeholder(layout).copy_(func(*fresh_args, **fresh_kwargs))

    return Recipe(compute, steps)


def _first_unknown(tensors: list[Any]) -> str | None:
    return next(filter(None, (state_of(tensor).unknown for tensor in tensors)), None)


def _is_too_large(tensor: Any) -> bool:
    is_float = tensor.dtype.is_floating_point or tensor.dtype.is_complex
    return size_bytes(tensor) > (LARGE_BYTES if is_float else MAX_INTEGER_BYTES)


def _is_renewed(target: Any) -> bool:
    """Whether writing all of `target` leaves nothing unknown in its allocation."""
    is_whole = target.is_contiguous() and target.numel() * target.element_size() == size_bytes(target)
    return is_whole and not _is_too_large(target)
