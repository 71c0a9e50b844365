"""From a launch to its decoded kernel. A test suite repeats small launches, so each is decoded once."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from unrace.ir import ops
from unrace.ir.operands import Variable
from unrace.ir.program import Program
from unrace.isa.ptx.geometry import find_kernel, resolve
from unrace.isa.ptx.inlining import inlined
from unrace.isa.ptx.linking import linked
from unrace.isa.ptx.parser import parse
from unrace.model.launch import Launch


def resolved(launch: Launch) -> tuple[Launch, Program]:
    """The launch with what it leaves to the PTX filled in, and its kernel."""
    bare = _geometry(
        launch.ptx,
        launch.ptx_name,
        launch.kernel,
        launch.arch,
        launch.grid,
        launch.block,
        launch.cluster,
        launch.smem,
    )
    launch = replace(launch, kernel=bare.kernel, arch=bare.arch, block=bare.block, cluster=bare.cluster)
    return launch, _program(launch.ptx, launch.ptx_name, launch.kernel)


@lru_cache(maxsize=1024)
def _geometry(ptx: str, ptx_name: str, *fields: Any) -> Launch:
    """Cached apart from the arguments, whose buffers must not be kept."""
    return resolve(replace(Launch(ptx, *fields), ptx_name=ptx_name))


@lru_cache(maxsize=32)
def _program(ptx: str, ptx_name: str, kernel: str) -> Program:
    module = parse(ptx, ptx_name)
    program = inlined(module, find_kernel(module, kernel))
    callees = {op.callee for _, op in program.find(ops.Call)}
    uses_stack = any(op.meaning == "stack" for _, op in program.find(ops.Opaque))
    if uses_stack or callees & {*module.functions, *program.writers}:
        program = inlined(module, linked(module, find_kernel(module, kernel)))
    functions = {name: Variable(name, "function", "b8", 0, 1) for name in module.functions}
    return replace(program, variables=program.variables | functions)
