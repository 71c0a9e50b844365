"""From settings to what each run of a program is to do."""

from unrace.model.cards import DEFAULT_ARCH, card_for
from unrace.model.errors import InputError
from unrace.plumbing.cache import Cache, default_folder
from unrace.programs.policy.settings import Settings
from unrace.programs.recorder import Plan
from unrace.sources.triton.selection import Selection
from unrace.sources.triton.support import default_jobs


def result_cache(settings: Settings) -> Cache:
    return Cache(default_folder(settings.cache_dir), settings.cache_size)


def plans(
    settings: Settings, *, prune: bool = True, cache: bool = True, is_compiled: bool = False
) -> tuple[list[Plan], list[str]]:
    """A plan for each architecture, or one for this machine's GPU; and notes on what was assumed."""
    archs: tuple[str | None, ...] = settings.arch
    notes = []
    if not archs and is_compiled and _has_gpu():
        from unrace.card.driver import open_driver

        archs = (card_for(open_driver().device(0).arch).arch,)
        notes.append(f"a compiled program is never run on the GPU; it was checked as on {archs[0]}")
    elif not archs and _has_gpu():
        if settings.vary or not prune:
            raise InputError("configurations that the program does not try are never run: add --arch")
        archs = (None,)
    elif not archs:
        archs = (DEFAULT_ARCH,)
        notes.append(f"there is no NVIDIA GPU and no architecture was named, so {DEFAULT_ARCH} was assumed")
    if is_compiled and (foreign := [arch for arch in archs if card_for(arch or "").is_amd]):
        raise InputError(f"a CUDA program cannot run on {foreign[0]}")
    selection = Selection(settings.kernels, settings.exclude, settings.vary, prune)
    store = result_cache(settings) if cache else Cache(None)
    if settings.trust_reads and archs[0]:
        notes.append("as told, the program was given zeros for any value that was not computed")
    jobs = settings.jobs or default_jobs()
    return [
        Plan(arch, selection, store, jobs, settings.trust_reads, settings.execute_seconds) for arch in archs
    ], notes


def _has_gpu() -> bool:
    from unrace.card.presence import has_nvidia_gpu

    return has_nvidia_gpu()
