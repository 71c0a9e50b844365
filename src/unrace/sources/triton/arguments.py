"""Triton's calling convention: from a kernel's Python arguments to the parameters of its PTX.

Constants vanish, tuples are flattened, a host descriptor becomes several parameters, and two scratch
pointers follow. How a descriptor is laid out is known only after compiling, by when the program may have
changed it, so the arguments are recorded first and laid out later.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unrace.model.errors import InputError
from unrace.model.launch import Argument, Buffer, TensorMap
from unrace.sources.specs import tensor_map_type
from unrace.sources.tensors import Buffers

_SWIZZLE_BYTES = (0, 32, 64, 128)  # by CUtensorMapSwizzle


@dataclass(frozen=True)
class Descriptor:
    """A host `TensorDescriptor`. Dimensions run outermost first, and strides count elements."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    flags: tuple[tuple[str, int], ...]


Recorded = tuple[tuple[str, int | float | Buffer | Descriptor], ...]


def leaves(signature: Mapping[str, Any], values: Sequence[Any]) -> Iterator[tuple[str, str, Any]]:
    """The name, Triton type and value of everything that is passed at run time."""
    for (name, kind), value in zip(signature.items(), values, strict=True):
        if isinstance(kind, tuple):
            fields = getattr(value, "_fields", range(len(kind)))
            yield from leaves(
                {f"{name}.{field}": item for field, item in zip(fields, kind, strict=True)}, value
            )
        elif kind != "constexpr":
            yield name, kind, value


def record(signature: Mapping[str, Any], values: Sequence[Any], buffers: Buffers) -> Recorded:
    return tuple(
        (name, _record(name, kind, value, buffers)) for name, kind, value in leaves(signature, values)
    )


def _record(name: str, kind: str, value: Any, buffers: Buffers) -> int | float | Buffer | Descriptor:
    if kind.startswith("*"):
        return 0 if value is None else buffers.of(value, name)
    if kind.startswith("tensordesc"):
        flags = [("pads_with_nan", int(value.padding == "nan"))]
        if hasattr(value, "round_f32_to_tf32"):
            flags.append(("rounds_to_tf32", int(value.round_f32_to_tf32)))
        dtype = kind.partition("<")[2].partition("[")[0]
        shape, strides = tuple(map(int, value.shape)), tuple(map(int, value.strides))
        return Descriptor(buffers.of(value.base, name), shape, strides, dtype, tuple(flags))
    if kind == "bf16":
        return int.from_bytes(struct.pack("<f", value)[2:], "little")
    if kind == "fp16":
        return int.from_bytes(struct.pack("<e", value), "little")
    if kind.startswith(("i", "u")):
        return int(value)
    if kind.startswith("f"):
        return float(value)
    raise InputError(f"argument {name} has the Triton type {kind}, which unrace cannot pass")


def parameters(recorded: Recorded, metadata: Mapping[str, Any], ctas: int) -> list[tuple[str, Argument]]:
    """The name and value of each PTX parameter, for a grid of `ctas` CTAs."""
    layouts = iter(metadata.get("tensordesc_meta") or ())
    laid_out: list[tuple[str, Argument]] = []
    for name, value in recorded:
        if isinstance(value, Descriptor):
            laid_out += _descriptor_parameters(name, value, next(layouts, None))
        else:
            laid_out.append((name, value))
    for name in ("global_scratch", "profile_scratch"):
        size_bytes = (metadata.get(f"{name}_size") or 0) * ctas
        laid_out.append((name, Buffer(f"<{name}>", size_bytes=size_bytes) if size_bytes else 0))
    return laid_out


def _descriptor_parameters(
    name: str, descriptor: Descriptor, layout: Mapping[str, Any] | None
) -> list[tuple[str, Argument]]:
    import triton

    def extents(shape: Sequence[int]) -> list[tuple[str, Argument]]:
        sizes: list[tuple[str, Argument]] = [
            (f"{name}.shape.{axis}", size) for axis, size in enumerate(shape)
        ]
        return sizes + [(f"{name}.stride.{axis}", stride) for axis, stride in enumerate(descriptor.strides)]

    if layout is None:  # The target has no TMA, so the kernel computes addresses itself.
        flags = [(f"{name}.{flag}", value) for flag, value in descriptor.flags]
        return [(name, descriptor.buffer), *extents(descriptor.shape), *flags, *extents(descriptor.shape)]
    padded = bool(layout["fp4_padded"])
    shape = (*descriptor.shape[:-1], descriptor.shape[-1] * (2 if padded else 1))
    tensor_map = TensorMap(
        element_bits=4 if padded else 8 * layout["elem_size"],
        box=tuple(reversed(layout["block_size"])),
        swizzle_bytes=_SWIZZLE_BYTES[layout["swizzle"]],
        shape=shape[::-1],
        strides_bytes=tuple(stride * layout["elem_size"] for stride in descriptor.strides[-2::-1]),
        element_strides=(1,) * len(shape),
        is_float=descriptor.dtype.startswith(("fp", "bf")),
        padded=padded,
        buffer=descriptor.buffer,
        element_type="tf32"
        if ("rounds_to_tf32", 1) in descriptor.flags
        else tensor_map_type(descriptor.dtype),
        nan_fill=("pads_with_nan", 1) in descriptor.flags,
    )
    # Triton 3.6 passes the kernel the doubled shape of a padded tensor; later releases, the given one.
    return [
        (name, tensor_map),
        *extents(shape if triton.__version__.startswith("3.6.") else descriptor.shape),
    ]
