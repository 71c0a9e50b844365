"""The pytest plugin's entry point. It stands outside the package so that, when off, it imports none of it."""

from typing import Any

import pytest

_PLUGIN = "unrace-checks"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("unrace", "races and hangs in GPU kernels")
    group.addoption("--unrace", action="store_true", help="Fail each test that launches a hazardous kernel.")
    for name, metavar, description in (
        ("arch", "sm_XX", "Use no GPU, and check for this target"),
        ("kernel", "GLOB", "Check only these kernels"),
        ("exclude", "GLOB", "Do not check these kernels"),
        ("vary", "NAME=A,B", "Also check these values of a tuning parameter"),
    ):
        group.addoption(
            f"--unrace-{name}", action="append", metavar=metavar, help=f"{description}; repeatable."
        )
    group.addoption(
        "--unrace-execute-seconds",
        type=float,
        metavar="S",
        help="Longest that one launch may execute on the CPU.",
    )
    group.addoption(
        "--unrace-trust-reads",
        action="store_true",
        help="Go on, with zeros, at a value that was not computed.",
    )
    group.addoption("--unrace-strict", action="store_true", help="Fail on warnings too.")
    group.addoption("--unrace-baseline", metavar="FILE", help="Known findings, which do not fail.")
    group.addoption("--unrace-write-baseline", metavar="FILE", help="Record the findings as known.")
    group.addoption("--unrace-output", metavar="FILE", help="Write a report: text, .json, .sarif or .html.")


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
