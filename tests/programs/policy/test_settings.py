import pytest

from unrace import InputError
from unrace.programs.policy.settings import Settings, load

TABLE = """\
[tool.unrace]
arch = ["sm90", "sm_103a"]
exclude = "debug_*"
vary = { num_warps = [4, 8] }
global-memory = "off"
strict = true
baseline = "known findings é.json"
"""


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_the_nearest_table_is_read_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "pyproject.toml").write_text(TABLE, encoding=encoding, newline=newline)
    (inner := tmp_path / "package").mkdir()
    (inner / "pyproject.toml").write_text('[project]\ndependencies = ["unrace"]\n')
    assert load(inner) == Settings(
        arch=("sm_90", "sm_103"),
        exclude=("debug_*",),
        vary={"num_warps": (4, 8)},
        global_memory="off",
        strict=True,
        baseline=tmp_path / "known findings é.json",
    )


def test_the_search_ends_at_the_repository(tmp_path):
    (tmp_path / "pyproject.toml").write_text(TABLE, encoding="utf-8")
    (tmp_path / "checkout" / ".git").mkdir(parents=True)
    assert load(tmp_path / "checkout") == Settings()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('exlude = "a"', "did you mean 'exclude'"),
        ('strict = "no"', "strict: expected true or false"),
        ("jobs = 0", "jobs: expected a whole number of at least 1"),
        ('arch = "volta"', "unknown architecture 'volta'"),
        ("kernels = [1]", "kernels: expected a string"),
        ('severity = { hnag = "note" }', "did you mean hang"),
        ('severity = { hang = "fatal" }', "expected error, warning, note or ignore"),
        ("time-budget = 0", "time-budget: expected a decimal number"),
        ("vary = 4", "vary: expected a table"),
        ("baseline = true", "baseline: expected a string"),
        ("strict = ", "not valid TOML"),
    ],
)
def test_a_wrong_setting_names_the_file_and_the_cause(tmp_path, line, cause):
    (tmp_path / "pyproject.toml").write_text(f"[tool.unrace]\n{line}\n")
    with pytest.raises(InputError, match=f"pyproject.toml.*{cause}"):
        load(tmp_path)
