"""liger-kernel's operations, forward and backward."""

import runpy
from collections.abc import Iterator
from functools import partial

from benchmarks.scorecard.corpus import Recipe
from benchmarks.scorecard.recording import recorded


def recipes() -> Iterator[Recipe]:
    program = partial(runpy.run_module, "benchmarks.programs.liger_operations", run_name="__main__")
    return (recorded("operations", arch, program) for arch in ("sm_80", "sm_90", "sm_100"))
