"""Writing a file so that a failure or a kill never leaves half of it."""

import os
import uuid
from pathlib import Path

from unrace.model.errors import InputError
from unrace.plumbing.reading import PathLike


def write_text(path: PathLike, text: str) -> None:
    data = text.encode("utf-8", errors="backslashreplace")
    try:
        if Path(path).exists() and not Path(path).is_file():
            Path(path).write_bytes(data)  # a pipe or a device cannot be replaced
        else:
            _replace(Path(path).resolve(), data)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


def _replace(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".unrace-{uuid.uuid4().hex}")
    try:
        draft.write_bytes(data)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
