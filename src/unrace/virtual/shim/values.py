"""Computes torch's operators on the CPU, or marks their results as not computed.

An operator is skipped if an input was not computed, or if it is too large. Its result's layout then comes
from torch's meta kernels.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from unrace.streams.torch_operators import Operator, tensors_in
from unrace.virtual.gpu import RAISE_LIMIT, Gpu
from unrace.virtual.shim import storages
from unrace.virtual.shim.storages import LARGE_BYTES, map_tensors, size_bytes, state_of

TOO_LARGE = f"a tensor that is too large to compute on the CPU ({RAISE_LIMIT})"
_MAX_INTEGER_BYTES = 1 << 30
# For each second of the limit: generous, since a program makes many tensors for each launch.
_BYTES_PER_SECOND, _PRODUCTS_PER_SECOND = 4 << 20, 1 << 32
_MAX_LAYOUTS = 4096
_ZEROS = {"zeros", "zeros_like", "new_zeros"}
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
# A GPU sums these in float32, and most CPUs are slow at them in anything narrower.
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "convolution", "convolution_backward"}


class Values:
    def __init__(self, gpu: Gpu) -> None:
        self._on_read: Callable[[str], None] = gpu.read
        self._max_float_bytes = max(LARGE_BYTES, gpu.limit_seconds * _BYTES_PER_SECOND)
        self._max_products = max(1, gpu.limit_seconds) * _PRODUCTS_PER_SECOND
        self._layouts: dict[str, Any] = {}

    def make(self, func: Any, operator: Operator, args: Any, kwargs: Any, on_device: bool) -> Any:
        sources = operator.sources(args, kwargs)
        unknown = first_unknown(sources)
        # Meta kernels are slow, so they are not asked about a result that is plainly small.
        may_be_large = on_device and _most_elements((args, kwargs)) * 8 > LARGE_BYTES
        layout = self.layout(func, args, kwargs) if unknown or may_be_large else None
        if layout is not None:
            if not unknown and (operator.is_blank or operator.name in _ZEROS):
                return storages.placeholder(layout)
            if unknown or self._is_too_large(operator, sources, list(tensors_in(layout))):
                return skip(layout, unknown or TOO_LARGE)
            if recipe := storages.recipe_for(func, args, kwargs, layout):
                result = storages.placeholder(layout)
                state_of(result).recipe = recipe
                return result
        elif unknown and operator.reveals_values:
            self._on_read(unknown)
        try:
            result = (_as_on_card if on_device else compute)(func, args, kwargs, unknown)
        except NotImplementedError:
            if not on_device or (layout := self.layout(func, args, kwargs)) is None:
                raise
            return skip(layout, f"the result of {operator.name}, which torch cannot compute on a CPU")
        if on_device and operator.is_blank:  # What the program leaves unwritten must not vary by run.
            result.untyped_storage().fill_(0)
        return result

    def change(self, func: Any, operator: Operator, args: Any, kwargs: Any, on_device: bool) -> Any:
        targets, sources = operator.targets(args, kwargs), operator.sources(args, kwargs)
        unknown = first_unknown(sources) or first_unknown([each for each in targets if not _is_whole(each)])
        if not unknown and on_device and self._is_too_large(operator, sources, targets):
            if operator.name == "zero_" and state_of(targets[0]).blank:
                return args[0]
            unknown = TOO_LARGE
        if unknown:
            result = self._skip_change(func, operator, args, kwargs, unknown)
        elif (
            on_device and func._overloadname == "dtype_out" and operator.name in _PRODUCTS
        ):  # a product that only a GPU has
            options = {name: value for name, value in kwargs.items() if name != "out"}
            result = targets[0].copy_(_as_on_card(func.overloadpacket.dtype, args, options, None))
        else:
            result = compute(func, args, kwargs)
        for target in targets:
            state_of(target).was_written(unknown)
        return result

    def pretend_change(self, func: Any, operator: Operator, args: Any, kwargs: Any) -> Any:
        """What the call returns, with nothing changed."""
        returns, targets = func._schema.returns, operator.targets(args, kwargs)
        if all(each.alias_info for each in returns):
            return tuple(targets[: len(returns)]) if len(returns) > 1 else targets[0] if returns else None
        return compute(func, *map_tensors(torch.clone, (args, kwargs)))

    def layout(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The result as meta tensors, or None if it takes the values to tell."""
        key = repr((func, torch.get_default_dtype(), map_tensors(storages.geometry, (args, kwargs))))
        if key not in self._layouts:
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            self._layouts[key] = _run_on_meta(func, args, kwargs)
        return self._layouts[key]

    def _skip_change(self, func: Any, operator: Operator, args: Any, kwargs: Any, unknown: str) -> Any:
        returns, targets = func._schema.returns, operator.targets(args, kwargs)
        if operator.name.endswith("_") and len(returns) <= 1:
            return args[0] if returns else None
        layout = self.layout(func, args, kwargs)
        if layout is None or not (len(returns) == len(targets) == 1 and returns[0].alias_info):
            return compute(func, args, kwargs, unknown)
        (result,) = targets
        if result.shape != layout.shape:  # An empty `out=` grows to fit.
            on_device = state_of(result).on_device
            result.set_(storages.placeholder(layout))
            state_of(result).on_device = on_device
        return result

    def _is_too_large(self, operator: Operator, sources: list[Any], results: list[Any]) -> bool:
        if operator.name in _PRODUCTS and results[0].numel() * sources[-1].shape[-2:][0] > self._max_products:
            return True
        touched = sources[1:] + results * (not operator.written) if operator.is_indexed else sources + results
        return any(map(self._has_too_many_bytes, touched))

    def _has_too_many_bytes(self, tensor: Any) -> bool:
        is_float = tensor.dtype.is_floating_point or tensor.dtype.is_complex
        limit = self._max_float_bytes if is_float else max(self._max_float_bytes, _MAX_INTEGER_BYTES)
        return min(tensor.numel() * tensor.element_size(), size_bytes(tensor)) > limit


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


def compute(func: Any, args: Any, kwargs: Any, unknown: str | None = None) -> Any:
    for tensor in tensors_in((args, kwargs)):
        storages.materialise(tensor)
    result = func(*args, **kwargs)
    for tensor in tensors_in(result) if unknown else ():
        state_of(tensor).was_written(unknown)
    return result


def _as_on_card(func: Any, args: Any, kwargs: Any, unknown: str | None) -> Any:
    """A product of 16-bit floats goes through float32, as does whatever the CPU lacks for them."""
    kinds = {tensor.dtype for tensor in tensors_in(args) if tensor.is_floating_point() or tensor.is_complex()}
    narrow = kinds.pop() if len(kinds) == 1 and kinds <= _WIDER.keys() else None
    if (
        func._overloadname == "dtype" and func.overloadpacket.__name__ in _PRODUCTS
    ):  # the form with `out_dtype`
        func, (*args, narrow) = func.overloadpacket.default, args
    elif narrow is None or func.overloadpacket.__name__ not in _PRODUCTS:
        try:
            return compute(func, args, kwargs, unknown)
        except NotImplementedError:
            if narrow is None:
                raise

    def cast(types: dict[Any, Any]) -> Callable[[Any], Any]:
        return lambda tensor: tensor.to(types.get(tensor.dtype, tensor.dtype))

    for tensor in tensors_in(args):
        storages.materialise(tensor)
    wide, back = func(*map_tensors(cast(_WIDER), args), **kwargs), {torch.float32: narrow.to_real()}
    back |= {torch.complex64: narrow} if narrow.is_complex else {}
    return compute(map_tensors, (cast(back), wide), {}, unknown)


def skip(layout: Any, origin: str) -> Any:
    result = map_tensors(storages.placeholder, layout)
    for tensor in tensors_in(result):
        state_of(tensor).was_written(origin)
    return result


def _most_elements(value: Any) -> float:
    """A bound on a result's size: the product of the sizes of all tensors and of all other numbers."""
    if isinstance(value, tuple | list | dict):
        return math.prod(map(_most_elements, value.values() if isinstance(value, dict) else value))
    size = value.numel() if isinstance(value, torch.Tensor) else value
    return max(1, abs(size)) if isinstance(size, int | float) else 1


def first_unknown(tensors: list[Any]) -> str | None:
    return next(filter(None, (state_of(tensor).unknown for tensor in tensors)), None)


def _is_whole(target: Any) -> bool:
    return target.is_contiguous() and target.numel() * target.element_size() == size_bytes(target)
