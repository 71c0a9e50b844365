"""From a launch to its kernel's operations, in whichever instruction set it is written."""

from unrace.ir.program import Program
from unrace.isa.ptx import geometry
from unrace.isa.ptx.inlining import inlined
from unrace.isa.ptx.parser import parse
from unrace.model.launch import Launch

_AMD_SIGNS = (".amdhsa_kernel ", "s_endpgm")


def is_amd(launch: Launch) -> bool:
    """Then its `ptx` is an AMDGCN listing. That decoder loads on first use."""
    return (launch.arch or "").startswith("gfx") or any(sign in launch.ptx for sign in _AMD_SIGNS)


def resolve(launch: Launch) -> Launch:
    """The launch with its kernel, architecture, block and cluster stated."""
    if is_amd(launch):
        from unrace.isa.amd import kernels

        return kernels.resolve(launch)
    return geometry.resolve(launch)


def program_of(launch: Launch) -> Program:
    """`launch` must have been resolved."""
    if is_amd(launch):
        from unrace.isa.amd import kernels

        return kernels.program_of(launch)
    module = parse(launch.ptx, launch.ptx_name)
    return inlined(module, geometry.find_kernel(module, launch.kernel))
