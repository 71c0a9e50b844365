"""Reading the user's files: one place for the size limit and the messages when a file is wrong."""

import json
import os
from pathlib import Path

from unrace.model.errors import InputError

PathLike = str | os.PathLike[str]

MAX_FILE_BYTES = 512 << 20


def read_bytes(path: PathLike) -> bytes:
    too_large = InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    try:
        if Path(path).stat().st_size > MAX_FILE_BYTES:
            raise too_large
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)  # a pipe has no size to ask for
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > MAX_FILE_BYTES:
        raise too_large
    return data


def decode(data: bytes, name: PathLike) -> str:
    """The text of a file, whatever editor saved it: no byte-order mark, LF line ends."""
    text = data.decode(json.detect_encoding(data), errors="replace")
    # Compilers hand PTX over as a C string, and dumps often keep its terminator.
    text = text.rstrip("\0")
    if "\0" in text:
        raise InputError(
            f"{name} is a binary file; expected PTX, CUDA C++, a cubin, a fatbin or a saved launch"
        )
    if not text.strip():
        raise InputError(f"{name} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: PathLike) -> str:
    return decode(read_bytes(path), path)
