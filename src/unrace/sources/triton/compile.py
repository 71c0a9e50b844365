"""From a Triton or Gluon kernel, its grid and its arguments to launches, for any target and with no GPU."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from unrace.model.cards import DEFAULT_ARCH, Card, card_for
from unrace.model.errors import InputError, ToolError, UnraceError
from unrace.model.launch import Launch
from unrace.plumbing.cache import Cache, default_folder
from unrace.sources.tensors import adapt
from unrace.sources.triton.configs import describe
from unrace.sources.triton.listening import Collector
from unrace.sources.triton.selection import Selection
from unrace.sources.triton.support import default_jobs, require_triton

if TYPE_CHECKING:
    from unrace.sources.triton.calls import Call

_PATCHING = threading.RLock()  # Patches on Triton's classes must come off in the order they went on.


@dataclass(frozen=True)
class Compilation:
    """`skipped` says, for each configuration that an autotuner would drop, why."""

    launches: tuple[Launch, ...]
    skipped: tuple[str, ...]
    source: str


def launches(
    kernel: Any, grid: Any, args: Sequence[Any], meta: Mapping[str, Any], arch: str | None = None
) -> list[Launch]:
    """One launch for each configuration of `kernel[grid](*args, **meta)` that the card can run.

    For an AMD target, `Launch.ptx` holds the AMDGCN listing.
    """
    return list(compile_call(kernel, grid, args, meta, arch).launches)


def compile_call(
    kernel: Any,
    grid: Any,
    args: Sequence[Any],
    meta: Mapping[str, Any],
    arch: str | Card | None = None,
    *,
    cache: Cache | None = None,
    prune: bool = True,
) -> Compilation:
    card = arch if isinstance(arch, Card) else card_for(arch or DEFAULT_ARCH)
    require_triton()
    from triton.runtime.jit import KernelInterface

    from unrace.sources.triton.hooks import Interceptor
    from unrace.sources.triton.pipeline import Pipeline

    if not isinstance(kernel, KernelInterface):
        raise InputError(f"{kernel!r} is not a Triton or Gluon kernel")
    collector = Collector()
    pipeline = Pipeline(cache or Cache(default_folder()), default_jobs())
    try:
        with (
            _PATCHING,
            Interceptor(card, pipeline, collector, Selection(prune=prune)).installed(all_threads=False),
        ):
            adapted = {name: adapt(value) for name, value in meta.items()}
            kernel[(grid,) if isinstance(grid, int) else grid](*map(adapt, args), **adapted)
        return _gather(collector.calls, collector.reasons)
    except UnraceError:
        raise
    except Exception as error:
        raise InputError(f"Triton cannot launch this kernel on {card.arch}: {_cause(error)}") from error
    finally:
        pipeline.close(cancel=True)


def _gather(calls: Sequence["Call"], skipped: list[str]) -> Compilation:
    from triton.runtime.errors import OutOfResources

    from unrace.sources.triton.calls import shortage

    if not calls:
        raise InputError("the grid is empty, so nothing would be launched")
    runnable = []
    for call in calls:
        name = describe(call.kernel, call.config)
        try:
            runnable.append(call.launch())
        except OutOfResources as error:
            skipped.append(f"{name}: {shortage(error, call.card)}")
        except Exception as error:
            raise ToolError(f"Triton failed to compile {name} for {call.card.arch}: {error}") from error
    if not runnable:
        raise InputError("no configuration can be launched: " + "; ".join(skipped))
    return Compilation(tuple(runnable), tuple(skipped), calls[0].source)


def _cause(error: BaseException) -> str:
    """Triton reports an error in a callee as a chain of call sites; the last link says what is wrong."""
    while error.__cause__ is not None and hasattr(error.__cause__, "src"):
        error = error.__cause__
    return f"{type(error).__name__}: {error}".replace("dynamic_func()", "the kernel")
