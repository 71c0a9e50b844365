"""Compile the corpus. Each recipe gets a process and empty caches, since libraries remember their card."""

import multiprocessing
import os
import sys
import tempfile
import traceback
from fnmatch import fnmatch
from importlib import import_module
from pathlib import Path

from benchmarks.scorecard import corpus

SOURCES = ("deepgemm", "cutlass", "triton", "fla", "liger", "flash_attn", "tilelang", "inductor")
RELEASES = ("3.6.0", "3.7.0", "3.7.1", "3.8.0", "3.9.0")
_CACHES = ("UNRACE", "TRITON", "TILELANG", "CUTE_DSL")


def collect(folder: Path, source: str, pattern: str = "*") -> list[str]:
    """Build the recipes that the corpus lacks. Returns the names of those that failed."""
    done = {case.recipe for case in corpus.cases(folder, source)}
    failed = []
    for recipe in import_module(f"benchmarks.scorecard.sources.{source}").recipes():
        if recipe.name not in done and fnmatch(recipe.name, pattern):
            child = multiprocessing.get_context("fork").Process(target=_build, args=(folder, source, recipe))
            child.start()
            child.join()
            if child.exitcode:
                failed.append(f"{source}/{recipe.name}")
    return failed


def _build(folder: Path, source: str, recipe: corpus.Recipe) -> None:
    with tempfile.TemporaryDirectory() as cold:
        os.environ.update({f"{name}_CACHE_DIR": f"{cold}/{name}" for name in _CACHES})
        # Reports quote the source that Inductor generates, so it is kept.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder.absolute() / source / "generated")
        try:
            built = corpus.build(folder, source, recipe)
        except Exception:  # Other people's compilers fail in their own ways; the rest still get built.
            sys.exit(f"{source}/{recipe.name} failed:\n{traceback.format_exc(limit=-5, chain=False)}")
    print(f"{source}/{recipe.name}: {len(built)} launches", flush=True)


if __name__ == "__main__":
    sys.exit(bool(collect(Path(sys.argv[1]), *sys.argv[2:])))
