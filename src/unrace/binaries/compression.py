"""Reading and decompressing parts of a container, with the sizes that it states checked first."""

import io
import zlib
from typing import IO, Literal

from unrace.model.errors import InputError

MAX_IMAGE_BYTES = 1 << 30
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_REPEATED_BYTE = 1


def read_at(file: IO[bytes], start: int, size_bytes: int) -> bytes:
    if start + size_bytes > file.seek(0, io.SEEK_END):
        raise InputError("it is damaged or cut short")
    _refuse_past_limit(size_bytes)
    file.seek(start)
    return file.read(size_bytes)


def unpack(payload: bytes, method: Literal["lz4", "zstd", "zlib"], size_bytes: int) -> bytes:
    import cramjam

    _refuse_past_limit(size_bytes)
    try:
        if method == "zlib":
            return zlib.decompressobj().decompress(payload, size_bytes or 1)
        unpacked = bytearray(size_bytes)
        if method == "zstd":
            written = cramjam.zstd.decompress_into(payload, unpacked)
        else:
            written = cramjam.lz4.decompress_block_into(payload, unpacked, output_len=size_bytes)
    except (cramjam.DecompressionError, zlib.error) as error:
        raise InputError(f"its compressed code is damaged ({error})") from None
    return bytes(memoryview(unpacked)[:written])


def zstd_frame(file: IO[bytes], start: int, end: int) -> bytes:
    """The contents of the Zstandard frame (RFC 8878) that starts here, if it is one and states its size."""
    try:
        descriptor = read_at(file, start + len(ZSTD_MAGIC), 1)[0]
        is_single_segment = descriptor >> 5 & 1
        position = start + len(ZSTD_MAGIC) + 2 - is_single_segment + (0, 1, 2, 4)[descriptor & 3]
        field_bytes = (is_single_segment, 2, 4, 8)[descriptor >> 6]
        size_bytes = int.from_bytes(read_at(file, position, field_bytes), "little") + 256 * (field_bytes == 2)
        position += field_bytes
        while position < end and (block := int.from_bytes(read_at(file, position, 3), "little")):
            position += 3 + (1 if block >> 1 & 3 == _ZSTD_REPEATED_BYTE else block >> 3)
            if block & 1:  # the last, before a checksum if there is one
                return unpack(read_at(file, start, position + (descriptor & 4) - start), "zstd", size_bytes)
    except InputError:
        pass  # other data can begin with the same four bytes
    return b""


def _refuse_past_limit(size_bytes: int) -> None:
    if size_bytes > MAX_IMAGE_BYTES:
        raise InputError(f"it holds a code object over the limit of {MAX_IMAGE_BYTES >> 30} GiB")
