"""Checks on the options that `stress` and `confirm` share."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from unrace.card.replay.repeater import View, parse_view
from unrace.isa.ptx.geometry import resolve
from unrace.model.launch import Launch
from unrace.plumbing import fields
from unrace.sources.inputs import Target, launches_of

MAX_RUNS = 1_000_000
MAX_TIMEOUT_S = 86_400


def resolved_launches(target: Target | Sequence[Target], options: Mapping[str, Any]) -> list[Launch]:
    return [resolve(launch) for launch in launches_of(target, options)]


def parse_views(views: Mapping[int | str, str] | None) -> dict[str, View]:
    return {str(key): parse_view(fields.string(text)) for key, text in (views or {}).items()}


def checked_runs(runs: int | None, default: int) -> int:
    if runs is not None and not (isinstance(runs, int) and 2 <= runs <= MAX_RUNS):
        raise fields.expected(f"from 2 to {MAX_RUNS} runs", runs)
    return runs or default


def deadline_after(timeout_s: float) -> float:
    if not (
        isinstance(timeout_s, int | float) and math.isfinite(timeout_s) and 0 < timeout_s <= MAX_TIMEOUT_S
    ):
        raise fields.expected(f"a time limit above 0 and up to {MAX_TIMEOUT_S} seconds", timeout_s)
    return time.monotonic() + timeout_s
