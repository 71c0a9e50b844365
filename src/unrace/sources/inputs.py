"""The launches that a file stands for, whatever kind of file it is."""

from typing import Unpack

from unrace.model.launch import Launch
from unrace.plumbing.reading import PathLike
from unrace.sources.overrides import LaunchOptions, normalise
from unrace.sources.saved import launches_at


def read_launches(path: PathLike, **options: Unpack[LaunchOptions]) -> list[Launch]:
    """One launch of each kernel in PTX, CUDA C++, a binary that carries PTX, or a saved launch."""
    return launches_at(path, normalise(options))
