"""Saved plans: versioned JSON that holds launches, each with the plan that makes one of its races fail."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, get_args

from unrace.card.actions import ALL, Action, Plan, Threads, Verb
from unrace.card.forcing import plans
from unrace.card.outcomes import Confirmation
from unrace.model.errors import InputError
from unrace.model.launch import Launch
from unrace.plumbing import fields
from unrace.plumbing.fields import within
from unrace.plumbing.reading import PathLike, read_text
from unrace.plumbing.writing import write_text
from unrace.sources.saved import launch_to_dict, read_entries

SCHEMA = 1


@dataclass(frozen=True)
class Reproducer:
    """`code` and `ptx_lines` pick out the finding."""

    launch: Launch
    code: str
    ptx_lines: tuple[int, ...]
    plan: Plan


def save_reproducers(confirmations: Iterable[Confirmation], path: PathLike) -> None:
    entries = [
        {
            "code": each.finding.code,
            "ptx_lines": [access.ptx_line for access in each.finding.accesses],
            "plan": [asdict(action) for action in each.plan],
            "launch": launch_to_dict(each.launch),
        }
        for each in confirmations
    ]
    write_text(path, json.dumps({"schema": SCHEMA, "reproducers": entries}, indent=1) + "\n")


def load_reproducers(path: PathLike) -> list[Reproducer]:
    text = read_text(path)
    with within(path):
        document = fields.table(fields.parse_json(text))
        if "reproducers" not in document:
            raise InputError("this is not a file that `unrace confirm --save` wrote")
        if document.get("schema") != SCHEMA:
            raise InputError(
                f"it has schema {document.get('schema')}, and this version of unrace reads {SCHEMA}"
            )
        return [_reproducer(entry, path) for entry in _listed(document["reproducers"])]


def _reproducer(value: object, path: PathLike) -> Reproducer:
    entry = _complete(value, ("code", "ptx_lines", "plan", "launch"))
    launches = [
        each for saved in read_entries(json.dumps(entry["launch"]), path) for each in saved.launches({})
    ]
    if len(launches) != 1:
        raise InputError(f"a reproducer has {len(launches)} launches, and one was expected")
    lines = tuple(map(fields.integer, _listed(entry["ptx_lines"])))
    return Reproducer(
        launches[0], fields.string(entry["code"]), lines, tuple(map(_action, _listed(entry["plan"])))
    )


def _action(value: object) -> Action:
    entry = _complete(value, Action.__dataclass_fields__)
    if entry["verb"] not in get_args(Verb):
        raise fields.expected(f"one of {', '.join(get_args(Verb))}", entry["verb"])
    threads = {
        key: _bounded(each, ALL)
        for key, each in _complete(entry["threads"], Threads.__dataclass_fields__).items()
    }
    fields.integer(threads["cta_period"], 1)
    limit = plans.MAX_ACCESSES if entry["verb"].startswith("crowd") else plans.MAX_NANOSECONDS
    line, opcode = fields.integer(entry["ptx_line"], 1), fields.string(entry["opcode"])
    return Action(entry["verb"], line, opcode, Threads(**threads), _bounded(entry["amount"], limit))


def _complete(value: object, keys: Iterable[str]) -> dict[str, Any]:
    entry = fields.table(value, list(keys))
    if missing := [key for key in keys if key not in entry]:
        raise InputError(f'"{missing[0]}" is missing')
    return entry


def _listed(value: object) -> list[Any]:
    if not isinstance(value, list):
        raise fields.expected("a list", value)
    return value


def _bounded(value: object, limit: int) -> int:
    if (number := fields.integer(value, 0)) > limit:
        raise fields.expected(f"at most {limit}", value)
    return number
