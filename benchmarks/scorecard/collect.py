"""Compile one source's launches into the corpus: `python -m benchmarks.scorecard.collect FOLDER SOURCE`.

Sources get a process each, because they patch torch and Triton or need a particular release.
"""

import os
import sys
import tempfile
import traceback
from fnmatch import fnmatch
from importlib import import_module
from pathlib import Path

from benchmarks.scorecard import corpus

CACHES = ("UNRACE", "TRITON", "TORCHINDUCTOR", "TILELANG", "CUTE_DSL")


def collect(folder: Path, source: str, pattern: str = "*") -> int:
    """Build the recipes that the corpus lacks. Returns how many failed."""
    done = {case.recipe for case in corpus.cases(folder, source)}
    failures = 0
    for recipe in import_module(f"benchmarks.scorecard.sources.{source}").recipes():
        if recipe.name in done or not fnmatch(recipe.name, pattern):
            continue
        try:
            built = corpus.build(folder, source, recipe)
        except Exception:  # Other people's compilers fail in their own ways; the rest still get built.
            print(
                f"{source}/{recipe.name} failed:\n{traceback.format_exc(limit=-3, chain=False)}",
                file=sys.stderr,
            )
            failures += 1
        else:
            print(f"{source}/{recipe.name}: {len(built)} launches", flush=True)
    return failures


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cold:
        os.environ.update({f"{name}_CACHE_DIR": f"{cold}/{name}" for name in CACHES})
        sys.exit(min(1, collect(Path(sys.argv[1]), *sys.argv[2:])))
