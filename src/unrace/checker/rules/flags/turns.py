"""Whose flag operation goes next, and which threads are only spinning.

Threads stop at each flag operation until nothing else can run, so that the run's plan alone decides the order
of these operations. Threads that come back to one in the same state, with nothing changed that they have
read, would only repeat themselves; they sleep until one of those words changes.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from functools import cached_property
from itertools import count

from unrace.checker.plans import Actor, Policy, Turn
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.simt.scheduler import Obstacle, Scheduler
from unrace.checker.simt.segments import LANES, Group, Segment, deciding_registers
from unrace.checker.values import Memo, Unknown
from unrace.ir.ops import Op
from unrace.model.threads import WARP, ones, rounded_out

_MAX_RIVALS, _MAX_TURNS_KEPT = 12, 400
# The first few that a word wakes see it at once. Later ones go last, or a crowd would poll at every change.
_PROMPT_WAKES = 8
_SOON, _USUAL, _LAST = range(3)
_DIRECTIONS = {Policy.IN_TURN: 0, Policy.FIRST_TO_LAST: 1, Policy.LAST_TO_FIRST: -1}
# A loop with more in it than its poll may yet end for another reason, so it is given this many more trips.
_PATIENCE = 8
_TRIES_BEFORE_YIELDING = 64
_WAITING = Obstacle("its turn", "the check stopped")


class _Visit:
    """The state in which some threads last came to an operation, and the versions read since."""

    def __init__(self, state: object, tries: int) -> None:
        self.state, self.tries = state, tries
        self.seen: dict[Hashable, int] = {}
        self.turns: list[Turn] = []


class Turns:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.scheduler = machine, machine.unit(Scheduler)
        self.scheduler.first_resorts.append(self._next)
        self.scheduler.last_resorts.append(self._retry_patient)

    @cached_property
    def _deciding(self) -> Memo:
        slots = deciding_registers(self.scheduler.segments)
        return Memo(lambda segment: [slot for slot in ones(slots[segment]) if slot != LANES])

    def reset(self) -> None:
        self._queue: list[tuple[tuple[int, ...], Group]] = []
        self._granted: Group | None = None
        self._taken, self._numbers = 0, count()
        self._versions: Counter[Hashable] = Counter()
        self._wakes: Counter[Hashable] = Counter()
        self._visits: dict[Lanes, dict[Op, _Visit]] = defaultdict(dict)
        self._watchers: dict[Hashable, list[Group]] = defaultdict(list)
        self._asleep: dict[Group, bool] = {}  # whether each is patient
        self._retries = 0
        self._bystanders: Counter[int] = Counter()  # a mask for each CTA

    def note_bystanders(self, group: Group, running: Lanes) -> None:
        """Those in the group or the warp of the running threads cannot go first in this run."""
        self.machine.run.may_be_overtaken |= bool(self._bystanders[running.cta] & running.mask)
        self._bystanders[running.cta] |= (group.lanes.mask | rounded_out(running.mask, WARP)) & ~running.mask

    def may_go(
        self, group: Group, resume: Segment, op: Op, only_polls: bool, why: Callable[[], Obstacle]
    ) -> bool:
        """If not, the group is blocked, and comes back here in its turn."""
        if self._granted is group:
            self._granted = None
            return True
        live = (group.registers[slot] for slot in self._deciding[resume])
        state = (
            only_polls or self.scheduler.changes,
            [None if type(each) is Unknown else each for each in live],
        )
        last = self._visits[group.lanes].get(op)
        is_stale = last is not None and all(self._versions[word] == seen for word, seen in last.seen.items())
        visit = self._visits[group.lanes][op] = _Visit(state, last.tries + 1 if last and is_stale else 0)
        group.earlier = None  # it is not endless: another thread may yet set the flag
        if last and is_stale and last.state == state:
            self.scheduler.block(group, resume, op, why)
            self._asleep[group], visit.tries = not only_polls, 0
            for turn in last.turns if only_polls else ():
                turn.was_in_vain = True
            for word in last.seen:
                self._watchers[word].append(group)
            return False
        self.scheduler.block(group, resume, op, lambda: _WAITING)
        yields = only_polls and visit.tries >= _TRIES_BEFORE_YIELDING
        if yields and self._queue:
            self.machine.gap(
                op, "this poll gives up after very many tries, and what follows then is not checked"
            )
        self._enqueue(group, _LAST if yields else _USUAL)
        return False

    def touched(self, lanes: Lanes, word: Hashable, *, writes: bool, stores: bool) -> None:
        """The threads whose turn it is are about to read this word, or write it."""
        for visit in self._visits[lanes].values():
            visit.seen.setdefault(word, self._versions[word])
        if turns := self.machine.run.turns:
            (turns[-1].written if writes else turns[-1].read).append(word)
            turns[-1].stores = stores
            for visit in self._visits[lanes].values():
                visit.turns.append(turns[-1])

    def changed(self, word: Hashable) -> None:
        self._versions[word] += 1
        self._retries = 0
        self.scheduler.changes += 1
        is_in_turn = self.machine.plan.policy is Policy.IN_TURN
        is_crowd = len(self._queue) + len(self._asleep) > _MAX_RIVALS
        for group in self._watchers.pop(word, ()):
            if self._asleep.pop(group, None) is not None:
                self._wakes.update((word, group.lanes))
                is_late = self._wakes[word] > _PROMPT_WAKES or (is_crowd and self._wakes[group.lanes] > 1)
                self._enqueue(group, _LAST if is_late else _SOON if is_in_turn else _USUAL)

    def _enqueue(self, group: Group, urgency: int) -> None:
        sign = 0 if urgency == _LAST else _DIRECTIONS[self.machine.plan.policy]
        key = urgency, sign * group.cta.index, sign * group.lanes.first, next(self._numbers)
        heapq.heappush(self._queue, (key, group))

    def _next(self) -> bool:
        if not self._queue:
            return False
        if self.scheduler.release_joins(1 if self.machine.plan.overtakes else WARP):
            return True
        run, planned = self.machine.run, self.machine.plan.turns[self._taken : self._taken + 1]
        chosen = (
            next((entry for entry in self._queue if _actor(entry[1]) in planned), None) if planned else None
        )
        if chosen:
            self._queue.remove(chosen)
            heapq.heapify(self._queue)
        _, group = chosen or heapq.heappop(self._queue)
        self._taken, run.took_turns = self._taken + 1, True
        if len(self._queue) > _MAX_RIVALS or (self._queue and self._taken > _MAX_TURNS_KEPT):
            run.turns = None
        elif run.turns is not None:
            run.turns.append(Turn(_actor(group), tuple(_actor(rival) for _, rival in self._queue), [], []))
        self._granted = group
        self.scheduler.wake([group])
        return True

    def _retry_patient(self) -> bool:
        patient = [group for group, is_patient in self._asleep.items() if is_patient]
        self._retries += 1
        if not patient or self._retries > _PATIENCE:
            return False
        for group in patient:
            del self._asleep[group]
            self._enqueue(group, _USUAL)
        return True


def _actor(group: Group) -> Actor:
    return group.cta.index, group.lanes.mask
