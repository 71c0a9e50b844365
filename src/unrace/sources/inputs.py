"""The launches that a target stands for, whatever kind of target it is."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

from unrace.model.cards import DEFAULT_ARCH, cards_for
from unrace.model.errors import InputError, UnraceError
from unrace.model.launch import Launch
from unrace.plumbing import fields
from unrace.plumbing.cache import Cache, default_folder
from unrace.plumbing.reading import PathLike
from unrace.sources.overrides import LaunchOptions, apply, normalise
from unrace.sources.saved import launches_at

Target = PathLike | Launch


@dataclass
class Inputs:
    """`launches` pairs each launch with the file that it came from. `errors` are targets that gave none.

    `cache` is where their results are worth keeping.
    """

    launches: list[tuple[Launch, str]] = field(default_factory=list)
    errors: list[UnraceError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    cache: Cache = field(default_factory=lambda: Cache(None))


def find_inputs(target: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Inputs:
    """Those of a file, a `Launch`, a list of those, or a Triton kernel with its grid and arguments."""
    if not isinstance(target, str | os.PathLike | Launch | list | tuple):
        return _compile_kernel(target, *args, **options)
    if args:
        raise InputError(
            "a file or a Launch takes its options as keywords, such as grid=(4, 128), args={6: 512}"
        )
    return read_inputs(target if isinstance(target, list | tuple) else [target], options)


def read_inputs(targets: Iterable[Target], options: Mapping[str, Any]) -> Inputs:
    """One bad file does not keep the others from being read."""
    given, inputs = normalise(options), Inputs()
    for target in targets:
        if not isinstance(target, str | os.PathLike | Launch):
            raise fields.expected("a path or a Launch", target)
        try:
            found = [apply(target, given)] if isinstance(target, Launch) else launches_at(target, given)
        except UnraceError as error:
            inputs.errors.append(error)
        else:
            inputs.launches += [(launch, launch.ptx_name) for launch in found]
    return inputs


def launches_of(target: Target | Sequence[Target], options: Mapping[str, Any]) -> list[Launch]:
    """For the commands that rewrite PTX or run it. Raises if any target cannot be read."""
    inputs = read_inputs(target if isinstance(target, list | tuple) and target else [target], options)  # type: ignore[list-item]
    if inputs.errors:
        raise inputs.errors[0]
    for launch, source in inputs.launches:
        if (launch.arch or "").startswith("gfx"):
            raise InputError(f"{source} is code for {launch.arch}; only check, run and scan take AMD code")
    return [launch for launch, _ in inputs.launches]


def read_launches(path: PathLike, **options: Unpack[LaunchOptions]) -> list[Launch]:
    """One launch of each kernel in PTX, CUDA C++, a binary that carries PTX, or a saved launch."""
    return launches_at(path, normalise(options))


def _compile_kernel(
    kernel: Any, grid: Any = None, /, *args: Any, arch: str | Iterable[str] = DEFAULT_ARCH, **meta: Any
) -> Inputs:
    """A launch for each configuration of `kernel[grid](*args, **meta)` on each `arch`."""
    from unrace.sources.triton.compile import compile_call

    grid = meta.pop("grid", None) if grid is None else grid
    if not hasattr(kernel, "run"):
        raise fields.expected("a path, a Launch, or a Triton or Gluon kernel", kernel)
    if grid is None:
        raise InputError("a kernel needs its grid: check(kernel, grid, *args, arch=..., **meta)")
    inputs = Inputs(cache=Cache(default_folder()))
    for card in cards_for(arch):
        compiled = compile_call(kernel, grid, args, meta, card, cache=inputs.cache)
        inputs.launches += [(launch, compiled.source) for launch in compiled.launches]
        inputs.notes += [f"an autotuner would drop {reason}" for reason in compiled.skipped]
    return inputs
