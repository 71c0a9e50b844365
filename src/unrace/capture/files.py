"""The launches that a file stands for, whatever kind of file it is."""

from pathlib import Path
from typing import Unpack

from unrace.capture import cuda
from unrace.capture.modules import launches_in_file
from unrace.capture.overrides import LaunchOptions, merge, normalise
from unrace.capture.reading import PathLike, decode, read_bytes, read_text
from unrace.capture.saved import read_entries
from unrace.launch import Launch


def read_launches(path: PathLike, **options: Unpack[LaunchOptions]) -> list[Launch]:
    """One launch of each kernel in PTX, CUDA C++, a binary that carries PTX, or a saved launch.

    `options` win over the file named by `launch`, which wins over what `path` itself says.
    """
    given = normalise(options)
    described: list[LaunchOptions] = [{}]
    if launch_file := given.pop("launch", None):
        described = [entry.options for entry in read_entries(read_text(launch_file), launch_file)]
    data = read_bytes(path)
    return [launch for lower in described for launch in _launches(path, data, merge(lower, given))]


def _launches(path: PathLike, data: bytes, options: LaunchOptions) -> list[Launch]:
    if not cuda.is_binary(data):
        text = decode(data, path)
        if Path(path).suffix.lower() == ".json" or text.lstrip().startswith("{"):
            return [launch for entry in read_entries(text, path) for launch in entry.launches(options)]
    return launches_in_file(path, data, options)
