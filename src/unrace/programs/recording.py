"""The side of `unrace run` that lives in the program's own process."""

import atexit
import os
import pickle
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from unrace.model.errors import UnraceError
from unrace.model.launch import GlobalMemory, Launch
from unrace.plumbing import overwrites
from unrace.programs import events
from unrace.programs.recorder import Plan, Recorder

if TYPE_CHECKING:
    from unrace.programs.policy.acceptance import Policy

SPOOL_VARIABLE = "_UNRACE_SPOOL"
_ORDERS = "orders"


@dataclass(frozen=True)
class Orders:
    """With `halt_by`, each launch is checked before it starts, and judged by that policy."""

    plan: Plan
    global_memory: GlobalMemory = "auto"
    halt_by: "Policy | None" = None


def environment(orders: Orders, spool: Path) -> dict[str, str]:
    """In which a Python process records its launches to `spool`."""
    (spool / _ORDERS).write_bytes(pickle.dumps(orders))
    path = filter(None, [str(Path(__file__).with_name("boot")), os.environ.get("PYTHONPATH")])
    return {**os.environ, SPOOL_VARIABLE: str(spool), "PYTHONPATH": os.pathsep.join(path)}


def read_orders(spool: Path) -> Orders:
    return pickle.loads((spool / _ORDERS).read_bytes())


def start() -> None:
    spool = Path(os.environ.get(SPOOL_VARIABLE, os.devnull))
    if not (spool / _ORDERS).exists():
        return
    orders, emit = read_orders(spool), events.SpoolWriter(spool)
    installed = ExitStack()
    overwrites.join()

    def before_start(launch: Launch) -> None:
        if orders.halt_by and _is_hazardous(launch, orders):
            emit(events.Halted(launch.kernel or ""))
            _leave()

    def stop() -> None:
        try:
            installed.close()
        except Exception as error:
            emit(events.Failed(f"capturing launches failed: {error}"))

    try:
        installed.enter_context(Recorder(orders.plan, emit, before_start).installed())
    except UnraceError as error:
        emit(events.Failed(str(error)))
        _leave()
    atexit.register(stop)


def _is_hazardous(launch: Launch, orders: Orders) -> bool:
    from unrace.engine.result_cache import Checker
    from unrace.model.results import Report

    assert orders.halt_by is not None
    try:
        result = Checker(orders.plan.cache, global_memory=orders.global_memory).check(launch)
    except UnraceError:  # The report will say so.
        return False
    return orders.halt_by.apply(Report((result,))).verdict == "hazard"


def _leave() -> None:
    """At once: no exception can cross the driver, and the program must not be able to go on."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(1)
