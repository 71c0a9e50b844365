"""The architectures that the rules cover, and their limits."""

import re

MAX_THREADS = 1024
MAX_CLUSTER = 16
MAX_GRID = ((1 << 31) - 1, 65535, 65535)
REGISTER_FILE = 65536
# The driver keeps the first KiB, and tiles that need 1024-byte alignment rely on what follows having it.
SHARED_START = 1024
# A cluster address is the owner's rank, shifted by this much, plus the offset in its shared memory.
RANK_SHIFT = 24

_SHARED_KIB = {70: 96, 72: 96, 75: 64, 80: 163, 86: 99, 87: 163, 88: 99, 89: 99, 90: 227}
_SHARED_KIB |= {100: 227, 101: 227, 103: 227, 110: 227, 120: 99, 121: 99}
_SM_COUNTS = {80: 108, 86: 84, 89: 128, 90: 132, 100: 148, 103: 148, 120: 170}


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


def has_rules(arch: str) -> bool:
    return capability(arch) in _SHARED_KIB


def max_shared_bytes(arch: str) -> int:
    return _SHARED_KIB.get(capability(arch) or 0, 227) << 10


def usual_sm_count(arch: str) -> int:
    return _SM_COUNTS.get(capability(arch) or 0, 132)


def starting_registers(threads: int, limit: int | None, resident_ctas: int) -> int:
    """The registers of each thread at launch, in a kernel that moves them with setmaxnreg."""
    fair_share = REGISTER_FILE // (-(-threads // 128) * 128 * resident_ctas) // 8 * 8
    return -(-min(limit or fair_share, 256) // 8) * 8
