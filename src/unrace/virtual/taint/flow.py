"""Where a value can flow within one Python function, judged from its source and ignoring statement order."""

import ast
import linecache
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from types import CodeType

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
Position = tuple[int | None, int | None, int | None, int | None]


@dataclass
class Flow:
    """What holds the value or something made from it.

    `seeds` are the expressions that yield it. `changed` are the names whose objects were changed in place.
    `decided` has, for each branch on it, the statements that the branch decides on.
    """

    seeds: set[ast.AST] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)
    decided: dict[ast.stmt | ast.expr, set[ast.AST]] = field(default_factory=dict)
    is_returned: bool = False

    def reaches(self, *expressions: ast.AST) -> bool:
        return any(
            node in self.seeds
            or (isinstance(node, ast.Name) and node.id in self.names)
            or (isinstance(node, ast.Attribute) and node.attr in self.attributes)
            for expression in expressions
            for node in ast.walk(expression)
        )

    def decides(self, node: ast.AST) -> bool:
        return any(node in nodes for nodes in self.decided.values())

    def size(self) -> int:
        return len(self.names) + len(self.attributes) + len(self.decided)

    def store(self, target: ast.AST, *, in_place: bool = False) -> None:
        match target:
            case ast.Name(id=name):
                self.names.add(name)
                self.changed.update([name] if in_place else [])
            case ast.Attribute(attr=name):
                self.attributes.add(name)
            case ast.Subscript(value=inner) | ast.Call(func=ast.Attribute(value=inner)):
                self.store(inner, in_place=True)
            case ast.Starred() | ast.Tuple() | ast.List():
                for item in ast.iter_child_nodes(target):
                    self.store(item)


class Scope:
    """One function, class body or module. `nodes` leaves out the insides of the definitions in it."""

    def __init__(self, root: ast.AST) -> None:
        self.parents: dict[ast.AST, ast.AST] = {}
        waiting = [root]
        while waiting:
            parent = waiting.pop()
            children = list(ast.iter_child_nodes(parent))
            self.parents.update(dict.fromkeys(children, parent))
            waiting += [child for child in children if not isinstance(child, _DEFINITIONS)]
        self.nodes = [node for node in self.parents if isinstance(node, ast.stmt | ast.expr)]

    def node_at(self, position: Position) -> ast.AST | None:
        """The smallest expression around an instruction. A statement's own instruction uses its header."""
        line, end_line, column, end_column = position
        if line is None or end_line is None or column is None or end_column is None:
            return None
        around = [
            node
            for node in self.nodes
            if (node.lineno, node.col_offset) <= (line, column)
            and (end_line, end_column) <= (node.end_lineno, node.end_col_offset)
        ]
        if not around:
            return None
        node = around[-1]  # Parents come before their children.
        return node if isinstance(node, ast.expr) else _header(node) or getattr(node, "value", node)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def spread(self, flow: Flow, modules: set[str]) -> None:
        """Grow `flow` until nothing more is reached. Calling a member of one of `modules` changes nothing."""
        size = -1
        while size != flow.size():
            size = flow.size()
            for node in self.nodes:
                self._follow(node, flow, modules)

    def _follow(self, node: ast.AST, flow: Flow, modules: set[str]) -> None:
        def takes(*values: ast.AST) -> bool:
            return flow.decides(node) or flow.reaches(*values)

        match node:
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    if takes(value, *([target.slice] if isinstance(target, ast.Subscript) else [])):
                        flow.store(target)
            case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() if node.value and takes(node.value):
                flow.store(node.target)
            case ast.With(items=items):
                for item in items:
                    if item.optional_vars and takes(item.context_expr):
                        flow.store(item.optional_vars)
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=receiver), args=args, keywords=keywords)):
                if _root(receiver) not in modules and (args or keywords) and takes(*args, *keywords):
                    flow.store(receiver, in_place=True)
            case ast.Return(value=value) | ast.Yield(value=value) | ast.YieldFrom(value=value) if value:
                flow.is_returned |= takes(value)
            case ast.FunctionDef() | ast.AsyncFunctionDef() if free_names(node) & flow.names:
                flow.names.add(node.name)
            case ast.IfExp(test=test) | ast.BoolOp(values=[test, *_]) if flow.reaches(test):
                flow.decided[node] = _inside(node, but=[test])
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                if flow.reaches(*node.generators):
                    flow.decided[node] = _inside(node, but=node.generators)
            case ast.stmt() if (header := _header(node)) and flow.reaches(header):
                if isinstance(node, ast.For | ast.AsyncFor):
                    flow.store(node.target)
                if node not in flow.decided:
                    flow.decided[node] = self._decided_by(node)

    def _decided_by(self, branch: ast.stmt) -> set[ast.AST]:
        """Its own statements and, if one of them jumps away, all that the jump can leave out."""
        header = set(ast.walk(_header(branch) or branch))
        inside = [node for node in self.nodes if branch in self.ancestors(node) and node not in header]
        loop = next((node for node in (branch, *self.ancestors(branch)) if isinstance(node, _LOOPS)), None)
        if any(isinstance(node, ast.Return) for node in inside):
            later: Iterable[ast.stmt | ast.expr] = self.nodes
        elif loop and any(isinstance(node, ast.Break | ast.Continue) for node in inside):
            later = (node for node in self.nodes if loop in self.ancestors(node))
        else:
            later = ()
        return {*inside, *(node for node in later if node.lineno > (branch.end_lineno or 0))}


@cache
def scope_of(code: CodeType, file: str) -> Scope | None:
    """None for a lambda, a comprehension or code with no source. Code compares equal across files."""
    tree = _parse(file)
    if tree is None or code.co_name == "<module>":
        return Scope(tree) if tree else None
    for node in ast.walk(tree):
        if isinstance(node, _DEFINITIONS) and node.name == code.co_name:
            first = node.decorator_list[0] if node.decorator_list else node
            if first.lineno == code.co_firstlineno:
                return Scope(node)
    return None


def functions_in(file: str) -> list[ast.AST]:
    nodes = ast.walk(tree) if (tree := _parse(file)) else ()
    return [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]


@cache
def _parse(file: str) -> ast.Module | None:
    try:
        return ast.parse(source) if (source := "".join(linecache.getlines(file))) else None
    except (SyntaxError, ValueError):
        return None


def _header(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.If(test=header) | ast.While(test=header) | ast.Match(subject=header):
            return header
        case ast.For(iter=header) | ast.AsyncFor(iter=header):
            return header
    return None


def _inside(node: ast.AST, but: Iterable[ast.AST]) -> set[ast.AST]:
    return set(ast.walk(node)).difference([node], *map(ast.walk, but))


def _root(node: ast.AST) -> str | None:
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


@cache
def free_names(function: ast.AST) -> set[str]:
    nodes = list(ast.walk(function))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    own = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    return {node.id for node in names} - own - {node.arg for node in nodes if isinstance(node, ast.arg)}
