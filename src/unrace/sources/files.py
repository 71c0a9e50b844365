"""The launches that a file stands for, whatever kind of file it is."""

from typing import Unpack

from unrace.capture.overrides import LaunchOptions, normalise
from unrace.capture.reading import PathLike
from unrace.capture.saved import launches_at
from unrace.launch import Launch


def read_launches(path: PathLike, **options: Unpack[LaunchOptions]) -> list[Launch]:
    """One launch of each kernel in PTX, CUDA C++, a binary that carries PTX, or a saved launch."""
    return launches_at(path, normalise(options))
