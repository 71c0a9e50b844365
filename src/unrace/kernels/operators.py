"""Turns a planner into an operation: planned once for each kind of call, and one node for `torch.compile`.

A planner sees one call's arguments, and returns the function that runs every call like it: with the same
options, and tensors of the same shapes, strides, types, devices and alignment. It keeps no tensor.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch.compiler import is_compiling

from unrace.kernels.hook import current_diversion

Function = Callable[..., Any]
Tensors = Sequence[torch.Tensor | None]
Operation = Callable[[Tensors, tuple[Any, ...]], Any]

# Compares tensors' types, devices, shapes and strides with those that it was made from, and is quick.
_Guard = torch._C._dynamo.guards.TensorGuards
MAX_PLANS = 4096
MAX_ALIKE = 64  # plans under one key, which are tried from the newest on
# Under what is quick to read of a call: what picks the given tensors, their guard, and the plan.
_plans: dict[Hashable, tuple[tuple[Function, Function, Function], ...]] = {}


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
        def plan_and_run(key: Hashable, tensors: Tensors, options: tuple[Any, ...]) -> Any:
            require(*tensors, *options)
            planned = planner(*tensors, *options)
            if key is not None and not current_diversion():
                _remember(key, tensors, planned)
            return planned(*tensors)

        def call(tensors: Any, options: tuple[Any, ...], is_operator: bool = False) -> Any:
            if is_compiling() and not is_operator:
                require(*tensors, *options)
                return operator(*tensors, *options)
            try:
                alignments = [None if each is None else each.data_ptr() & 15 for each in tensors]
                key: Hashable = (name, options, tensors[0].numel(), tensors[1].numel(), *alignments)
                alike = () if current_diversion() else _plans.get(key, ())
            except (AttributeError, RuntimeError, TypeError):  # `require` will name the mistake.
                key, alike = None, ()
            for pick, matches, planned in alike:
                if matches(*pick(tensors)):
                    return planned(*tensors)
            return plan_and_run(key, tensors, options)

        operator = _register(name, partial(call, is_operator=True), fake, mutates)
        return call

    return register


def _remember(key: Hashable, tensors: Tensors, planned: Function) -> None:
    if sum(map(len, _plans.values())) >= MAX_PLANS:
        forget_plans()
    pick = itemgetter(*(index for index, each in enumerate(tensors) if each is not None))
    _plans[key] = ((pick, _matcher(pick(tensors)), planned), *_plans.get(key, ())[: MAX_ALIKE - 1])


def _matcher(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Whether other tensors are like these. A guard refuses to see the same tensor twice."""
    guard = partial(_Guard, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    if len(set(map(id, tensors))) == len(tensors):
        return guard(*tensors).check
    guards = list(map(guard, tensors))
    return lambda *others: all(map(_Guard.check, guards, others))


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
