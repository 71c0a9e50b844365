"""From addresses to cells of arrays. Every access is checked here for bounds and alignment.

A generic address has its state space in its top bits, and a shared one its CTA's rank above the offset.
"""

from typing import NamedTuple, NoReturn

import numpy as np

from unrace.executor.memory import UNITS, Region
from unrace.executor.simt.operands import Operands
from unrace.executor.simt.strand import Registers, Strand
from unrace.executor.simt.wave import Banks, Wave
from unrace.executor.stops import Fault
from unrace.ir.arithmetic.lanes import S64, U32, U64, Lanes, read_as
from unrace.ir.operands import Address
from unrace.ir.ops import StateSpace
from unrace.model.targets import RANK_SHIFT, SHARED_START

WINDOW_SHIFT = 60
WINDOWS = {
    StateSpace.GLOBAL: 0,
    StateSpace.CONST: 0,
    StateSpace.SHARED: 1,
    StateSpace.LOCAL: 2,
    StateSpace.PARAM: 3,
}
OFFSET_MASK = (1 << RANK_SHIFT) - 1
_SPACES = {window: space for space, window in reversed(WINDOWS.items())}
_REMEMBERED_BASES = 48
_any_bits = np.bitwise_or.reduce


class Issuers(NamedTuple):
    """Who makes some accesses, where these are not one for each thread. Each field broadcasts to the
    addresses.
    """

    wave: Wave
    column: Lanes
    mask: Lanes = None
    threads: Lanes | None = None


Who = Strand | Issuers


class Place(NamedTuple):
    """The accesses in `mask` go to `cells[index]`. The others have a harmless index."""

    cells: Lanes
    index: Lanes
    mask: Lanes
    region: Region | None = None


def only(who: Who, flags: Lanes) -> Issuers:
    return Issuers(who.wave, who.column, flags if who.mask is None else flags & who.mask, who.threads)


def locate(
    who: Who, space: StateSpace, address: Lanes, size: int, *, peers: bool, site: object = None
) -> list[Place]:
    """With `peers`, a shared address can be another CTA's. `site` remembers which buffer it was last time."""
    if space is StateSpace.SHARED:
        return [in_shared(who, address.astype(U32, copy=False), size, peers=peers)]
    if space is StateSpace.GLOBAL or space is StateSpace.CONST:
        return _in_global(who, address, size, site)
    if space is StateSpace.LOCAL:
        owners = who.column * who.wave.grid.width + who.threads
        return [_in_banks(who, who.wave.local, owners, address.astype(U32, copy=False), size, 0)]
    if space is StateSpace.PARAM:
        params = who.wave.grid.arguments.params
        index = _checked(who, address.astype(U32, copy=False), size, 0, params.size, "the parameters")
        return [Place(params.view(UNITS[size]), index, who.mask)]
    windows = address >> WINDOW_SHIFT
    if not np.count_nonzero(windows):
        return _in_global(who, address, size, site)
    places = []
    for window in np.unique(windows).tolist():
        part = only(who, windows == window)
        if np.count_nonzero(part.mask):
            places += locate(
                part, _SPACES.get(window, StateSpace.GLOBAL), address, size, peers=True, site=site
            )
    return places


def owners_of(who: Who, address: Lanes) -> Lanes:
    """The rows of the CTAs that these cluster addresses are in."""
    wave, rank = who.wave, address >> RANK_SHIFT
    if who.mask is not None:
        rank = rank * who.mask
    if np.count_nonzero(beyond := rank >= wave.grid.cluster_size):
        name, bad = _first(who, beyond, rank)
        raise Fault(f"{name} addresses rank {bad} of a cluster of {wave.grid.cluster_size}", "stray")
    return who.column - wave.rank[who.column] + rank


def in_shared(who: Who, address: Lanes, size: int, *, peers: bool) -> Place:
    owners = who.column
    if who.wave.grid.cluster_size > 1:
        owners, address = owners_of(who, address) if peers else owners, address & OFFSET_MASK
    return _in_banks(who, who.wave.shared, owners, address, size, SHARED_START)


def _in_banks(who: Who, banks: Banks, owners: Lanes, offset: Lanes, size: int, first: int) -> Place:
    index = _checked(who, offset, size, first, banks.size, banks.name)
    return Place(banks.cells(size), index + (owners * (banks.pitch // size) + first // size), who.mask)


def _checked(who: Who, offset: Lanes, size: int, first: int, end: int, name: str) -> Lanes:
    """The number of each cell, counted from `first`."""
    offset = offset - np.uint32(first)
    if not _fits(offset, size, end - first):
        offset = offset if who.mask is None else offset * who.mask
        if not _fits(offset, size, end - first):
            who_it_is, bad = _first(who, (offset % size != 0) | (offset > end - first - size), offset)
            _stray(
                who_it_is, bad, size, f"byte {(bad ^ 1 << 31) - (1 << 31)} of {name}, which has {end - first}"
            )
    return (offset >> size.bit_length() - 1).astype(S64)


def _fits(offset: Lanes, size: int, limit: int) -> bool:
    bits = int(_any_bits(offset, None) if offset.ndim else offset)
    return not bits % size and (bits + size <= limit or int(offset.max()) + size <= limit)


def _in_global(who: Who, address: Lanes, size: int, site: object) -> list[Place]:
    grid = who.wave.grid
    region = grid.recent_regions.get(site)
    if region and (place := _in_region(region, address, size, who.mask)):
        return [place]
    places: list[Place] = []
    left = np.True_ if who.mask is None else who.mask
    while np.count_nonzero(left):
        first = _pick(left, address)
        region = grid.memory.region_at(first)
        if region is None or first % size or first + size > region.end:
            _stray(_first(who, left, address)[0], first, size, grid.memory.describe(first))
        grid.recent_regions[site] = region
        if place := _in_region(region, address, size, None if left is np.True_ else left):
            return [*places, place]
        inside = left & (address >= region.address) & (address <= region.end - size) & (address % size == 0)
        cells, start = region.cells(size)
        places.append(Place(cells, ((address - start) * inside // size).astype(S64), inside, region))
        left = left & ~inside
    return places


def _in_region(region: Region, address: Lanes, size: int, mask: Lanes | None) -> Place | None:
    cells, start = region.cells(size)
    offset = address - start if mask is None else (address - start) * mask
    if not _fits(offset, size, cells.nbytes):
        return None
    return Place(cells, (offset >> size.bit_length() - 1).view(S64), mask, region)


def _pick(flags: Lanes, value: Lanes) -> int:
    flags, value = np.broadcast_arrays(flags, value)
    return int(value.flat[flags.argmax()])


def _first(who: Who, flags: Lanes, value: Lanes) -> tuple[str, int]:
    """The first of those who make the flagged accesses, and their value."""
    flags = flags if who.mask is None else flags & who.mask
    flags = np.broadcast_arrays(flags, value, who.column, 0 if who.threads is None else who.threads)[0]
    thread = None if who.threads is None else _pick(flags, who.threads)
    return who.wave.name_of(_pick(flags, who.column), thread), _pick(flags, value)


def _stray(who: str, address: int, size: int, place: str) -> NoReturn:
    problem = f"is not aligned to {size} bytes" if address % size else "is out of bounds"
    raise Fault(f"an access by {who} {problem}: {size} bytes at {place}", "stray")


def gather(places: list[Place]) -> Lanes:
    first, *others = places
    data = first.cells.take(first.index)
    for cells, index, mask, _ in others:
        data = np.where(mask, cells.take(index), data)
    return data


def flattened(place: Place, *values: Lanes) -> list[Lanes]:
    """The index and the values of the accesses that are made."""
    arrays = [place.index, *values] if place.mask is None else [place.index, *values, place.mask]
    if any(array.shape != arrays[0].shape for array in arrays):
        arrays = list(np.broadcast_arrays(*arrays))
    if place.mask is None:
        return [array.reshape(-1) for array in arrays]
    return [array[arrays[-1]] for array in arrays[:-1]]


def scatter(wave: Wave, places: list[Place], data: Lanes) -> None:
    for place in places:
        index, values = flattened(place, data)
        wave.grid.before_writing(place.region, place.cells, index)
        place.cells[index] = values


class _SharedBases:
    """Many instructions add a constant to one register, so its cells and its range are worked out once.

    Registers never change in place, so their identity tells; each entry keeps its own alive.
    """

    def __init__(self, wave: Wave) -> None:
        self._pitch, self._has_ranks = wave.shared.pitch, wave.grid.cluster_size > 1
        self._known: dict[tuple[int, int, int], tuple[Lanes, int, int, Lanes, Lanes]] = {}

    def find(self, base: Lanes, column: Lanes, size: int) -> tuple[Lanes, int, int, Lanes, Lanes]:
        key = id(base), id(column), size
        if key not in self._known:
            if len(self._known) == _REMEMBERED_BASES:
                del self._known[next(iter(self._known))]
            offset = read_as(base, U32) & OFFSET_MASK if self._has_ranks else read_as(base, U32)
            highest = self._pitch if _any_bits(offset, None) % size else int(offset.max())
            index = (offset >> size.bit_length() - 1).astype(S64) + column * (self._pitch // size)
            self._known[key] = index, int(offset.min()), highest, base, column
        return self._known[key]


class Accessor:
    """One address operand of an instruction, at which each thread touches `size` bytes."""

    def __init__(
        self, operands: Operands, space: StateSpace, address: Address, size: int, *, peers: bool
    ) -> None:
        self.space, self.size, self.peers = space, size, peers
        is_short = space in (StateSpace.SHARED, StateSpace.LOCAL, StateSpace.PARAM)
        self.address = operands.reader(address, U32 if is_short else U64)
        is_plain = (
            space is StateSpace.SHARED and not peers and address.offset >= 0 and not address.offset % size
        )
        self._base = operands.slot(address.base or 0, U32) if is_plain else None
        self._offset = address.offset

    def places(self, who: Who, registers: Registers) -> list[Place]:
        if self._base is not None:
            wave, size = who.wave, self.size
            index, lowest, highest, *_ = wave.unit(_SharedBases).find(registers[self._base], who.column, size)
            if lowest + self._offset >= SHARED_START and highest + self._offset + size <= wave.shared.size:
                return [Place(wave.shared.cells(size)[self._offset // size :], index, who.mask)]
        return locate(who, self.space, self.address(registers), self.size, peers=self.peers, site=self)
