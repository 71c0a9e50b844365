"""What `stress`, `confirm` and `fix` print."""

import dataclasses
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from unrace.card.actions import ALL, Action, Threads
from unrace.card.differences import Difference
from unrace.card.outcomes import Cell, Confirmation, Confirmations, Stress
from unrace.model.results import Finding
from unrace.repair.fixing import Fix
from unrace.report import wording
from unrace.report.json_report import report_to_dict
from unrace.report.sources import Sources

SCHEMA = 1
_LABEL_CHARS = 60
_CAUSES = {
    "summation order": "it looks like a change in summation order",
    "corruption": "it looks like corruption",
    "unwritten": "some elements were never written",
}


def render_fix(fix: Fix, output: str) -> str:
    lines = [
        line for finding in fix.before.findings if finding.severity == "error" for line in _finding(finding)
    ]
    if fix.ptx is None:
        return _text([*lines, f"not fixed, and nothing was written: {fix.reason}"])
    for change in fix.changes:
        lines += [f"fix: PTX line {change.ptx_line}: {change.description}"]
        lines += [f"  {Sources().place(change.file, change.line)}: {change.advice}"]
    outcome = f"clean after {wording.count(len(fix.changes), 'change')}" if fix.changes else "clean as it is"
    return _text([*lines, *(f"note: {note}" for note in fix.after.notes), f"{outcome}; wrote {output}"])


def render_stress(stress: Stress) -> str:
    if not stress.cells:
        return _text(_program(stress))
    lines = [f"distinct outputs / runs{' on ' * bool(stress.device)}{stress.device}", *_matrix(stress.cells)]
    shown = set()
    for cell in stress.cells:
        name = wording.settings(cell.config)
        subject = ", ".join(filter(None, (name, cell.condition)))
        if cell.failure:
            lines += ["", f"failed: {subject}: {cell.failure}"]
        if cell.reference_mismatch:
            lines += ["", f"not as the reference: {name}{': ' * bool(name)}{cell.reference_mismatch}"]
        if cell.difference and name not in shown:
            shown.add(name)
            lines += ["", f"differs: {subject}", *_difference(cell.difference)]
    closing = {
        0: "stable: every run gave the same bits, which does not rule out a race; `unrace check` does",
        1: "unstable: "
        + ("the output varies" if any(c.distinct > 1 for c in stress.cells) else "it is not right"),
        2: "failed: not everything ran",
    }
    return _text([*lines, "", closing[stress.exit_code()]])


def _program(stress: Stress) -> list[str]:
    counts = f"{stress.compared} of {wording.count(stress.launches, 'launch')} met the same inputs twice"
    if found := stress.divergence:
        buffers = wording.numbered("parameter", found.parameters)
        first = f"launch {found.position}, {found.kernel} on a grid of {'x'.join(map(str, found.grid))}"
        counts += (
            "" if found.certain else "; its struct arguments differed too, perhaps only in their padding"
        )
        return [f"unstable: the first whose outputs differ on equal inputs is {first}, in {buffers}", counts]
    if not stress.compared:
        return [f"incomplete: nothing could be compared: {counts}"]
    return [f"stable on {stress.device}: {counts}, and each gave the same bits"]


def _matrix(cells: Sequence[Cell]) -> Iterator[str]:
    keys = list(dict.fromkeys(key for cell in cells for key in cell.config))
    conditions = list(dict.fromkeys(cell.condition for cell in cells))
    rows: list[tuple[list[str], dict[str, Cell]]] = []
    for cell in cells:
        labels = [str(cell.config.get(key, "-")) for key in keys]
        if not rows or rows[-1][0] != labels or cell.condition in rows[-1][1]:
            rows.append((labels, {}))
        rows[-1][1][cell.condition] = cell
    table = [[*keys, *conditions, ""]]
    for labels, row in rows:
        mark = "<- UNSTABLE" if any(cell.is_faulty for cell in row.values()) else ""
        table.append(
            [*map(_clipped, labels), *(_entry(row.get(condition)) for condition in conditions), mark]
        )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        yield ("  " + "  ".join(text.ljust(width) for text, width in zip(line, widths, strict=True))).rstrip()


def _clipped(label: str) -> str:
    return label if len(label) <= _LABEL_CHARS else label[: _LABEL_CHARS - 3] + "..."


def _entry(cell: Cell | None) -> str:
    return "-" if cell is None else "failed" if cell.failure else f"{cell.distinct}/{cell.runs}"


def _difference(difference: Difference) -> Iterator[str]:
    shape = "x".join(map(str, difference.shape))
    ulps = "" if difference.max_ulps is None else f", {wording.count(difference.max_ulps, 'ULP')}"
    yield (
        f"  {difference.output} ({difference.dtype}, {shape}): {difference.differing} of "
        f"{math.prod(difference.shape)} elements differ ({100 * difference.share:.3g}%)"
    )
    yield f"  by at most {difference.max_abs:.3g}{ulps}; {_CAUSES[difference.cause]}"
    yield f"  tiles of {difference.tile[0]}x{difference.tile[1]} (# all differ, x some, . none):"
    yield from (f"    {row}" for row in difference.tile_map)


def render_confirmations(outcome: Confirmations) -> str:
    describe = _shown_in_model if outcome.in_model else _confirmation
    lines = [line for each in outcome.confirmations for line in (*describe(each, outcome.device), "")]
    if outcome.in_model and outcome.confirmations:
        lines.append("note: no GPU was used: this is the model's word on what may happen, not the hardware's")
    for result in outcome.report:
        lines += [f"incomplete: {result.kernel}: {gap.reason}" for gap in result.gaps]
    reproduced = sum(each.reproduced for each in outcome.confirmations)
    tally = f"{reproduced} of {wording.count(len(outcome.confirmations), 'finding')} reproduced"
    return _text(
        [*lines, f"{outcome.report.verdict}: {tally if outcome.confirmations else 'nothing was run'}"]
    )


def _confirmation(found: Confirmation, device: str) -> Iterator[str]:
    yield from _finding(found.finding)
    if not found.reproduced:
        tried = f"{wording.count(found.plans_tried, 'plan')} and {found.runs} plain repeats"
        yield f"  not reproduced on {device} by {tried}; the finding stands"
        return
    if found.fault:
        yield f"  reproduced on {device}: the launch died ({found.fault})"
    else:
        yield f"  reproduced, {found.wrong} of {found.runs} on {device}; plain repeats: {found.plain_wrong}"
    yield from (f"  plan: {_action(action)}" for action in found.plan)
    if found.repaired_wrong is None:
        yield "  `unrace fix` has no repair, so these differ from the commonest plain output"
    else:
        yield f"  after `unrace fix`, under the same plan: {found.repaired_wrong} wrong"
    if found.difference:
        yield from _difference(found.difference)


def _shown_in_model(found: Confirmation, device: str) -> Iterator[str]:
    yield from _finding(found.finding)
    if not found.reproduced:
        yield f"  not shown in {device} by {wording.count(found.plans_tried, 'schedule')}; the finding stands"
        return
    yield f"  reproduced in {device}" + (f": the launch stops ({found.fault})" if found.fault else "")
    yield f"  schedule: {found.schedule}"
    for name, (wrong, total) in found.wrong_bytes.items():
        yield f"  {name}: {wrong:,} of {total:,} bytes differ from an ordinary schedule's"
    if found.repaired_wrong is not None:
        after = "still wrong" if found.repaired_wrong else "no byte differs"
        yield f"  after `unrace fix`, under the same schedule: {after}"


def _action(action: Action) -> str:
    who, site = (
        _threads(action.threads),
        f"{'.'.join(action.opcode.split('.')[:2])} (PTX line {action.ptx_line})",
    )
    if action.verb == "delay":
        return f"sleep {action.amount / 1000:g} us before {site} in {who}"
    if action.verb == "warm":
        return f"read the address of {site} early, so that a cache keeps the old value"
    if action.verb == "defer":
        return f"issue {site} as late as its rules allow, after {action.amount / 1000:g} us of sleep in {who}"
    return f"queue {action.amount} slow {action.verb.removeprefix('crowd-')} stores ahead of {site} in {who}"


def _threads(threads: Threads) -> str:
    def members(noun: str, mask: int) -> str:
        return "" if mask == ALL else wording.numbered(noun, (bit for bit in range(32) if mask >> bit & 1))

    ctas = f"CTAs {threads.cta} mod {threads.cta_period}" if threads.cta_period > 1 else ""
    return (
        " of ".join(filter(None, (members("lane", threads.lanes), members("warp", threads.warps), ctas)))
        or "all warps"
    )


def _finding(finding: Finding) -> Iterator[str]:
    yield f"{finding.severity}[{finding.code}]: {finding.message}"
    for access in finding.accesses:
        yield f"  {Sources().place(access.file, access.line)}  {access.opcode} (PTX line {access.ptx_line})"


def _text(lines: Sequence[str]) -> str:
    return wording.printable("\n".join(lines)) + "\n"


def render_json(outcome: Stress | Confirmations) -> str:
    if isinstance(outcome, Stress):
        table = {"stable": outcome.stable, **dataclasses.asdict(outcome)}
    else:
        entries = [_confirmation_table(each) for each in outcome.confirmations]
        table = {
            "device": outcome.device,
            "in_model": outcome.in_model,
            "confirmations": entries,
            "report": report_to_dict(outcome.report),
        }
    # JSON has no infinity.
    finite = json.loads(json.dumps({"schema": SCHEMA, **table}), parse_constant=lambda _: None)
    return json.dumps(finite, indent=2) + "\n"


def _confirmation_table(found: Confirmation) -> dict[str, Any]:
    table = dataclasses.asdict(dataclasses.replace(found, launch=None, finding=None))  # type: ignore[arg-type]
    del table["launch"], table["finding"]
    lines = [access.ptx_line for access in found.finding.accesses]
    identity = {"kernel": found.launch.kernel, "code": found.finding.code, "ptx_lines": lines}
    return {**identity, "reproduced": found.reproduced, **table}
