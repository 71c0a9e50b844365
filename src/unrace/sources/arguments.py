"""Kernel arguments as people write them: JSON values in a saved launch, and the short forms of `--arg`."""

import dataclasses
import io
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from unrace.model.errors import InputError
from unrace.model.launch import Argument, Buffer, Struct, TensorMap
from unrace.plumbing import fields
from unrace.plumbing.fields import within
from unrace.plumbing.reading import read_bytes
from unrace.sources.specs import tensor_map_type

MAX_STRUCT_BYTES = 32764  # CUDA's limit on all of a kernel's parameters

_SCALAR_TYPES = {
    f"{kind}{bits}": np.dtype(f"<{kind}{bits // 8}")
    for kind, widths in {"i": (8, 16, 32, 64), "u": (8, 16, 32, 64), "f": (32, 64)}.items()
    for bits in widths
}
_ELEMENT_BITS = {
    **{name: dtype.itemsize * 8 for name, dtype in _SCALAR_TYPES.items()},
    **{"f16": 16, "bf16": 16, "tf32": 32, "f8": 8, "e4m3": 8, "e5m2": 8, "f6": 6, "f4": 4},
}
_FORMS = (
    "a number, buffer[:NAME[+OFFSET]][,size=BYTES], tensor:TYPE,SHAPE, i32:1,2,3, map:TYPE,BOX[,swizzle=N], "
    "hex:BYTES, @FILE or JSON"
)


def parameter_key(key: object) -> int | str:
    """A parameter's position or name."""
    text = str(key).strip()
    if not text:
        raise InputError("a parameter's position or name is missing")
    return int(text) if re.fullmatch(r"-?[0-9]{1,9}", text) else text


def to_argument(value: object, folder: Path = Path()) -> Argument:
    """Read a number, a short form, a JSON object or an array. `@FILE` is relative to `folder`."""
    if isinstance(value, Buffer | TensorMap | Struct | float):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, str):
        return _from_text(value.strip(), folder)
    if isinstance(value, dict):
        return _from_table(value, folder)
    if isinstance(value, np.generic):
        return to_argument(value.item())
    if isinstance(value, np.ndarray):
        return _from_array(value)
    if isinstance(value, list | tuple):
        raise InputError('a list needs its element type, as in {"i32": [1, 2]}')
    raise fields.expected(_FORMS, value)


def _from_text(text: str, folder: Path) -> Argument:
    form, _, rest = text.partition(":")
    if text.startswith("{"):
        return _from_table(fields.parse_json(text), folder)
    if text.startswith("@"):
        return _from_file(folder / text[1:])
    if pointer := re.fullmatch(r"buffer(?::(?!size=)([^+]*?)(?:\+(.*?))?)?(?:[,:] ?size=(.*))?", text):
        size = None if pointer[3] is None else fields.byte_count(pointer[3])
        return Buffer(pointer[1] or "", fields.integer(pointer[2] or 0, minimum=0), size)
    if form == "tensor":
        return _tensor(rest)
    if form in _SCALAR_TYPES:
        return _filled(_pack(form, [item for item in rest.split(",") if item.strip()]))
    if form == "map":
        return _tensor_map(_map_table(rest))
    if form == "hex":
        return Struct(_hex(rest))
    return _number(text)


def _number(text: str) -> int | float:
    if text.lower() in ("true", "false"):
        return int(text.lower() == "true")
    number = fields.parse_integer(text)
    try:
        return float(text) if number is None else number
    except ValueError:
        raise fields.expected(_FORMS, text) from None


def _tensor(text: str) -> Buffer:
    dtype, _, sizes = text.partition(",")
    if not sizes:
        raise fields.expected("TYPE,SHAPE, as in tensor:f32,512x128", text)
    bits, shape = _element_bits(dtype.strip()), fields.integers(sizes, minimum=0)
    if bits % 8:
        raise InputError(f"{dtype} is no whole number of bytes; use buffer,size=BYTES")
    return _contiguous(shape, bits // 8)


def _contiguous(shape: tuple[int, ...], element_bytes: int, data: bytes | None = None) -> Buffer:
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Buffer("", 0, math.prod(shape) * element_bytes, data, shape, strides, element_bytes)


def _element_bits(dtype: str) -> int:
    if (bits := _ELEMENT_BITS.get(dtype.replace("fp", "f"))) is None:
        raise InputError(f"unknown element type {dtype!r}; choose from {', '.join(_ELEMENT_BITS)}")
    return bits


def _map_table(text: str) -> dict[str, Any]:
    items = [item.strip() for item in text.split(",")]
    if len(items) < 2 or not all("=" in item for item in items[2:]):
        raise fields.expected("TYPE,BOX[,KEY=VALUE...], as in map:bf16,64x128,swizzle=128", text)
    long_names = {"swizzle": "swizzle_bytes", "strides": "strides_bytes"}
    settings = (item.split("=", 1) for item in items[2:])
    named = {
        long_names.get(key, key): {"true": True, "false": False}.get(value, value) for key, value in settings
    }
    return {"dtype": items[0], "box": items[1], **named}


def _from_file(path: Path) -> Buffer:
    data = read_bytes(path)
    if not data.startswith(np.lib.format.MAGIC_PREFIX):
        return _filled(data)
    try:
        return _from_array(np.load(io.BytesIO(data), allow_pickle=False))
    except (ValueError, EOFError, MemoryError) as error:
        raise InputError(f"{path} is not a readable NumPy array: {error}") from None


def _from_array(array: np.ndarray) -> Buffer:
    data = array.astype(array.dtype.newbyteorder("<")).tobytes() if array.dtype.kind in "iub" else None
    return _contiguous(array.shape, array.itemsize, data)


def _filled(data: bytes) -> Buffer:
    return Buffer(size_bytes=len(data), data=data)


def _from_table(value: object, folder: Path) -> Argument:
    table = fields.table(value, ["buffer", "tensor_map", "struct", *_SCALAR_TYPES])
    if len(table) != 1:
        raise fields.expected("exactly one of buffer, tensor_map, struct or an element type", value)
    ((form, body),) = table.items()
    with within(form):
        if form == "struct":
            return _struct(body, folder)
        if form == "tensor_map":
            return _tensor_map(body)
        if form == "buffer":
            return _buffer(body)
        data = _pack(form, body if isinstance(body, list) else [body])
        return _filled(data) if isinstance(body, list) else np.frombuffer(data, _SCALAR_TYPES[form]).item()


def _pack(type_name: str, values: object) -> bytes:
    dtype = _SCALAR_TYPES[type_name]
    if isinstance(values, list):
        values = [_number(item) if isinstance(item, str) else item for item in values]
    if not isinstance(values, list) or not all(isinstance(item, int | float) for item in values):
        raise fields.expected("a list of numbers", values)
    try:
        with np.errstate(over="raise"):
            return np.array(values if dtype.kind == "f" else fields.integers(values), dtype).tobytes()
    except (OverflowError, FloatingPointError):
        raise fields.expected(f"values that fit {type_name}", values) from None


def _hex(text: object) -> bytes:
    try:
        return bytes.fromhex(fields.string(text))
    except ValueError:
        raise fields.expected("pairs of hexadecimal digits", text) from None


_BUFFER_KEYS = ("name", "offset", "size_bytes", "shape", "strides", "element_bytes")


def _buffer(value: object) -> Buffer:
    if isinstance(value, str):
        return Buffer(value)
    table = fields.table(value, [*_BUFFER_KEYS, "hex", *_SCALAR_TYPES])
    contents = [_pack(name, table[name]) for name in _SCALAR_TYPES if name in table]
    contents += [_hex(table["hex"])] if "hex" in table else []
    if len(contents) > 1:
        raise InputError("a buffer's contents are given more than once")
    size, shape = table.get("size_bytes"), fields.integers(table.get("shape", ()), minimum=0)
    strides = fields.integers(table.get("strides", _contiguous(shape, 1).strides))
    if len(strides) != len(shape):
        raise fields.expected(f"{len(shape)} strides for the shape {shape}", strides)
    return Buffer(
        fields.string(table.get("name", "")),
        fields.integer(table.get("offset", 0)),
        None if size is None else fields.byte_count(size),
        contents[0] if contents else None,
        shape,
        strides,
        fields.integer(table.get("element_bytes", 0), minimum=0),
    )


_MAP_READERS: dict[str, Callable[[Any], Any]] = {
    "element_bits": lambda value: fields.integer(value, minimum=1),
    "box": lambda value: fields.integers(value, minimum=1),
    "swizzle_bytes": fields.integer,
    "shape": lambda value: fields.integers(value, minimum=0),
    "strides_bytes": fields.integers,
    "element_strides": fields.integers,
    "is_float": fields.boolean,
    "padded": fields.boolean,
    "buffer": _buffer,
    "element_type": fields.string,
    "nan_fill": fields.boolean,
    "swizzle_atomicity": lambda value: fields.integer(value, minimum=0),
    "lower_corner": fields.integers,
    "upper_corner": fields.integers,
    "interleave_bytes": fields.integer,
}


def _tensor_map(value: object) -> TensorMap:
    table = dict(fields.table(value, ["dtype", *_MAP_READERS]))
    if "dtype" in table:
        dtype = fields.string(table.pop("dtype"))
        table = {"element_bits": _element_bits(dtype), "is_float": dtype[:1] not in "iu", **table}
        table.setdefault("element_type", tensor_map_type(dtype))
    if not {"element_bits", "box"} <= table.keys():
        raise InputError("a tensor map needs a dtype and a box")
    settings = {}
    for key, item in table.items():
        with within(key):
            settings[key] = _MAP_READERS[key](item)
    tensor_map = TensorMap(**settings)
    _check_tensor_map(tensor_map)
    return tensor_map


def _check_tensor_map(tensor_map: TensorMap) -> None:
    rank, corners = tensor_map.rank, (tensor_map.lower_corner, tensor_map.upper_corner)
    if any(corners) and not (len(corners[0]) == len(corners[1]) <= 3 and len(tensor_map.box) == 2):
        raise InputError("an im2col map needs two corners of one to three entries each, and a box of two")
    if tensor_map.interleave_bytes not in (0, 16, 32):
        raise fields.expected("an interleave of 0, 16 or 32 bytes", tensor_map.interleave_bytes)
    if not 1 <= rank <= 5:
        raise fields.expected("a box of one to five dimensions", tensor_map.box)
    if tensor_map.swizzle_bytes not in (0, 32, 64, 128):
        raise fields.expected("a swizzle of 0, 32, 64 or 128 bytes", tensor_map.swizzle_bytes)
    for name, length in {"shape": rank, "strides_bytes": rank - 1, "element_strides": rank}.items():
        if len(getattr(tensor_map, name)) not in (0, length):
            raise fields.expected(
                f"{length} entries in {name} for a box of rank {rank}", getattr(tensor_map, name)
            )


def _struct(value: object, folder: Path) -> Struct:
    table = fields.table(value, ["hex", "fields"])
    data = bytearray(_hex(table.get("hex", "")))
    overlays: dict[int, Buffer | TensorMap] = {}
    for key, member in fields.table(table.get("fields", {})).items():
        with within(f"field at {key}"):
            offset = fields.integer(key, minimum=0)
            if offset >= MAX_STRUCT_BYTES:
                raise InputError(f"a struct has at most {MAX_STRUCT_BYTES} bytes")
            argument = to_argument(member, folder)
            if isinstance(argument, Buffer | TensorMap):
                overlays[offset] = argument
            elif isinstance(member, dict) and not isinstance(argument, Struct):
                packed = _pack(next(iter(member)), [argument])
                data.extend(bytes(max(0, offset - len(data))))
                data[offset : offset + len(packed)] = packed
            else:
                raise fields.expected('a buffer, a tensor map or a typed number such as {"i32": 5}', member)
    return Struct(bytes(data), overlays)


def from_argument(argument: Argument) -> Any:
    """The JSON value that `to_argument` reads back."""
    if isinstance(argument, Buffer):
        return {"buffer": _set_fields(argument)}
    if isinstance(argument, TensorMap):
        return {"tensor_map": _set_fields(argument)}
    if isinstance(argument, Struct):
        members = {str(offset): from_argument(member) for offset, member in argument.fields.items()}
        return {"struct": {"hex": argument.data.hex(), "fields": members}}
    if isinstance(argument, float | np.floating):
        return float(argument) if math.isfinite(argument) else str(argument)
    return int(argument)


def _set_fields(record: Buffer | TensorMap) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for field in dataclasses.fields(record):
        value = getattr(record, field.name)
        if isinstance(value, bytes):
            table["hex"] = value.hex()
        elif value != field.default:
            table[field.name] = _set_fields(value) if isinstance(value, Buffer) else value
    return table
