import json
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unrace import Access, Coverage, Finding, Gap, InputError, Report, Result, render
from unrace.programs.policy.acceptance import Policy
from unrace.programs.policy.settings import Settings

CODE = "missing-proxy-fence"
KERNEL = "def kernel():\n    tile.store(a)\n    mma(tile)\n"
COVERAGE = Coverage(checks=("shared memory",))


def record_baseline(report, path):
    return Policy(record_to=path).conclude(report, "run main.py")


@pytest.fixture
def report_on(tmp_path):
    """A report with a hazard between each store and the last line of `source`."""

    def make(source, *, arch="sm_90", gaps=(), newline="\n", configs=({},)):
        path, lines = tmp_path / "kernel é.py", source.splitlines()
        path.write_text(source, encoding="utf-8-sig", newline=newline)
        findings = tuple(
            Finding.of(CODE, Access(str(path), number, "st.shared"), Access(str(path), len(lines), "wgmma"))
            for number, line in enumerate(lines, 1)
            if "store" in line
        )
        return Report(
            tuple(Result("kernel", arch, findings, gaps, COVERAGE, each, str(path)) for each in configs)
        )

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
    assert (result.verdict, result.status) == ("clean", "accepted")
    assert result.suppressed == tuple(replace(each, accepted_by="comment") for each in report.findings)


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
        ({"unrace_baseline": 3, "findings": []}, "not a baseline of schema 1 or 2"),
        ({"unrace_baseline": 1, "findings": [{"kernel": "k"}]}, "has no 'arch'"),
        ({"unrace_baseline": 1, "findings": [7]}, "expected an object"),
    ],
)
def test_a_damaged_baseline_is_refused(tmp_path, document, cause):
    (path := tmp_path / "known.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match=f"known.json: .*{cause}"):
        Policy.load(path)


def test_a_baseline_of_schema_1_opens_and_knows_any_configuration(report_on, tmp_path):
    lines = ["kernel é.py: tile.store(a)", "kernel é.py: mma(tile)"]
    entry = {"kernel": "kernel", "arch": "sm_90", "code": CODE, "severity": "error", "lines": lines}
    document = {"unrace_baseline": 1, "findings": [entry | {"count": 1, "comment": "until 3.7.1"}]}
    (path := tmp_path / "known.json").write_text(json.dumps(document))
    report = report_on(KERNEL, configs=[{"num_warps": 8}])
    assert Policy.load(path).conclude(report).status == "accepted"
    record_baseline(report, path)
    assert json.loads(path.read_text())["findings"][0]["comment"] == "until 3.7.1"


def test_moving_to_a_racy_configuration_fails(report_on, tmp_path):
    record_baseline(report_on(KERNEL, configs=[{"num_warps": 4}]), tmp_path / "known.json")
    moved = report_on(KERNEL, configs=[{"num_warps": 4}, {"num_warps": 8}])
    assert [each.status for each in Policy.load(tmp_path / "known.json").apply(moved)] == [
        "accepted",
        "hazard",
    ]


def test_a_run_that_covers_less_says_so(report_on, tmp_path):
    record_baseline(report_on("pass", configs=[{"n": 1}, {"n": 2}, {"n": 3}]), tmp_path / "known.json")
    policy, fewer = Policy.load(tmp_path / "known.json"), report_on("pass", configs=[{"n": 1}])
    again = policy.conclude(fewer, "run main.py")
    assert again.exit_code() == 3 and "1 of its 3 configurations" in again[-1].gaps[0].reason
    another = policy.conclude(fewer, "run quick.py")
    assert another.exit_code() == 0 and "kernel on sm_90: 1 of its 3 configurations" in another.notes[0]
    assert (
        policy.conclude(report_on("pass", configs=[{"n": 4}, {"n": 5}, {"n": 6}]), "run main.py").notes == ()
    )


def test_stale_entries_and_comments_are_reported(report_on, tmp_path):
    record_baseline(report_on(KERNEL), tmp_path / "known.json")
    remark = f"  # unrace: ignore[{CODE}] fenced"
    mended = (
        f"def helper():\n    mma(){remark}\ndef unused():\n    mma(){remark}\ndef kernel():\n    helper()\n"
    )
    report = Policy.load(tmp_path / "known.json").conclude(report_on(mended), "run main.py")
    comments, entries = report.notes
    assert report.exit_code() == 0 and re.findall(r"py:(\d+)", comments) == ["2"]
    assert entries.startswith("1 stale baseline entry ") and "tile.store(a)" in entries
    assert Policy().conclude(report_on(KERNEL.replace("(a)", f"(a){remark}"))).notes == ()


def test_a_known_gap_can_be_accepted_and_the_kernel_is_still_checked(report_on, tmp_path):
    gap = Gap("this address depends on 4 loaded bytes", str(tmp_path / "kernel é.py"), 1)
    excused = "load()  # unrace: ignore[incomplete] the indices are distinct\n"
    assert Policy().apply(report_on(excused, gaps=(gap,))).status == "accepted"
    assert Policy().apply(report_on(excused + KERNEL, gaps=(gap,))).status == "hazard"
    record_baseline(report_on("load()", gaps=(gap,)), tmp_path / "known.json")
    policy = Policy.load(tmp_path / "known.json")
    assert policy.apply(report_on("\nload()", gaps=(replace(gap, line=2),))).status == "accepted"
    assert policy.apply(report_on("load()", gaps=(replace(gap, reason="another"),))).status == "incomplete"


@pytest.mark.parametrize(
    ("level", "strict", "status", "code"),
    [("warning", False, "accepted", 0), ("warning", True, "hazard", 1), ("ignore", True, "accepted", 0)],
)
def test_a_lowered_race_is_never_printed_as_clean(report_on, level, strict, status, code):
    policy = Policy.load(None, Settings().overridden(severity={CODE: level}, strict=strict))
    report = policy.apply(policy.apply(report_on(KERNEL)))
    assert (report.status, report.exit_code()) == (status, code)
    assert not re.search(r"(?m)^clean|badge clean\"", render(report) + render(report, "html"))


def test_a_warning_can_be_raised_to_an_error():
    report = Report((Result("kernel", findings=(Finding.of(CODE, severity="warning"),)),))
    assert Policy(severities={CODE: "error"}).apply(report).exit_code() == 1


@pytest.mark.parametrize(
    ("decorator", "advice"),
    [
        ("triton.jit", "Triton 3.7.1 mends"),
        ("gluon.jit", "fence_async_shared"),
        ("cute.kernel", "fence.proxy"),
    ],
)
def test_advice_is_in_the_kernels_own_language(report_on, decorator, advice):
    (finding,) = Policy().apply(report_on(f"@{decorator}\n{KERNEL}")).findings
    assert advice in finding.help and ("fix_triton" in finding.help) == (decorator != "cute.kernel")


@pytest.mark.parametrize(
    ("code", "opcodes"), [("out-of-bounds", ["cp.async.cg"]), ("hang", ["atom.global.cas", "bar.sync"])]
)
def test_the_authors_fault_is_not_laid_on_tritons_compiler(tmp_path, code, opcodes):
    (path := tmp_path / "kernel.py").write_text(f"@triton.jit\n{KERNEL}")
    finding = Finding.of(code, *(Access(str(path), 3, opcode) for opcode in opcodes))
    assert "compiler" not in Policy().apply(Report((Result("kernel", findings=(finding,)),))).findings[0].help
