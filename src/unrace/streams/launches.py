"""Puts a launch on the timeline, with how its code takes part in dependent launch.

PTX ISA, `griddepcontrol`: a dependent grid may start once every CTA of the grid before it has exited or has
run `launch_dependents`. Only its own `wait` makes that grid's writes visible to it.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from unrace.ir.operands import Location
from unrace.model.errors import UnraceError
from unrace.model.launch import Launch
from unrace.plumbing.names import function_name
from unrace.streams.clocks import Stream
from unrace.streams.timeline import Dependent, Timeline, Touch
from unrace.streams.uses import Operation


class _GridControl(NamedTuple):
    waits: bool = False
    triggers: bool = False
    triggers_before_wait: bool = False
    touches_before_wait: bool = True


def queue(
    timeline: Timeline,
    stream: Stream,
    launch: Launch,
    identity: str,
    touches: Iterable[Touch],
    site: Location,
    *,
    signals_host: bool = False,
) -> None:
    uses_it = "griddepcontrol" in launch.ptx  # which spares most kernels from being decoded here
    control = _grid_control(launch.ptx, launch.kernel) if uses_it else _GridControl()
    dependent = Dependent(control.touches_before_wait, control.triggers_before_wait or not control.waits)
    operation = Operation(
        function_name(launch.kernel or "")[0], site, identity, control.triggers, signals_host
    )
    timeline.kernel(stream, operation, touches, dependent if launch.dependent_launch else None)


@lru_cache(maxsize=256)
def _grid_control(ptx: str, kernel: str | None) -> _GridControl:
    from unrace.ir import ops
    from unrace.ir.flow import Flow
    from unrace.ir.pointers import global_address
    from unrace.isa.ptx.geometry import find_kernel
    from unrace.isa.ptx.inlining import inlined
    from unrace.isa.ptx.parser import parse

    try:
        module = parse(ptx)
        program = inlined(module, find_kernel(module, kernel))
    except UnraceError:  # The check will say so.
        return _GridControl()
    flow = Flow(program)
    waits = {flow.block_of[at]: at for at, wait in reversed(program.find(ops.GridWait)) if not wait.guard}
    open_blocks = flow.reach([0], lambda block: block not in waits)
    reached = {0, *open_blocks, *(to for block in open_blocks for to in flow.successors[block])}
    early = [
        program.body[at] for block in reached for at in flow.positions(block) if at < waits.get(block, at + 1)
    ]
    # A warp that never waits, such as a GEMM's consumer, is taken to follow one that does.
    triggers = [
        flow.block_of[program.position_of[op]] for op in early if isinstance(op, ops.LaunchDependents)
    ]
    return _GridControl(
        bool(program.find(ops.GridWait)),
        bool(program.find(ops.LaunchDependents)),
        not flow.reach(triggers, lambda _: True).isdisjoint(waits),
        any(global_address(op) or isinstance(op, ops.Unknown) for op in early)
        or any(load.non_coherent for _, load in program.find(ops.Load)),  # which ptxas may lift over the wait
    )
