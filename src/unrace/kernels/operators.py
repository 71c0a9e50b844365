"""Turns a planner into an operation: planned once for each kind of call, and one node for `torch.compile`.

A planner sees one call's arguments, and returns the function that runs every call like it: with the same
options, and tensors of the same shapes, strides, types, devices and alignment. It keeps no tensor.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.compiler import is_compiling

from unrace.kernels.hook import current_diversion

Function = Callable[..., Any]
Tensors = Sequence[torch.Tensor | None]
Operation = Callable[[Tensors, tuple[Any, ...]], Any]

MAX_PLANS = 4096
_plans: dict[Hashable, Function] = {}


def forget_plans() -> None:
    """For when something changes that planners read and that is no argument."""
    _plans.clear()


def operation(
    name: str, *, require: Function, fake: Function, mutates: tuple[str, ...] = ()
) -> Callable[[Function], Operation]:
    """Registers `torch.ops.unrace.NAME`. The operation takes a tuple of tensors and a tuple of options.

    `require` refuses wrong arguments. `fake` has the operator's signature, and makes its results without
    computing them; for a result that is not wanted it makes an empty one.
    """

    def register(planner: Function) -> Operation:
        def run(tensors: Tensors, options: tuple[Any, ...]) -> Any:
            try:
                kinds = [
                    None if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15)
                    for t in tensors
                ]
                key: Hashable = (name, options, *kinds)
                planned = _plans.get(key)
            except (AttributeError, RuntimeError, TypeError):  # `require` will name the mistake.
                key = planned = None
            if planned is None or current_diversion():
                require(*tensors, *options)
                planned = planner(*tensors, *options)
                _remember(key, planned)
            return planned(*tensors)

        operator = _register(name, run, fake, mutates)

        def call(tensors: Tensors, options: tuple[Any, ...]) -> Any:
            if is_compiling():
                require(*tensors, *options)
                return operator(*tensors, *options)
            return run(tensors, options)

        return call

    return register


def _remember(key: Hashable, planned: Function) -> None:
    if key is not None and not current_diversion():
        if len(_plans) >= MAX_PLANS:
            forget_plans()
        _plans[key] = planned


def _register(name: str, run: Operation, fake: Function, mutates: tuple[str, ...]) -> Function:
    schema = torch.library.infer_schema(fake, mutates_args=mutates)
    tensor_count = schema.partition("->")[0].count("Tensor")

    def run_flat(*arguments: Any) -> Any:
        options = tuple(tuple(each) if isinstance(each, list) else each for each in arguments[tensor_count:])
        results = run(arguments[:tensor_count], options)
        if isinstance(results, tuple):  # An operator cannot return None among tensors.
            return tuple(arguments[0].new_empty(0) if each is None else each for each in results)
        return results

    operator = torch.library.custom_op(f"unrace::{name}", run_flat, mutates_args=mutates, schema=schema)
    operator.register_fake(fake)
    return operator
