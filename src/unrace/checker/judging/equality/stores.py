"""Decides whether two racing stores write the same value.

The code alone is tried first. Failing that, the launch is run again with its data followed. It can miss a
difference that a class's first CTA lacks only because one of its indices is zero and multiplies unknown data,
and one that two hashes hide by colliding.
"""

from collections.abc import Iterable

from unrace.checker.judging.dataflow.dependences import Dependences
from unrace.checker.judging.equality.comparing import Likeness
from unrace.checker.judging.equality.from_code import FromCode
from unrace.checker.judging.equality.from_runs import Budget, FromRuns
from unrace.checker.judging.equality.races import Race
from unrace.checker.outcomes import Run
from unrace.ir import ops
from unrace.ir.ops import Op
from unrace.model.errors import InputError

_PLAIN = (ops.Store, ops.AsyncCopy, ops.MatrixTransfer, ops.TensorTransfer, ops.FragmentTransfer)


class Stores:
    def __init__(self, dependences: Dependences, runs: list[Run]) -> None:
        self.dependences, self.runs, self.budget = dependences, runs, Budget()
        self._stores: list[Op] = []

    def expect(self, stores: Iterable[Op]) -> None:
        """Only these can be compared. They are numbered, and followed, together."""
        if new := [op for op in dict.fromkeys(stores) if _has_data(op) and op not in self._stores]:
            self._stores = [*self._stores, *new]
            self._code = FromCode(self.dependences, self._stores, self.runs)
            self._runs = FromRuns(self.dependences, self._stores, self.budget)

    def compare(self, race: Race) -> Likeness:
        if not all(map(_has_data, race.stores)):
            return Likeness.DIFFERENT
        clusters = {race.run.cluster_of[access.cta] for access in (race.first, race.second)}
        by_running = self._runs.within_a_cluster if len(clusters) == 1 else self._runs.between_clusters
        try:
            return self._code.compare(race) or by_running(race) or Likeness.UNKNOWN
        except InputError:  # The data depends on a parameter that was not given.
            return Likeness.UNKNOWN


def _has_data(op: Op) -> bool:
    """Whether what it stores can be compared. An MMA's, an atomic's or a bulk load's cannot."""
    if isinstance(op, ops.BulkCopy):
        return op.to_space is ops.StateSpace.GLOBAL and not op.reduction
    return isinstance(op, _PLAIN) or (isinstance(op, ops.RemoteStore) and not op.reduction)
