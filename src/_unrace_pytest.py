"""The pytest plugin's entry point. It stands outside the package so that, when off, it imports none of it."""

from typing import Any

import pytest

_PLUGIN = "unrace-checks"
_OPTIONS: dict[str, dict[str, Any]] = {
    "arch": {"action": "append", "metavar": "sm_XX", "help": "Use no GPU, and check for this target"},
    "kernel": {"action": "append", "metavar": "GLOB", "help": "Check only these kernels"},
    "exclude": {"action": "append", "metavar": "GLOB", "help": "Do not check these kernels"},
    "vary": {"action": "append", "metavar": "NAME=A,B", "help": "Also check these values of a parameter"},
    "no-prune": {"action": "store_true", "help": "Also check the configurations that an autotuner prunes"},
    "ptx-only": {"action": "store_true", "help": "Only list kernels with no PTX, even with --unrace-strict"},
    "trust-reads": {"action": "store_true", "help": "Go on, with zeros, at a value that was not computed"},
    "execute-seconds": {
        "type": float,
        "metavar": "S",
        "help": "Longest that a launch may execute on the CPU",
    },
    "global-memory": {"metavar": "off", "help": "Leave global memory unchecked"},
    "save": {"metavar": "DIR", "help": "Write each launch here, for `unrace check` and `unrace fix`"},
    "jobs": {"type": int, "metavar": "N", "help": "Kernels to compile at once"},
    "no-cache": {"action": "store_true", "help": "Neither read nor write the cache"},
    "time-budget": {"type": float, "metavar": "S", "help": "Stop after this long, and report what there is"},
    "strict": {"action": "store_true", "help": "Fail on warnings too"},
    "baseline": {"metavar": "FILE", "help": "What is known already, and does not fail"},
    "write-baseline": {"metavar": "FILE", "help": "Record the findings and the coverage"},
    "output": {"metavar": "FILE", "help": "Write a report: text, .json, .sarif or .html"},
    "verbose": {"action": "store_true", "help": "Also print the checks that ran and what they assume"},
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("unrace", "races and hangs in GPU kernels")
    group.addoption("--unrace", action="store_true", help="Fail each test that launches a hazardous kernel")
    for name, description in _OPTIONS.items():
        group.addoption(f"--unrace-{name}", **description)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may already ask torch for its devices."""
    _start(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    _start(config, config.option)


def _start(config: pytest.Config, options: Any) -> None:
    is_on = getattr(options, "unrace", False) or getattr(options, "unrace_arch", None)
    if is_on and not config.pluginmanager.has_plugin(_PLUGIN):
        from unrace.pytest_plugin import start

        config.pluginmanager.register(start(config, options), _PLUGIN)


@pytest.fixture
def unrace_stress() -> Any:
    """`unrace.stress` as an assertion: skips without a GPU, and fails the test if outputs differ."""
    from unrace.pytest_plugin.stress_fixture import stress_fixture

    return stress_fixture()
