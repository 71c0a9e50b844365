"""A launch's grid, block and attributes, and the C structures that a program gives them in."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import POINTER, c_int, c_uint, c_void_p
from dataclasses import dataclass
from typing import Any

from unrace.model.launch import Dim3, Launch

COOPERATIVE, CLUSTER_DIMENSION, PROGRAMMATIC_SERIALIZATION = 2, 4, 6  # CUlaunchAttributeID


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("smem", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


@dataclass(frozen=True)
class Shape:
    """How a kernel is started."""

    grid: Dim3
    block: Dim3
    smem: int = 0
    cluster: Dim3 | None = None
    dependent: bool = False
    cooperative: bool = False

    @classmethod
    def configured(
        cls, grid: Sequence[int], block: Sequence[int], smem: int, attributes: Mapping[int, Sequence[int]]
    ) -> "Shape":
        """`attributes` holds the first words of each launch attribute, by its id."""
        cluster = attributes.get(CLUSTER_DIMENSION)
        flags = (bool(attributes.get(each, (0,))[0]) for each in (PROGRAMMATIC_SERIALIZATION, COOPERATIVE))
        return cls(_dim3(grid), _dim3(block), smem, _dim3(cluster) if cluster else None, *flags)

    def launch(self, ptx: str, kernel: str, **details: Any) -> Launch:
        return Launch(
            ptx,
            kernel,
            grid=self.grid,
            block=self.block,
            cluster=self.cluster,
            smem=self.smem,
            dependent_launch=self.dependent,
            cooperative=self.cooperative,
            **details,
        )


def _dim3(values: Sequence[int]) -> Dim3:
    return values[0], values[1], values[2]
