"""Put each of these faults back into a copy of the engine, and show that the oracle's run then fails.

`python -m benchmarks.oracle.put_back`. Further options go to `python -m benchmarks.oracle`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import unrace

# Each is a file of the package, a piece of it, and what takes its place.
FAULTS = {
    "A fence's direction is dropped": (
        "checker/rules/memory/fences.py",
        "acquires, op.order.releases,",
        "True, True,",
    ),
    "`.cta` scope is dropped": ("checker/rules/memory/addressing.py", "Scope.CTA: Reach.CTA, ", ""),
    "`.cluster` scope is dropped": (
        "checker/rules/memory/addressing.py",
        ", Scope.CLUSTER: Reach.CLUSTER",
        "",
    ),
    "A release and its acquire must have the same scope": (
        "ordering/flags.py",
        "if reach <= self._reach(event)):",
        "if reach == self._reach(event)):",
    ),
    "A relaxed write releases": ("ordering/flags.py", "held[atom] if event.releases else 0", "held[atom]"),
    "A store keeps the release before it alive": (
        "ordering/flags.py",
        "self._slots_of[channel] if self._ends_the_chain(event) else ()",
        "()",
    ),
    "A relaxed load sees every earlier write": (
        "ordering/stale_flags.py",
        "self.may_miss.add(event.origin)",
        "pass",
    ),
    "Locks and counters are tried in one order": (
        "checker/plans.py",
        "        actors = tuple(",
        "        return\n        actors = tuple(",
    ),
    "A flag anywhere talks a race down to a warning": (
        "checker/judging/tolerances/races.py",
        "    if fault.ordered_if is not Relaxation.ACQUIRE:",
        "    if any(history.flags_between(fault, first, second)):\n        return True\n"
        "    if fault.ordered_if is not Relaxation.ACQUIRE:",
    ),
    "Any two stores have the same value": (
        "checker/judging/tolerances/races.py",
        "return case.values == Likeness.SAME",
        "return True",
    ),
    "A wait on a global flag is taken to end": (
        "checker/rules/flags/operations.py",
        "self.machine.run.may_wait |= self.may_wait",
        "pass",
    ),
    "A lane may be outside its own mask": (
        "checker/rules/convergence/member_masks.py",
        'machine.fail("barrier-misuse", problem, op, some.only(here & ~members))',
        "members |= here",
    ),
}


def first_difference(file: str, old: str, new: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copytree(*unrace.__path__, Path(folder, "unrace")) / file
        if old not in (source := path.read_text()):
            sys.exit(f"{file} no longer has `{old.strip()}`: put the fault where that rule now is")
        path.write_text(source.replace(old, new))
        command = [sys.executable, "-m", "benchmarks.oracle", "--until-wrong", *sys.argv[1:]]
        done = subprocess.run(
            command, env={**os.environ, "PYTHONPATH": folder}, stdout=subprocess.PIPE, text=True
        )
    return done.stdout.strip() if done.returncode else ""


def main() -> int:
    print("| Fault put back | The run fails at |\n|---|---|")
    missed = 0
    for name, fault in FAULTS.items():
        difference = first_difference(*fault)
        missed += not difference
        print(f"| {name} | {difference or 'nothing'} |", flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
