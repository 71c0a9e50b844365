"""A store of JSON entries keyed by content, with a size limit, shared safely by concurrent and killed runs.

Whatever cannot be read back is a miss, and a store that cannot be written only costs time.
"""

import hashlib
import os
import shutil
import sqlite3
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import diskcache
import msgspec

from unrace.plumbing.records import plain

LAYOUT = "v2"
DEFAULT_LIMIT_BYTES = 1 << 30
_STORE_FAULTS = (OSError, sqlite3.Error, diskcache.Timeout)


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


@dataclass(frozen=True)
class Cache:
    """With `folder` None, nothing is kept. Past `limit_bytes`, the entries used longest ago go."""

    folder: Path | None
    limit_bytes: int = DEFAULT_LIMIT_BYTES

    def get(self, key: str, kind: Any = Any) -> Any:
        """The entry, built as a `kind`; or None."""
        with suppress(*_STORE_FAULTS, msgspec.DecodeError):
            if self.folder and (data := _store(self).get(key)):
                return msgspec.json.decode(data, type=kind)
        return None

    def put(self, key: str, value: Any) -> None:
        with suppress(*_STORE_FAULTS, UnicodeError):
            if self.folder:
                _store(self).set(key, msgspec.json.encode(value, enc_hook=plain))


class _BytesOnly(diskcache.Disk):
    """A CI cache can come from another branch, so nothing in it is ever unpickled."""

    def fetch(self, mode: int, filename: str, value: Any, read: bool) -> Any:
        return None if mode == diskcache.core.MODE_PICKLE else super().fetch(mode, filename, value, read)


@lru_cache(maxsize=4)
def _store(cache: Cache) -> diskcache.Cache:
    assert cache.folder
    folder = cache.folder / LAYOUT
    open_store = partial(
        diskcache.Cache,
        folder,
        timeout=5,
        disk=_BytesOnly,
        size_limit=cache.limit_bytes,
        eviction_policy="least-recently-used",
    )
    try:
        return open_store()
    except sqlite3.OperationalError:  # It is locked or read-only, not damaged.
        raise
    except sqlite3.DatabaseError:
        shutil.rmtree(folder)
        return open_store()
