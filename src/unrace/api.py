"""Repairing a file or a launch, and the switch that repairs Triton kernels as a program runs."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from unrace.model.errors import InputError
from unrace.model.launch import Launch
from unrace.plumbing import fields
from unrace.plumbing.reading import PathLike
from unrace.repair.fixing import Fix, repair
from unrace.sources.files import read_launches
from unrace.sources.overrides import apply, normalise
from unrace.sources.triton.support import require_triton

if TYPE_CHECKING:
    from unrace.api.fix_triton import Switch

Target = PathLike | Launch


def fix(target: Target | Sequence[Target], /, *, strict: bool = False, **options: Any) -> Fix:
    """Insert or move the least synchronisation that makes `target` check clean. Writes nothing.

    `target` and `options` are as for `check`; several launches must share their PTX. With `strict`, warnings
    are repaired too. The repair is checked for these launches only.
    """
    launches = launches_of(target, options)
    if len({launch.ptx for launch in launches}) != 1:
        raise InputError("fix repairs one PTX module at a time; choose it with --kernel or --arch")
    return repair(launches, strict=strict)


def fix_triton() -> "Switch":
    """From now on, repair each Triton and Gluon kernel of this process before it first runs.

    For gfx950, compile without packed FP32 arithmetic. `.off()` on the result, or the end of a `with` block,
    puts everything back.
    """
    require_triton()
    from unrace.api.fix_triton import Switch

    return Switch()


def launches_of(target: Target | Sequence[Target], options: Mapping[str, Any]) -> list[Launch]:
    given = normalise(options)
    launches: list[Launch] = []
    for each in target if isinstance(target, list | tuple) and target else [target]:
        if not isinstance(each, str | os.PathLike | Launch):
            raise fields.expected("a path or a Launch", each)
        launches += [apply(each, given)] if isinstance(each, Launch) else read_launches(each, **given)
    return launches
