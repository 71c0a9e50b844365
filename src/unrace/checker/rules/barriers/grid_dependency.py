"""griddepcontrol.wait: the grids before this one have finished (PTX ISA 9.7.13.13).

In a dependent launch, a global access is safe from those grids only if it is ordered after some wait.

It can miss: one launch alone cannot tell which buffers those grids touch.
"""

from unrace.checker.slicing.lowering import Lowering
from unrace.ir import ops
from unrace.ordering.events import GridWait


def lower_grid_wait(lowering: Lowering, op: ops.GridWait) -> None:
    machine = lowering.machine
    if machine.focus.needs_grid_wait:
        lowering.emit(lambda lanes: [] if lanes.maybe else [machine.event(GridWait, op, lanes)])
