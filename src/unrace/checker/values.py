"""What a register holds: one integer, an integer for each thread and cluster, or something unknown.

Equal values are one object, so an instruction that meets the same operands again is a dictionary lookup.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unrace.ir.ops import Op
from unrace.model.threads import WARP

Array = NDArray[Any]  # always uint64; NumPy's stubs lose that in arithmetic with Python integers
MASK64 = (1 << 64) - 1
MAX_ELEMENTS = 1 << 19
_MAX_MEMO_ENTRIES = 1 << 14
_MAX_POOL_BYTES = 64 << 20
_MAX_SOURCES = 16


class Varying:
    """`array` has a row for each cluster and a column for each thread, or just one where all agree.

    With several rows it has just a warp's columns if every warp has the same, so read it through `at`.
    """

    __slots__ = ("array", "by_cluster", "by_thread")

    def __init__(self, array: Array) -> None:
        self.array = array
        self.by_cluster = array.shape[0] > 1
        self.by_thread = array.shape[1] > 1

    def at(self, threads: Any) -> Array:
        return self.array[:, threads % self.array.shape[1]]


class Sameness(IntEnum):
    """Among which threads an unknown value is known to be the same."""

    NONE = 0
    WARP = 1
    CTA = 2


@dataclass(frozen=True, eq=False, slots=True)
class Source:
    """Where an unknown value comes from. Giving the `missing` argument, or tracking the values of the stores
    in `needs`, would make it known."""

    description: str
    instruction: Op | None = None
    missing: str = ""
    needs: frozenset[Op] = frozenset()

    def unknown(self, sameness: Sameness) -> "Unknown":
        return Unknown(frozenset([self]), sameness)


@dataclass(eq=False, slots=True)
class Unknown:
    """An unknown predicate is still true where `at_least` is, and false where `at_most` is."""

    sources: frozenset[Source]
    sameness: Sameness = Sameness.NONE
    at_least: "int | Varying" = 0
    at_most: "int | Varying" = 1
    opposite: "Unknown | None" = None


Known = int | Varying
Value = int | Varying | Unknown
UNDEFINED = Unknown(frozenset([Source("a register that nothing has written")]), Sameness.CTA)


class TooWide(Exception):
    """A value varies by both thread and cluster, and there are too many clusters to hold it."""


class Memo(dict[Any, Any]):
    """`memo[a, b]` is `compute(a, b)`, computed once."""

    __slots__ = ("compute",)

    def __init__(self, compute: Callable[..., Any]) -> None:
        self.compute = compute

    def __missing__(self, key: Any) -> Any:
        value = self.compute(*key) if type(key) is tuple else self.compute(key)
        if len(self) > _MAX_MEMO_ENTRIES:
            self.clear()
        self[key] = value
        return value


class _PoolMemo(Memo):
    """A result that holds only for the class being run is forgotten when the next run begins."""

    __slots__ = ("pool",)

    def __init__(self, compute: Callable[..., Any], pool: "Pool") -> None:
        self.compute, self.pool = compute, pool

    def __missing__(self, key: Any) -> Any:
        before = self.pool.narrowings
        value = Memo.__missing__(self, key)
        if self.pool.narrowings != before:
            self.pool.passing.append((self, key))
        return value


class Action:
    """`action[a, b]` is `compute(a, b)`, every time."""

    __slots__ = ("compute",)

    def __init__(self, compute: Callable[..., Any]) -> None:
        self.compute = compute

    def __getitem__(self, key: Any) -> Any:
        return self.compute(*key) if type(key) is tuple else self.compute(key)


class Pool:
    """Makes values, and holds the memos that refer to them. It forgets everything when it grows too large."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._values: dict[tuple[bytes, int], Known] = {}
        self._memos: dict[Any, Memo] = {}
        self._bytes = 0
        self._sort_out: Callable[[list[Array]], int | None] = lambda _: None
        self.elements = 0
        self.narrowings = 0
        self.passing: list[tuple[Memo, Any]] = []
        self.with_sameness = self.memo("sameness", lambda: _with_sameness)

    def of(self, array: NDArray[Any]) -> Known:
        if array.dtype != np.uint64:
            array = array.astype(np.uint64)
        if array.shape[0] > 1 and array.shape[1] > 1:
            if (array == array[:1]).all():
                array = array[:1].copy()
            elif (array == array[:, :1]).all():
                array = array[:, :1].copy()
            elif _repeats_each_warp(array):
                array = array[:, :WARP].copy()
        if array.shape[0] == 1 and 1 < array.shape[1] < self._threads:
            array = np.tile(array, self._threads // WARP)
        data = array.tobytes()
        self.elements += array.size
        value = self._values.get((data, array.shape[0]))
        if value is None:
            if data == data[:8] * array.size:
                return int(array[0, 0])
            self._bytes += len(data) + 400
            if self._bytes > _MAX_POOL_BYTES:
                self._forget()
            stored = np.frombuffer(data, np.uint64).reshape(array.shape)
            value = self._values[data, array.shape[0]] = Varying(stored)
        return value

    def apply(self, function: Callable[..., Any], *operands: Value) -> Value:
        """`function` must work on integers and on arrays alike."""
        for operand in operands:
            if type(operand) is not int:
                break
        else:
            return int(function(*operands))
        arguments: list[Any] = []
        rows = columns = 1
        for operand in operands:
            if isinstance(operand, Varying):
                arguments.append(operand.array)
                rows = operand.array.shape[0] if operand.by_cluster else rows
                columns = max(columns, operand.array.shape[1])
            elif isinstance(operand, Unknown):
                return unknown_from(operands)
            else:
                arguments.append(operand)
        if rows > 1 and columns > 1:
            arguments = self._fitted(arguments, rows)
        result = function(*arguments)
        return self.of(result) if isinstance(result, np.ndarray) else int(result)

    def memo(self, name: Any, make: Callable[[], Callable[..., Any]]) -> Memo:
        """The memo of this name, shared by every instruction that computes the same."""
        if name not in self._memos:
            self._memos[name] = _PoolMemo(make(), self)
        return self._memos[name]

    def choose(self, condition: Value, chosen: Value, other: Value) -> Value:
        if type(condition) is int:
            return chosen if condition else other
        if chosen is other or other is UNDEFINED:
            return chosen
        return other if chosen is UNDEFINED else self.apply(where, condition, chosen, other)

    def begin_run(self, sort_out: Callable[[list[Array]], int | None]) -> None:
        """`sort_out` may narrow the class until some arrays agree in it, and then gives its first row."""
        self._sort_out = sort_out
        while self.passing:
            memo, key = self.passing.pop()
            memo.pop(key, None)

    def _fitted(self, arguments: list[Any], rows: int) -> list[Any]:
        """Keeps one warp's columns, or one cluster's row, where that is enough."""
        arrays = [each for each in arguments if isinstance(each, np.ndarray)]
        is_narrow = all(_repeats_each_warp(each) for each in arrays if each.shape[1] > 1)
        row = self._sort_out([] if is_narrow else [each for each in arrays if len(each) > 1])
        columns = np.arange(WARP if is_narrow else self._threads)
        if row is None and rows * len(columns) > MAX_ELEMENTS:
            raise TooWide
        self.narrowings += row is not None

        def fit(array: Array) -> Array:
            array = array if row is None or len(array) == 1 else array[row : row + 1]
            return array if array.shape[1] in (1, len(columns)) else array[:, columns % array.shape[1]]

        return [fit(each) if isinstance(each, np.ndarray) else each for each in arguments]

    def _forget(self) -> None:
        self._values.clear()
        self._bytes = 0
        for memo in self._memos.values():
            memo.clear()


def _repeats_each_warp(array: Array) -> bool:
    return array.shape[1] % WARP == 0 and bool((array[:, WARP:] == array[:, :-WARP]).all())


def where(condition: Any, chosen: Any, other: Any) -> Any:
    if not isinstance(condition, np.ndarray):
        return chosen if condition else other
    return np.where(condition, np.asarray(chosen, np.uint64), np.asarray(other, np.uint64))


def sameness_of(value: Value) -> Sameness:
    if isinstance(value, Unknown):
        return value.sameness
    if isinstance(value, int) or not value.by_thread:
        return Sameness.CTA
    array = value.array
    whole_warps = array.shape[1] % 32 == 0 and array.shape[0] == 1
    return (
        Sameness.WARP
        if whole_warps and (array.reshape(-1, 32) == array[0, ::32, None]).all()
        else Sameness.NONE
    )


def unknown_from(operands: Iterable[Value]) -> Unknown:
    sources: frozenset[Source] = frozenset()
    sameness = Sameness.CTA
    for operand in operands:
        if isinstance(operand, Unknown) and len(sources) < _MAX_SOURCES:
            sources = sources | operand.sources if sources else operand.sources
        sameness = sameness and min(sameness, sameness_of(operand))
    return Unknown(sources, sameness)


def _with_sameness(value: Unknown, sameness: Sameness) -> Unknown:
    return value if value.sameness >= sameness else Unknown(value.sources, sameness)
