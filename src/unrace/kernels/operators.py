"""Makes an operation one opaque node for `torch.compile`, at no cost to eager calls."""

from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]


def opaque(
    name: str, *, mutates: tuple[str, ...] = (), fake: Function | None = None
) -> Callable[[Function], Function]:
    """Registers the function as `torch.ops.unrace.NAME`. `fake` makes its results without computing them."""

    def register(function: Function) -> Function:
        operator = torch.library.custom_op(f"unrace::{name}", function, mutates_args=mutates)
        if fake is not None:
            operator.register_fake(fake)

        def call(*arguments: Any) -> Any:
            if torch.compiler.is_compiling():
                return operator(*arguments)
            with torch.no_grad():
                return function(*arguments)

        return call

    return register
