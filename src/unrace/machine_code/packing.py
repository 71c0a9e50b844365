"""Reading and decompressing parts of a container, with the sizes that it states checked first."""

import io
import zlib
from typing import IO, Literal

from unrace.errors import InputError

MAX_IMAGE_BYTES = 1 << 30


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


def _refuse_past_limit(size_bytes: int) -> None:
    if size_bytes > MAX_IMAGE_BYTES:
        raise InputError(f"it holds a code object over the limit of {MAX_IMAGE_BYTES >> 30} GiB")
