"""A launch's configuration, which the driver and the runtime lay out alike."""

import struct
from dataclasses import replace
from typing import NamedTuple

from unrace.model.launch import Dim3
from unrace.sources.cuda.shapes import Shape
from unrace.virtual.cuda.channel import Channel

_PREFERRED_CLUSTER = 11  # cudaLaunchAttributeID
_ORDERING_EVENTS = (7, 12)  # the programmatic event, and the launch completion event
_ATTRIBUTE_BYTES = 72


class Config(NamedTuple):
    """A launch that prefers a larger cluster may get either, so it has a second shape."""

    shapes: list[Shape]
    stream: int


def read_config(program: Channel, address: int) -> Config:
    *sizes, smem, stream, attributes, count = program.load("7I4xQQI", address)
    records = (program.load("I4x3I", attributes + _ATTRIBUTE_BYTES * at) for at in range(count))
    settings = {name: (x, y, z) for name, x, y, z in records}
    if settings.keys() & _ORDERING_EVENTS:
        raise NotImplementedError("a launch's own events are not modelled")
    shapes = [Shape.configured(sizes[:3], sizes[3:], smem, settings)]
    if all(settings.get(_PREFERRED_CLUSTER, (0,))):
        shapes.append(replace(shapes[0], cluster=settings[_PREFERRED_CLUSTER]))
    return Config(shapes, stream)


def dim3(xy: int, z: int) -> Dim3:
    """From the two words in which one is passed."""
    return struct.unpack("<3I4x", struct.pack("<2Q", xy, z))
