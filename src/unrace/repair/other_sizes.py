"""Launches near a given one, on which a repair is tried too.

They find what the choice of a place cannot rule out: a wait count that serves only a short loop, or a race
that returns in a second trip.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

from unrace.ir.operands import Variable
from unrace.model.launch import Launch

_MAX_SCALARS = 6
_GROWTH, _MAX_INCREASE = 8, 4096


def other_sizes(launch: Launch, parameters: list[Variable], steering: Collection[str]) -> Iterator[Launch]:
    """Each integer that a branch or a guard depends on is, in turn, larger, one more, and halved."""
    keys = {
        key
        for position, parameter in enumerate(parameters)
        if parameter.name in steering
        for key in (position, parameter.name, *launch.arg_names[position : position + 1])
    }
    scalars = [(key, size) for key, size in launch.args.items() if key in keys and type(size) is int]
    for key, size in scalars[:_MAX_SCALARS]:
        others = (min(_GROWTH * size, size + _MAX_INCREASE), size + 1, size // 2)
        for other in dict.fromkeys(each for each in others if 0 < each < 1 << 31 and each != size):
            yield replace(launch, args={**launch.args, key: other})
