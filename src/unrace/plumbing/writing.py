"""Writing a file so that a failure or a kill never leaves half of it."""

import os
import shutil
import uuid
from pathlib import Path

from unrace.model.errors import InputError
from unrace.plumbing.overwrites import require_unread
from unrace.plumbing.reading import PathLike


def write_text(path: PathLike, text: str) -> None:
    write_bytes(path, text.encode("utf-8", errors="backslashreplace"))


def write_bytes(path: PathLike, data: bytes) -> None:
    require_unread(path)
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
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
