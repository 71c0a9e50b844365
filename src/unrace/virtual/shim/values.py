"""Decides, for each of torch's operations, whether to compute it.

An operation is skipped, and its result marked unknown, if an input is unknown or if it makes a large float
tensor on the device. Its result's layout then comes from torch's meta kernels.
"""

import math
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from unrace.virtual.shim import storages
from unrace.virtual.shim.storages import LARGE_BYTES, map_tensors, size_bytes, state_of, tensors_in

TOO_LARGE = "a tensor too large to compute"
MAX_INTEGER_BYTES = 1 << 30
_MAX_LAYOUTS = 4096
_Key = torch._C.DispatchKey
_PYTHON_KEYS = ("CUDA", "CompositeExplicitAutograd")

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
        on_unseen: Callable[[str, str], None],
        as_program: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        super().__init__()
        self._placement = placement
        self._on_read = on_read
        self._on_unseen = on_unseen
        self._as_program = as_program
        self._layouts: dict[str, Any] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import Dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # A tensor subclass unwraps itself, and its operations come back here.
        if func.namespace != "aten":
            return self._run_custom(func, args, kwargs)
        operation = _describe(func)
        with torch._C.DisableTorchFunction():
            if operation.is_composite:  # These arrive whole in inference mode.
                with self:
                    return func._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)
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
        """An operator written in Python may launch Triton kernels. One in CUDA C++ cannot run at all."""
        with torch._C.DisableTorchFunction():
            inputs = list(tensors_in((args, kwargs)))
            on_device, unknown = any(state_of(each).on_device for each in inputs), _first_unknown(inputs)
        name = func.name().replace("::", "/")
        if on_device and any(f"{name}/{key}" in torch.library._impls for key in _PYTHON_KEYS):
            with self, self._as_program():
                return func.redispatch(torch._C.DispatchKeySet(_Key.CUDA), *args, **kwargs)
        with torch._C.DisableTorchFunction():
            if not on_device or not _has_kernel(func, _Key.CUDA):
                return _compute(func, args, kwargs, unknown)
            self._on_unseen(func.name(), "it is a compiled CUDA operator, captured only on a GPU")
            unknown = f"the output of {func.name()}"
            for target in _describe(func).targets(args, kwargs):
                state_of(target).forget(unknown)
            if not func._schema.returns:
                return None
            layout = self._layout(func, args, kwargs)
            return _compute(func, args, kwargs, unknown) if layout is None else _skip(layout, unknown)

    def _make(self, func: Any, operation: _Operation, args: Any, kwargs: Any, on_device: bool) -> Any:
        unknown = _first_unknown(operation.sources(args, kwargs))
        # Meta kernels are slow, so they are not asked about a result that is plainly small.
        may_be_large = on_device and _most_elements((args, kwargs)) * 8 > LARGE_BYTES
        layout = self._layout(func, args, kwargs) if unknown or may_be_large else None
        if layout is not None:
            if unknown or any(map(_is_too_large, tensors_in(layout))):
                return _skip(layout, unknown or TOO_LARGE, agrees=operation.name in _AGREES)
            if operation.name in _BLANK:
                return storages.placeholder(layout)
            if recipe := storages.recipe_for(func, args, kwargs, layout):
                result = storages.placeholder(layout)
                state_of(result).recipe = recipe
                return result
        elif unknown and operation.reveals_values:
            self._on_read(unknown)
            if operation.name in _AGREES:
                return True
        try:
            result = _compute(func, args, kwargs, unknown)
        except NotImplementedError:
            if not on_device or (layout := self._layout(func, args, kwargs)) is None:
                raise
            return _skip(layout, f"the result of {operation.name}, which torch cannot compute on a CPU")
        if on_device and operation.name in _BLANK:  # What the program leaves unwritten must not vary by run.
            result.untyped_storage().fill_(0)
        return result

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


def _most_elements(value: Any) -> float:
    """A bound on a result's size: the product of the sizes of all tensors and of all other numbers."""
    if isinstance(value, tuple | list | dict):
        return math.prod(map(_most_elements, value.values() if isinstance(value, dict) else value))
    size = value.numel() if isinstance(value, torch.Tensor) else value
    return max(1, abs(size)) if isinstance(size, int | float) else 1


def _first_unknown(tensors: list[Any]) -> str | None:
    return next(filter(None, (state_of(tensor).unknown for tensor in tensors)), None)


def _is_too_large(tensor: Any) -> bool:
    is_float = tensor.dtype.is_floating_point or tensor.dtype.is_complex
    return size_bytes(tensor) > (LARGE_BYTES if is_float else MAX_INTEGER_BYTES)


def _is_renewed(target: Any) -> bool:
    """Whether writing all of `target` leaves nothing unknown in its allocation."""
    is_whole = target.is_contiguous() and target.numel() * target.element_size() == size_bytes(target)
    return is_whole and not _is_too_large(target)
