import pytest

import unrace
from unrace.cli.app import COMMANDS
from unrace.model.codes import catalogue


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_is_listed_and_has_help(cli, command):
    assert f"\n  {command} " in cli("--help").stdout
    outcome = cli(command, "--help")
    assert outcome.code == 0 and outcome.stdout.startswith(f"Usage: unrace {command} ")


def test_version(cli):
    assert cli("--version").stdout == f"unrace {unrace.__version__}\n"


@pytest.mark.parametrize("arguments", [(), ("chek",), ("check",), ("check", "--gird", "4", "x.ptx")])
def test_a_wrong_command_line_exits_2_with_the_usage(cli, arguments):
    outcome = cli(*arguments)
    assert outcome.code == 2 and "Usage: unrace" in outcome.stdout + outcome.stderr


def test_every_public_name_exists():
    assert all(getattr(unrace, name) for name in unrace.__all__)


def test_explain_lists_every_code(cli):
    assert [line.split()[0] for line in cli("explain").stdout.splitlines()] == list(catalogue())


@pytest.mark.parametrize(
    "typed", ["missing-proxy-fence", "error[missing-proxy-fence]:", "MISSING_PROXY_FENCE"]
)
def test_explain_shows_both_examples(cli, typed):
    text = cli("explain", typed).stdout
    assert text.startswith("error[missing-proxy-fence]: ")
    assert "fence.proxy.async" in text.partition("Broken:")[2].partition("Fixed:")[2]


def test_explain_suggests_the_nearest_code(cli):
    outcome = cli("explain", "missing-proxy-fense")
    assert outcome.code == 2 and "did you mean missing-proxy-fence" in outcome.stderr
