"""The one table of cards: each architecture's limits, and the product that stands for it with no GPU to ask.

The limits are those of "Compute Capabilities" in the CUDA Programming Guide.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from unrace.model.errors import InputError
from unrace.model.targets import MAX_GRID, MAX_THREADS, REGISTER_FILE, SHARED_START, capability

DEFAULT_ARCH = "sm_90"
REGISTERS_UNKNOWN = 128  # Only ptxas knows. Programs divide by this to size a persistent grid.
_KIB = 1024
_MIB = 1024**2
_GIB = 1024**3
_CLOCK_KHZ, _BUS_BITS = 1_500_000, 4096  # made up, like every timing


@dataclass(frozen=True)
class Card:
    """What device queries answer. `smem_bytes` is the most shared memory that one CTA can opt in to."""

    arch: str
    name: str
    capability: tuple[int, int]
    sm_count: int
    smem_bytes: int
    memory_bytes: int
    l2_bytes: int
    threads_per_sm: int = 2048
    ctas_per_sm: int = 32

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def warp_size(self) -> int:
        return 64 if self.is_amd else 32

    @property
    def sm_number(self) -> int:
        return 10 * self.capability[0] + self.capability[1]

    @property
    def reserved_smem_bytes(self) -> int:
        """What the driver keeps for itself in each CTA."""
        return SHARED_START if not self.is_amd and self.capability >= (8, 0) else 0

    @property
    def smem_per_sm_bytes(self) -> int:
        return self.smem_bytes + self.reserved_smem_bytes

    def attribute(self, number: int) -> int:
        """The answer to `cudaDeviceGetAttribute`.

        Whatever is not listed, such as textures, the card lacks.
        """
        answers = {
            **dict(enumerate((MAX_THREADS, MAX_THREADS, MAX_THREADS, 64, *MAX_GRID), start=1)),
            8: 48 * _KIB,  # shared memory for a CTA that does not opt in
            9: 64 * _KIB,  # constant memory
            10: self.warp_size,
            11: (1 << 31) - 1,  # the largest pitch
            **dict.fromkeys((13, 36), _CLOCK_KHZ),
            14: 512,  # the alignment of allocations
            37: _BUS_BITS,
            40: 2,  # copy engines
            16: self.sm_count,
            38: self.l2_bytes,
            39: self.threads_per_sm,
            75: self.capability[0],
            76: self.capability[1],
            81: self.smem_per_sm_bytes,
            97: self.smem_bytes,
            106: self.ctas_per_sm,
            111: self.reserved_smem_bytes,
            **dict.fromkeys((120, 127), int(self.capability >= (9, 0))),  # clusters and tensor maps
            **dict.fromkeys((12, 82), REGISTER_FILE),
            **dict.fromkeys(
                (15, 19, 31, 41, 78, 83, 89, 91, 95, 99, 115), 1
            ),  # kinds of memory and of launch
        }
        return answers.get(number, 0)


_CARDS = (
    Card("sm_80", "NVIDIA A100-SXM4-80GB", (8, 0), 108, 163 * _KIB, 80 * _GIB, 40 * _MIB),
    Card("sm_86", "NVIDIA GeForce RTX 3090", (8, 6), 82, 99 * _KIB, 24 * _GIB, 6 * _MIB, 1536, 16),
    Card("sm_89", "NVIDIA GeForce RTX 4090", (8, 9), 128, 99 * _KIB, 24 * _GIB, 72 * _MIB, 1536, 24),
    Card("sm_90", "NVIDIA H100 80GB HBM3", (9, 0), 132, 227 * _KIB, 80 * _GIB, 50 * _MIB),
    Card("sm_100", "NVIDIA B200", (10, 0), 148, 227 * _KIB, 179 * _GIB, 126 * _MIB),
    Card("sm_103", "NVIDIA B300 SXM6 AC", (10, 3), 148, 227 * _KIB, 268 * _GIB, 126 * _MIB),
    Card("sm_120", "NVIDIA GeForce RTX 5090", (12, 0), 170, 99 * _KIB, 32 * _GIB, 96 * _MIB, 1536, 24),
    Card("sm_121", "NVIDIA GB10", (12, 1), 48, 99 * _KIB, 120 * _GIB, 24 * _MIB, 1536, 24),
    Card("gfx942", "AMD Instinct MI300X", (9, 4), 304, 64 * _KIB, 192 * _GIB, 4 * _MIB),
    Card("gfx950", "AMD Instinct MI355X", (9, 5), 256, 160 * _KIB, 288 * _GIB, 4 * _MIB),
)
# PTX for these is checked, but no program is run as if on one.
_OTHER_CARDS = (
    Card("sm_70", "Tesla V100-SXM2-32GB", (7, 0), 80, 96 * _KIB, 32 * _GIB, 6 * _MIB),
    Card("sm_72", "Xavier", (7, 2), 8, 96 * _KIB, 32 * _GIB, 512 * _KIB),
    Card("sm_75", "Tesla T4", (7, 5), 40, 64 * _KIB, 16 * _GIB, 4 * _MIB, 1024, 16),
    Card("sm_87", "Orin", (8, 7), 16, 163 * _KIB, 64 * _GIB, 4 * _MIB, 1536, 16),
    Card("sm_110", "NVIDIA Thor", (11, 0), 20, 227 * _KIB, 128 * _GIB, 32 * _MIB, 1536, 24),
)
_BY_NUMBER = {card.sm_number: card for card in (*_CARDS, *_OTHER_CARDS) if not card.is_amd}
_BY_NUMBER |= {88: _BY_NUMBER[86], 101: _BY_NUMBER[110]}  # CUDA 13 renamed sm_101
_AMD = {card.arch: card for card in _CARDS if card.is_amd}


def has_rules(arch: str) -> bool:
    return capability(arch) in _BY_NUMBER or arch in _AMD


def nearest_card(arch: str) -> Card:
    """The card whose limits hold for a PTX target. One that has no rules gets the default's."""
    return _AMD.get(arch) or _BY_NUMBER.get(capability(arch) or 0) or card_for(DEFAULT_ARCH)


def card_for(arch: str | int) -> Card:
    """The card for `sm_90`, which may also be spelt `sm90`, `sm_90a` or `90`."""
    name = str(arch).strip().lower()
    if found := re.fullmatch(r"(?:sm_?)?(\d+)[af]?", name):
        name = f"sm_{found[1]}"
    for card in _CARDS:
        if card.arch == name:
            return card
    raise InputError(f"unknown architecture {arch!r}; choose from {', '.join(card.arch for card in _CARDS)}")


def cards_for(archs: str | int | Iterable[str | int]) -> list[Card]:
    """Each distinct card in a name, a list with commas, or a list of those."""
    given = archs if isinstance(archs, Iterable) and not isinstance(archs, str) else [archs]
    cards = [card_for(name) for names in given for name in str(names).split(",")]
    if not cards:
        raise InputError("the list of architectures is empty")
    return list(dict.fromkeys(cards))
