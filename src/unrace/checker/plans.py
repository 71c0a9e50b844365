"""The choices that one run makes, and the other runs that they call for.

A run guesses each branch on unknown data, and picks which thread's flag operation goes next. Every other
guess is run. So is every other order of two flag operations that conflict, as in dynamic partial-order
reduction (Flanagan and Godefroid, 2005), unless there are too many; then three fixed orders stand for them.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

Actor = tuple[int, int]  # a CTA, and a mask of its threads


class Policy(Enum):
    IN_TURN = auto()
    FIRST_TO_LAST = auto()
    LAST_TO_FIRST = auto()


class Plan(NamedTuple):
    """How the first guesses fall, and who takes the first turns. `policy` deals the turns after those."""

    flips: tuple[bool, ...] = ()
    turns: tuple[Actor, ...] = ()
    policy: Policy = Policy.IN_TURN
    is_reordered: bool = False  # it differs from an earlier plan only in its turns
    overtakes: bool = False  # threads that skip a flag operation do not wait for those that make it


@dataclass(slots=True)
class Turn:
    """`actor` went when `rivals` could have, and read or wrote these words."""

    actor: Actor
    rivals: tuple[Actor, ...]
    read: list[Hashable]
    written: list[Hashable]
    stores: bool = False  # it ends the flag's chain of releases
    was_in_vain: bool = False  # a poll that changed nothing, and that is made again after any later write


class Plans:
    """Hands out each plan once. `is_exhaustive` stays true while no order of turns has been left out."""

    def __init__(self, most_orders: int) -> None:
        self.is_exhaustive = True
        self._orders_left = most_orders
        self._overtaken: set[tuple[bool, ...]] = set()
        self._taken: set[tuple[object, tuple[Actor, ...]]] = set()

    def other_guesses(self, plan: Plan, guessed: list[bool]) -> Iterator[Plan]:
        for index in range(len(plan.flips), len(guessed)):
            yield plan._replace(flips=(*guessed[:index], True))

    def other_orders(self, plan: Plan, turns: list[Turn] | None, may_be_overtaken: bool) -> Iterator[Plan]:
        """`turns` is None if there were too many to keep."""
        actors = tuple(turn.actor for turn in turns or ())
        family = plan.flips, plan.overtakes
        if may_be_overtaken and plan.flips not in self._overtaken:
            self._overtaken.add(plan.flips)
            yield Plan(plan.flips, is_reordered=True, overtakes=True)
        self._taken.update((family, actors[:length]) for length in range(len(actors) + 1))
        prefixes = [(*actors[:at], rival) for at, rival in _reversals(turns or [])]
        if not plan.is_reordered and (turns is None or prefixes):
            yield from (Plan(plan.flips, (), each, True) for each in Policy if each is not plan.policy)
        self.is_exhaustive &= turns is not None
        for prefix in prefixes:
            if (family, prefix) not in self._taken:
                self._taken.add((family, prefix))
                self._orders_left -= 1
                if self._orders_left < 0:
                    self.is_exhaustive = False
                    return
                yield Plan(plan.flips, prefix, Policy.FIRST_TO_LAST, True, plan.overtakes)


def _reversals(turns: list[Turn]) -> Iterator[tuple[int, Actor]]:
    """Where another actor must go first for two conflicting turns to change places."""
    last_write: dict[Hashable, list[int]] = defaultdict(list)
    reads_since: dict[Hashable, list[int]] = defaultdict(list)
    polls: dict[Hashable, list[int]] = defaultdict(list)
    for later, turn in enumerate(turns):
        conflicts = {at for word in (*turn.read, *turn.written) for at in last_write[word]}
        conflicts.update(at for word in turn.written for at in reads_since[word] if not turn.was_in_vain)
        # A poll in vain may still have acquired what it would miss after this store.
        conflicts.update(at for word in turn.written if turn.stores for at in polls.pop(word, ()))
        for at in sorted(conflicts):
            if not _overlap(turns[at].actor, turn.actor):
                own = [rival for rival in turns[at].rivals if _overlap(rival, turn.actor)]
                yield from ((at, rival) for rival in own or turns[at].rivals)
        if turn.was_in_vain:
            for word in filter(last_write.get, (*turn.read, *turn.written)):
                polls[word].append(later)
            continue
        for word in turn.read:
            reads_since[word].append(later)
        for word in turn.written:
            last_write[word], reads_since[word] = [later], []


def _overlap(a: Actor, b: Actor) -> bool:
    return a[0] == b[0] and bool(a[1] & b[1])
