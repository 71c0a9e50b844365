"""Follows what some threads get from loads that race."""

from collections.abc import Mapping

import numpy as np

from unrace.checker.judging.dataflow.dependences import Dependences
from unrace.checker.judging.dataflow.domain import Array
from unrace.checker.judging.dataflow.marks import EVERY_BYTE, SURE
from unrace.checker.judging.dataflow.replay import Step
from unrace.checker.judging.dataflow.taint import Followed, Taint, follow
from unrace.checker.outcomes import Party
from unrace.ir.ops import Op
from unrace.model.threads import members


def follow_racing_reads(dependences: Dependences, readers: Mapping[Op, int]) -> Followed:
    """`readers` gives the threads that race at each load. They are taken to race each time that they run
    it."""
    return follow(dependences, list(readers), lambda sources: _RacingReads(dependences, sources, readers))


class _RacingReads(Taint):
    def __init__(self, dependences: Dependences, sources: dict[Op, int], readers: Mapping[Op, int]) -> None:
        super().__init__(dependences.kernel, dependences, sources)
        self.readers = readers

    def touch_memory(self, step: Step) -> list[Array]:
        results, ran = super().touch_memory(step), step.ran
        if ran.origin not in self.sources or not (racing := ran.mask & self.readers[ran.origin]):
            return results
        mark = self.sources[ran.origin]
        self.reads.setdefault(mark, Party(ran.origin, ran.cta, racing))
        marks = np.zeros_like(self.nothing)
        marks[0, members(racing)] = (mark | SURE) * EVERY_BYTE
        return [self.domain.combine(result, marks) for result in results]
