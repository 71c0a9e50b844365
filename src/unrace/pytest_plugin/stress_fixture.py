"""The `unrace_stress` fixture."""

from collections.abc import Callable
from typing import Any

import pytest

from unrace.api import stress
from unrace.card import presence
from unrace.card.outcomes import Stress
from unrace.report.gpu_text import render_stress


def stress_fixture() -> Callable[..., Stress]:
    """`stress` for a test: it skips if there is no GPU, and fails unless the outputs are stable."""
    if not presence.has_gpu():
        pytest.skip("unrace_stress needs a GPU")

    def stressing(target: Any, /, *args: Any, **options: Any) -> Stress:
        outcome = stress(target, *args, **options)
        if not outcome.stable:
            pytest.fail(render_stress(outcome), pytrace=False)
        return outcome

    return stressing
