import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unrace import Access, Finding, Gap, InputError, Report, Result
from unrace.programs.policy.acceptance import Policy, record_baseline

CODE = "missing-proxy-fence"
KERNEL = "def kernel():\n    tile.store(a)\n    mma(tile)\n"


@pytest.fixture
def report_on(tmp_path):
    """A report with a hazard between each store and the last line of `source`."""

    def make(source, *, arch="sm_90", gaps=(), newline="\n"):
        path, lines = tmp_path / "kernel é.py", source.splitlines()
        path.write_text(source, encoding="utf-8-sig", newline=newline)
        findings = tuple(
            Finding.of(CODE, Access(str(path), number, "st.shared"), Access(str(path), len(lines), "wgmma"))
            for number, line in enumerate(lines, 1)
            if "store" in line
        )
        return Report((Result("kernel", arch, findings, gaps),))

    return make


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "source",
    [
        f"store()  # unrace: ignore[{CODE}] fenced by the caller\nmma()",
        f"store()\nmma();  // unrace: ignore[hang, {CODE}]: fenced by the caller",
        f"# unrace: ignore[{CODE}] fenced\n# by the caller\nstore()\nmma()",
    ],
)
def test_a_comment_with_a_reason_suppresses(report_on, source, newline):
    report = report_on(source, newline=newline)
    (result,) = Policy().apply(report)
    assert result.verdict == "clean" and result.suppressed == report.findings


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        (f"store()  # unrace: ignore[{CODE}]\nmma()", "it gives no reason"),
        (f"store()  # unrace: ignore[{CODE}]  # noqa: E501\nmma()", "it gives no reason"),
        ("store()  # unrace: ignore because\nmma()", "it names no code"),
        ("store()  # unrace: ignore[fence] because\nmma()", "there is no finding code 'fence'"),
        ("store()  # unrace: ignore[hang] because\nmma()", None),
        (f"load()  # unrace: ignore[{CODE}] for this line\nstore()\nmma()", None),
    ],
)
def test_other_comments_do_not(report_on, source, complaint):
    report = Policy().apply(report_on(source))
    assert report.verdict == "hazard"
    assert [complaint in note for note in report.notes] == ([True] if complaint else [])


@given(st.lists(st.sampled_from(["", "# remark", "import os"]), max_size=4), st.sampled_from(["", "  # why"]))
def test_a_known_finding_stays_known_when_its_lines_move(report_on, tmp_path, above, remark):
    assert record_baseline(report_on(KERNEL), tmp_path / "known.json").verdict == "clean"
    moved = "\n".join([*above, KERNEL.replace("    ", "\t").replace("(a)", f"(a){remark}")])
    assert Policy.load(tmp_path / "known.json").apply(report_on(moved)).verdict == "clean"


def test_new_findings_fail(report_on, tmp_path):
    record_baseline(report_on(KERNEL), tmp_path / "known.json")
    policy = Policy.load(tmp_path / "known.json")
    (other_line,) = policy.apply(report_on("tile.store(b)\n" + KERNEL))
    assert [finding.accesses[0].line for finding in other_line.findings] == [1]
    assert policy.apply(report_on("tile.store(a)\n" + KERNEL)).verdict == "hazard"
    assert policy.apply(report_on(KERNEL, arch="sm_103")).verdict == "hazard"
    assert policy.apply(report_on(KERNEL, gaps=(Gap("unknown instruction"),))).verdict == "incomplete"


def test_a_failed_run_leaves_the_baseline_alone(report_on, tmp_path):
    record_baseline(report_on(KERNEL), path := tmp_path / "known.json")
    before = path.read_bytes()
    report = record_baseline(Report(failures=("the program exited with status 1",)), path)
    assert path.read_bytes() == before and "left as it is" in report.notes[0]


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"schema": 1, "results": []}, "not a baseline"),
        ({"unrace_baseline": 2, "findings": []}, "not a baseline of schema 1"),
        ({"unrace_baseline": 1, "findings": [{"kernel": "k"}]}, "has no 'arch'"),
        ({"unrace_baseline": 1, "findings": [7]}, "expected an object"),
    ],
)
def test_a_damaged_baseline_is_refused(tmp_path, document, cause):
    (path := tmp_path / "known.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match=f"known.json: .*{cause}"):
        Policy.load(path)
