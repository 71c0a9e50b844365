"""The contents of a memory, as far as the run depends on them."""

from unrace.checker.values import Pool, Value
from unrace.ir.integers import mask_of

_WIDEST = 8


class Cells:
    """Maps an address to the size and value of what was stored there.

    `version` changes with the contents, and `extent` whenever new bytes become known.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.stored: dict[int, tuple[int, Value]] = {}
        self.version = 0
        self.extent = 0

    def read(self, address: int, size: int) -> Value | None:
        """None unless every byte was stored."""
        cell = self.stored.get(address)
        if cell and cell[0] == size:
            return cell[1]
        value: Value = 0
        found = 0
        for start in self._overlapping(address, size):
            length, stored = self.stored[start]
            low, high = max(start, address), min(start + length, address + size)
            piece = self._bytes_of(stored, low - start, high - low)
            value = (
                self.pool.select_bits(_insert, value, piece, 8 * (low - address))
                if found or low > address
                else piece
            )
            found += high - low
        return value if found == size else None

    def write(self, address: int, size: int, value: Value) -> None:
        cell = self.stored.get(address)
        if cell is None or cell[0] != size:
            self.erase(address, size)
            self.extent += 1
        self.version += cell != (size, value)
        self.stored[address] = size, value

    def write_bytes(self, address: int, data: bytes) -> None:
        for offset in range(0, len(data), _WIDEST):
            piece = data[offset : offset + _WIDEST]
            self.write(address + offset, len(piece), int.from_bytes(piece, "little"))

    def erase(self, address: int, size: int) -> None:
        for start in self._overlapping(address, size):
            length, value = self.stored.pop(start)
            self.version += 1
            if start < address:
                self.stored[start] = address - start, self._bytes_of(value, 0, address - start)
            if (rest := start + length - address - size) > 0:
                self.stored[address + size] = rest, self._bytes_of(value, length - rest, rest)

    def copy_to(self, other: "Cells", address: int, destination: int, size: int) -> None:
        moved = [(start, self.stored[start]) for start in self._overlapping(address, size)]
        other.erase(destination, size)
        for start, (length, value) in moved:
            if address <= start <= address + size - length:
                other.write(destination + start - address, length, value)

    def _overlapping(self, address: int, size: int) -> list[int]:
        stored, end = self.stored, address + size
        starts = range(address - _WIDEST + 1, end) if size < len(stored) else sorted(stored)
        return [start for start in starts if start in stored and address - stored[start][0] < start < end]

    def _bytes_of(self, value: Value, offset: int, size: int) -> Value:
        return self.pool.select_bits(lambda bits: bits >> 8 * offset & mask_of(8 * size), value)


def _insert(value: int, piece: int, shift: int) -> int:
    return value | piece << shift
