"""A store of JSON entries keyed by content, shared safely by concurrent and killed runs.

An entry appears by an atomic rename, and carries a checksum. Whatever cannot be read back is a miss, and a
store that cannot be written only costs time.
"""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unrace.model.launch import Launch

LAYOUT = "v1"


def launch_identity(launch: Launch) -> tuple[str, bytes]:
    """Equal for equal launches, without holding on to their buffers' contents."""
    return launch.ptx, hashlib.sha256(repr(launch).encode()).digest()


def digest(*parts: str | bytes) -> str:
    total = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        total.update(len(data).to_bytes(8, "little") + data)
    return total.hexdigest()


def default_folder(configured: Path | None = None) -> Path:
    if chosen := os.environ.get("UNRACE_CACHE_DIR") or configured:
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "unrace"


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the whole file or none of it. The unfinished file's name starts with a dot."""
    descriptor, unfinished = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.chmod(unfinished, 0o644)
        os.replace(unfinished, path)
    except BaseException:
        Path(unfinished).unlink(missing_ok=True)
        raise


@dataclass(frozen=True)
class Cache:
    """With `folder` None, nothing is kept."""

    folder: Path | None

    def get(self, key: str) -> Any:
        if self.folder is None:
            return None
        try:
            checksum, _, body = (self.folder / LAYOUT / key[:2] / key).read_bytes().partition(b"\n")
        except OSError:
            return None
        return json.loads(body) if checksum == digest(key, body).encode() else None

    def put(self, key: str, value: Any) -> None:
        if self.folder is None:
            return
        body = json.dumps(value).encode()
        path = self.folder / LAYOUT / key[:2] / key
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, digest(key, body).encode() + b"\n" + body)
