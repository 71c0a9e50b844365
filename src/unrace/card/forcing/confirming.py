"""Forcing one launch's races to happen: find a plan that fails, shrink it, and count.

The right output is that of the repaired kernel, since a race can go the wrong way on every plain launch.
A plan counts only if the repaired kernel is still right under it.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from unrace.card.actions import Plan
from unrace.card.forcing.plans import plans_for, smaller_plans
from unrace.card.forcing.rewriting import rewrite
from unrace.card.outcomes import Confirmation
from unrace.card.replay.isolation import ChildEnded
from unrace.card.replay.repeater import LaunchFault, Trial
from unrace.card.replay.safety import require_same_registers
from unrace.card.replay.session import Session
from unrace.model.errors import ToolError, UnraceError
from unrace.model.launch import Launch
from unrace.model.results import Finding, Result
from unrace.repair.listing import Listing
from unrace.repair.search import NoRepair, Search, edited

_TRIAL_RUNS = 20
_KEPT_SHARE = 0.98


@dataclass(frozen=True)
class _Tally:
    wrong: int
    runs: int
    fault: str = ""

    @property
    def rate(self) -> float:
        return self.wrong / self.runs


class Confirmer:
    """`launch` is resolved and known to be bounded; `result` is its check."""

    def __init__(
        self, session: Session, launch: Launch, result: Result, runs: int, *, strict: bool = False
    ) -> None:
        self._session, self._launch, self._runs = session, launch, runs
        self._racy = Listing(launch.ptx, launch.kernel, launch.ptx_name)
        self._repaired = repaired_in_place(launch, self._racy, strict)
        self._right = _trial(self._repaired or self._racy, ())
        try:
            outcomes = session.run(self._right, _TRIAL_RUNS)
        except LaunchFault as fault:
            raise ToolError(
                f"{launch.kernel} dies on the GPU with no plan applied ({fault}); unknown buffers "
                "hold random floats, so give those that hold indices with --arg"
            ) from None
        self._expected = Counter(outcomes).most_common(1)[0][0]
        # A buffer that varies for another reason, such as float atomics, says nothing about the race.
        varies_anyway = self._repaired or any(each.kind == "nondeterminism" for each in result.findings)
        steady = [len(set(column)) == 1 for column in zip(*outcomes, strict=True)]
        self._slots = [slot for slot, is_steady in enumerate(steady) if is_steady or not varies_anyway]
        self._plain = self.count((), runs)

    def confirm(self, finding: Finding, plan: Plan | None = None) -> Confirmation:
        """With a `plan`, only that one is run."""
        if plan is None:
            plan, tally, tried = self._search(plans_for(finding, self._launch, self._racy))
        else:
            tally, tried = self.count(plan, self._runs), 1
        control = self.count(plan, self._runs, self._repaired).wrong if self._repaired else None
        difference = None
        if tally.wrong and not tally.fault:
            wrong = _trial(self._racy, plan)
            difference = self._session.difference(self._right, self._expected, wrong, self._slots, self._runs)
        return Confirmation(
            self._launch,
            finding,
            tally.runs,
            tally.wrong,
            self._plain.wrong,
            control,
            plan,
            tried,
            difference,
            tally.fault,
        )

    def count(
        self, plan: Plan, runs: int, listing: Listing | None = None, ptxas_options: Sequence[str] = ()
    ) -> _Tally:
        trial = _trial(listing or self._racy, plan, ptxas_options)
        try:
            outcomes = self._session.run(trial, runs)
        except LaunchFault as fault:
            return _Tally(1, 1, str(fault))
        wrong = sum(any(each[slot] != self._expected[slot] for slot in self._slots) for each in outcomes)
        return _Tally(wrong, runs)

    def _search(self, plans: list[Plan]) -> tuple[Plan, _Tally, int]:
        """The plan that fails most often, its full count, and how many were tried."""
        best: Plan = ()
        most, tried = self._plain, 0
        for plan in plans:
            if most.rate == 1:
                break
            if trial := self._attempt(plan, _TRIAL_RUNS):
                tried += 1
                if trial.rate > most.rate and self._spares_the_repair(plan):
                    best, most = plan, trial
        if not best or most.fault:
            return best, most, tried
        # A plan that was shrunk until it only just works gives way to the one that it came from.
        for plan in dict.fromkeys([self._shrunk(best, most.rate), best]):
            tally = self.count(plan, self._runs)
            if tally.rate >= _KEPT_SHARE * most.rate:
                break
        return (plan, tally, tried) if tally.rate > self._plain.rate else ((), self._plain, tried)

    def _shrunk(self, plan: Plan, rate: float) -> Plan:
        for smaller in smaller_plans(plan):
            if (tally := self._attempt(smaller, 2 * _TRIAL_RUNS)) and tally.rate >= rate:
                return self._shrunk(smaller, rate)
        return plan

    def _spares_the_repair(self, plan: Plan) -> bool:
        if self._repaired is None:
            return True
        tally = self._attempt(plan, _TRIAL_RUNS, self._repaired)
        return tally is not None and not tally.wrong

    def _attempt(self, plan: Plan, runs: int, listing: Listing | None = None) -> _Tally | None:
        """None for a plan that needs more registers or shared memory than the kernel leaves, or is unsafe."""
        try:
            return self.count(plan, runs, listing)
        except ChildEnded:
            raise
        except UnraceError:
            return None


def _trial(listing: Listing, plan: Plan, ptxas_options: Sequence[str] = ()) -> Trial:
    require_same_registers(listing, ptx := rewrite(listing, plan))
    return Trial(ptx, ptxas_options=tuple(ptxas_options))


def repaired_in_place(launch: Launch, racy: Listing, strict: bool) -> Listing | None:
    """The repaired kernel on the lines of the original, so that one plan fits both."""
    try:
        steps = Search(launch, strict=strict).run()
    except NoRepair:
        return None
    return (
        Listing(edited(racy.text, steps, keep_lines=True), launch.kernel, launch.ptx_name) if steps else None
    )
