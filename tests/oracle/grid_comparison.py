"""Holds unrace's verdict on a whole grid against a list of every access."""

from dataclasses import replace

from tests.checker.support import launch_of
from tests.oracle.grid_programs import SUMS, WORDS
from unrace import Buffer
from unrace.checker.launch_check import check_launch

_BUFFERS = {at: Buffer(size_bytes=4 * WORDS[name]) for at, name in enumerate(("data", "out"))}


def verdicts(program):
    """The right one, and unrace's."""
    launch = replace(
        launch_of(program.text, prelude=SUMS, args=_BUFFERS),
        grid=(*program.grid, 1),
        block=(*program.block, 1),
    )
    result = check_launch(launch)
    said = "warned" if result.verdict == "clean" and result.findings else result.verdict
    return "hazard" if any(program.faults()) else "clean", said
