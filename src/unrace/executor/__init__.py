"""Executes PTX on the CPU with real values."""

from unrace.executor.arguments import module_variables, tensor_map_bytes
from unrace.executor.launches import estimate_seconds, execute
from unrace.executor.memory import DeviceMemory, allocate
from unrace.executor.showing import Shown, show_race
from unrace.executor.steering import Schedule
from unrace.executor.stops import Fault, Stopped, TooLong, Trapped, Undefined

__all__ = [
    "DeviceMemory",
    "Fault",
    "Schedule",
    "Shown",
    "Stopped",
    "TooLong",
    "Trapped",
    "Undefined",
    "allocate",
    "estimate_seconds",
    "execute",
    "module_variables",
    "show_race",
    "tensor_map_bytes",
]
