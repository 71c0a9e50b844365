"""From a launch to its kernel's operations, in whichever instruction set it is written."""

from unrace.ir.program import Program
from unrace.isa.ptx import geometry
from unrace.isa.ptx.inlining import inlined
from unrace.isa.ptx.parser import parse
from unrace.model.launch import Launch


def resolve(launch: Launch) -> Launch:
    """The launch with its kernel, architecture, block and cluster stated."""
    return geometry.resolve(launch)


def program_of(launch: Launch) -> Program:
    """`launch` must have been resolved."""
    module = parse(launch.ptx, launch.ptx_name)
    return inlined(module, geometry.find_kernel(module, launch.kernel))
