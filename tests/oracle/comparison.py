"""Holds unrace's verdict on a kernel against the oracle's, and shrinks a kernel on which they differ."""

from dataclasses import replace
from typing import NamedTuple

import unrace
from tests.oracle.kernels import BUFFER_BYTES, BUFFERS
from tests.oracle.mbarriers import UNSEEN_PHASE
from tests.oracle.memory_model import EQUAL_VALUES
from tests.oracle.search import TooManyStates, first_fault

WRONG = ("false clean", "false error")
# These break the manual's letter and change no result, so unrace may report them or not.
HARMLESS = (UNSEEN_PHASE, EQUAL_VALUES)


class Comparison(NamedTuple):
    """`truth` is correct, faulty, or too large for the oracle.

    `outcome` is agreed, incomplete, one of WRONG, or tolerated: the fault is harmless, or unrace gave the
    warning or note that it documents for it, and the oracle finds no other fault.
    """

    truth: str
    outcome: str
    fault: str = ""
    said: str = ""


def launch_of(kernel):
    zeros = {"flags": bytes(BUFFER_BYTES), "data": bytes(BUFFER_BYTES)}
    buffers = (unrace.Buffer(name, size_bytes=BUFFER_BYTES, data=zeros.get(name)) for name in BUFFERS)
    return unrace.Launch(
        kernel.ptx,
        grid=(kernel.ctas, 1, 1),
        block=(kernel.threads, 1, 1),
        cluster=(kernel.cluster, 1, 1),
        args=dict(enumerate(buffers)),
    )


def fault_of(kernel, lenient=False):
    """The kind of a fault that the oracle finds, or an empty string."""
    shape = {"ctas": kernel.ctas, "threads": kernel.threads, "cluster": kernel.cluster}
    fault = first_fault(kernel.ptx, **shape, lenient=lenient)
    return fault.kind if fault else ""


def compare(kernel, oracle=fault_of, check=unrace.check):
    (result,) = check(launch_of(kernel)).results
    findings = {f"{each.severity} {each.code}" for each in result.errors or result.findings}
    said = result.gaps[0].reason if result.verdict == "incomplete" else ", ".join(sorted(findings))
    try:
        fault = oracle(kernel, False)
        may_be_tolerated = fault and (said or fault in HARMLESS)
        beyond_tolerance = result.verdict == "clean" and (oracle(kernel, True) if may_be_tolerated else fault)
    except TooManyStates:
        return Comparison("too large", "")
    if result.verdict == "incomplete":
        outcome = "incomplete"
    elif result.verdict == "hazard":
        outcome = "agreed" if fault else "false error"
    else:
        outcome = "false clean" if beyond_tolerance else "tolerated" if fault else "agreed"
    fault = beyond_tolerance or fault
    return Comparison("faulty" if fault else "correct", outcome, fault, said)


def shrunk(kernel, compare=compare):
    """The kernel with as few statements, trips and threads as give the same comparison."""
    wanted = compare(kernel)
    while smaller := next((each for each in _simpler(kernel) if compare(each) == wanted), None):
        kernel = smaller
    return kernel


def _simpler(kernel):
    if kernel.trips > 1:
        yield replace(kernel, trips=kernel.trips - 1)
    if kernel.style != "guards":
        yield replace(kernel, style="guards")
    for part in ("ending", "body", "setup"):
        statements = getattr(kernel, part)
        for count in (2, 1):
            for index in reversed(range(len(statements) - count + 1)):
                if not any(each.fixed for each in statements[index : index + count]):
                    yield replace(kernel, **{part: statements[:index] + statements[index + count :]})


def describe(kernel):
    """The statements, shorter than the PTX."""
    shape = ("ctas", "cluster", "warps", "lanes", "trips", "style")
    lines = [", ".join(f"{name} {getattr(kernel, name)}" for name in shape)]
    for part in ("setup", "body", "ending"):
        for who, text, _ in getattr(kernel, part):
            threads = ".".join("*" if number is None else str(number) for number in who)
            lines.append(f"  {part:6} {threads}  {text}")
    return "\n".join(lines)
