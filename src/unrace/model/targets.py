"""The names of PTX targets, and the limits that all share. `cards` has those that differ."""

import re

MAX_THREADS = 1024
MAX_CLUSTER = 16
MAX_GRID = ((1 << 31) - 1, 65535, 65535)
REGISTER_FILE = 65536
# The driver keeps the first KiB, and tiles that need 1024-byte alignment rely on what follows having it.
SHARED_START = 1024
# A cluster address is the owner's rank, shifted by this much, plus the offset in its shared memory.
RANK_SHIFT = 24


def capability(arch: str) -> int | None:
    """90 for sm_90 and sm_90a."""
    match = re.fullmatch(r"(?:sm|compute)_?(\d{2,3})[af]?", arch)
    return int(match[1]) if match else None


def runs_on(target: str, arch: str) -> bool:
    """Plain PTX runs on every later chip, an `f` target within its family, and an `a` target on its own."""
    built, chip = capability(target) or 0, capability(arch) or 0
    if target.endswith("a"):
        return built == chip
    return built <= chip and (not target.endswith("f") or built // 10 == chip // 10)
