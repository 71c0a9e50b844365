"""Which launches hang on a value that the program read but that was never computed.

A read taints an expression in each frame that the value is returned to, and `flow` spreads that through the
frame's source. A launch is in doubt if any call on its stack takes something tainted, or is under a branch on
it. Attributes are tainted by name, on every object. A value that is passed down to a function which stores
it elsewhere, or that goes through a file or a queue, is not followed.
"""

import ast
import inspect
import itertools
import sys
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType, FunctionType, ModuleType
from typing import Any

from unrace.model.results import Gap
from unrace.virtual.taint.flow import Flow, Scope, free_names, functions_in, scope_of

_PASS_THROUGH = {"torch", "triton", "numpy", "unrace", "_pytest", "pluggy", "xdist", *sys.stdlib_module_names}


@dataclass(frozen=True)
class Read:
    """The program's line that read something, and `what` was not computed."""

    what: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line} reads {self.what}"


@dataclass
class _Taints:
    """All that one read has reached. Frames are kept only while they run."""

    frames: dict[FrameType, Flow] = field(default_factory=dict)
    globals: dict[str, set[str]] = field(default_factory=dict)
    attributes: set[str] = field(default_factory=set)
    fixtures: set[str] = field(default_factory=set)
    searched: set[tuple[str, int, int]] = field(default_factory=set)
    is_lost: bool = False

    def flow_in(self, frame: FrameType) -> Flow:
        flow, code = self.frames.get(frame) or Flow(), frame.f_code
        flow.names |= self.globals.get(code.co_filename, set()).difference(code.co_varnames)
        flow.names |= self.fixtures.intersection(code.co_varnames[: code.co_argcount])
        flow.attributes |= self.attributes
        return flow

    def is_live(self) -> bool:
        return bool(self.frames or self.globals or self.attributes or self.fixtures or self.is_lost)


class Dependence:
    def __init__(self) -> None:
        self._taints: dict[Read, _Taints] = {}

    def read(self, what: str) -> tuple[Read, list[Gap]]:
        """Note a read by the running code. The gaps are branches on it that may leave launches out."""
        stack = list(_stack())
        self._drop_finished()
        read = Read(what, stack[0].f_code.co_filename, stack[0].f_lineno) if stack else Read(what, "", 0)
        taints = self._taints.setdefault(read, _Taints())
        gaps: list[Gap] = []
        is_returned, changes_arguments = True, False
        for frame in stack:
            scope, node = _place(frame)
            if scope is None or node is None:
                taints.is_lost |= (
                    not frame.f_code.co_name.startswith("<") or frame.f_locals is frame.f_globals
                )
                continue
            flow = taints.frames[frame] = taints.flow_in(frame)
            flow.seeds.update([node] if is_returned else [])
            for argument in getattr(node, "args", ()) if changes_arguments else ():
                flow.store(argument, in_place=True)
            _spread(frame, scope, flow, taints)
            gaps += [*_branches(frame, flow, read), *_branches_elsewhere(frame, taints, read)]
            is_returned = flow.is_returned
            changes_arguments = not flow.changed.isdisjoint(inspect.getargs(frame.f_code).args)
            if is_returned and _package(frame.f_back) == "_pytest":  # A fixture is passed on by its name.
                taints.fixtures.add(frame.f_code.co_name)
            if not is_returned and not changes_arguments:
                break
        return read, gaps

    def doubt(self) -> Read | None:
        """The read that a launch by the running code may hang on."""
        if not self._taints:
            return None
        stack = list(_stack())
        self._drop_finished()
        for read, taints in self._taints.items():
            if taints.is_lost or any(_call_is_tainted(frame, taints) for frame in stack):
                return read
        return None

    def _drop_finished(self) -> None:
        running = {frame for top in sys._current_frames().values() for frame in _stack(top)}
        for read, taints in list(self._taints.items()):
            for frame in taints.frames.keys() - running:
                if not frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
                    del taints.frames[frame]
            if not taints.is_live():
                del self._taints[read]


def is_explaining_failure() -> bool:
    """Whether pytest is printing a value for its own report, which the program never sees."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    return any(module.startswith(("_pytest._io", "_pytest.assertion.util")) for module in modules)


def _is_program(module: str) -> bool:
    return module.partition(".")[0] not in _PASS_THROUGH or module.startswith("unrace.kernels")


def _package(frame: FrameType | None) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0] if frame else ""


def _stack(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The program's own frames, innermost first."""
    frame = frame or sys._getframe()
    while frame:
        if _is_program(str(frame.f_globals.get("__name__"))):
            yield frame
        frame = frame.f_back


def _place(frame: FrameType) -> tuple[Scope | None, ast.AST | None]:
    code = frame.f_code
    scope = scope_of(code, code.co_filename)
    position = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None))
    return scope, scope.node_at(position) if scope else None


def _spread(frame: FrameType, scope: Scope, flow: Flow, taints: _Taints) -> None:
    code = frame.f_code
    visible = {**frame.f_globals, **frame.f_locals}
    scope.spread(flow, {name for name, value in visible.items() if isinstance(value, ModuleType)})
    taints.attributes |= flow.attributes
    if outer := flow.names.difference(code.co_varnames, code.co_cellvars):
        taints.globals.setdefault(code.co_filename, set()).update(outer)


def _call_is_tainted(frame: FrameType, taints: _Taints) -> bool:
    flow = taints.flow_in(frame)
    if not (flow.seeds or flow.names or flow.attributes):
        return False
    scope, call = _place(frame)
    if scope is None or call is None:
        return False
    _spread(frame, scope, flow, taints)
    # The call's own result comes too late to matter, unless the read was in a launch's grid or heuristic.
    inputs = [call] if _is_launch(call) else list(ast.iter_child_nodes(call))
    return flow.decides(call) or flow.reaches(*inputs)


def _branches(frame: FrameType, flow: Flow, read: Read) -> Iterator[Gap]:
    visible = {**frame.f_globals, **frame.f_locals}
    for branch, nodes in flow.decided.items():
        if _may_launch(nodes, visible, set()):
            reason = f"this branch may leave out launches, because it tests a made-up value: {read}"
            yield Gap(reason, frame.f_code.co_filename, branch.lineno)


def _branches_elsewhere(frame: FrameType, taints: _Taints, read: Read) -> Iterator[Gap]:
    """The file's other functions may test an attribute or a global later, with no launch to tell us."""
    file = frame.f_code.co_filename
    names = taints.globals.get(file, set())
    if (file, len(names), len(taints.attributes)) in taints.searched or not (names or taints.attributes):
        return
    taints.searched.add((file, len(names), len(taints.attributes)))
    for function in functions_in(file):
        flow = Flow(names=names & free_names(function), attributes=set(taints.attributes))
        if flow.reaches(function):
            Scope(function).spread(flow, set())
            yield from _branches(frame, flow, read)


def _may_launch(nodes: Iterable[ast.AST], visible: dict[str, Any], seen: set[Any]) -> bool:
    """Whether a call among `nodes` is `kernel[grid](...)`, or leads to one, to a model or to autograd."""
    for call in nodes:
        if not isinstance(call, ast.Call):
            continue
        callee = _resolve(call.func, visible)
        owner, _, name = ast.unparse(call.func).rpartition(".")
        is_model = hasattr(callee, "forward") or (owner == "self" and callee is None)
        if _is_launch(call) or is_model or name in ("apply", "backward"):
            return True
        if not isinstance(callee, FunctionType) or not _is_program(str(callee.__module__)) or callee in seen:
            continue
        seen.add(callee)
        callee = inspect.unwrap(callee)
        scope = scope_of(callee.__code__, callee.__code__.co_filename)
        inner = {**callee.__globals__, "self": visible.get(owner)}
        if scope is None or _may_launch(scope.nodes, inner, seen):
            return True
    return False


def _is_launch(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript)


def _resolve(node: ast.AST, visible: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        member = inspect.getattr_static(_resolve(node.value, visible), node.attr, None)
        return getattr(member, "__func__", member)
    return visible.get(node.id) if isinstance(node, ast.Name) else None
