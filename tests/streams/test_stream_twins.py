import subprocess
from pathlib import Path

import pytest

import unrace
from tests.programs.support import shared_cache  # noqa: F401

PROGRAM = Path(__file__).with_name("stream_twins.py")
RACES = "launches overlapping_halves operator columns host_read graph pinned_source gathered backward"
CODES = {
    **dict.fromkeys((*RACES.split(), "stale_event", "replayed", "numpy_source", "statistics"), "stream-race"),
    **dict.fromkeys(
        ("early_residual", "chain", "captured_dependent", "never_waits"), "early-dependent-access"
    ),
    **dict.fromkeys(("reuse", "handed_to_a_side_stream", "resized"), "reused-in-flight"),
}
SOURCE = PROGRAM.with_suffix(".cu")
COMPILED_RACES = """default_stream threads cleared variable constant pinned_read double_buffer managed_read
managed_sum file_write early_use early_free graph_edges relaunched pointer_table"""
COMPILED_CODES = {
    **dict.fromkeys(COMPILED_RACES.split(), "stream-race"),
    **dict.fromkeys(("no_wait", "read_only", "chain_of_three"), "early-dependent-access"),
}
pytestmark = pytest.mark.usefixtures("shared_cache")
everywhere = pytest.mark.parametrize("arch", ["sm_90", pytest.param(None, marks=pytest.mark.gpu)])


def marked(twin, program=PROGRAM):
    lines = enumerate(program.read_text().splitlines(), 1)
    return frozenset(
        number + line.lstrip().startswith("#")
        for number, line in lines
        if twin in line.partition(" @ ")[2].split()
    )


def twin_at(line):
    above = PROGRAM.read_text().splitlines()[:line]
    return next(each[4:].partition("(")[0] for each in reversed(above) if each.startswith("def "))


@everywhere
def test_each_race_is_reported_with_its_lines_and_its_calls(arch):
    report = unrace.run(PROGRAM, arch=arch, ptx_only=True, jobs=1)

    found = {
        (
            twin_at(max(each.line for each in finding.accesses)),
            finding.code,
            frozenset(each.line for each in finding.accesses[:2]),
        )
        for finding in report.findings
    }
    # On a card, memory that is handed out again whole looks like the same tensor.
    codes = (
        CODES
        if arch
        else {twin: code.replace("reused-in-flight", "stream-race") for twin, code in CODES.items()}
    )
    assert found == {(twin, code, marked(twin)) for twin, code in codes.items()}
    assert not report.failures and not any(result.gaps for result in report)
    assert any("make stream 1 wait for the default stream" in finding.help for finding in report.findings)


@everywhere
def test_the_fixed_twins_are_clean_with_no_warning(arch):
    report = unrace.run(PROGRAM, ["fixed"], arch=arch, ptx_only=True, jobs=1)

    assert (report.verdict, report.findings) == ("clean", ())


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    program = tmp_path_factory.mktemp("twins") / "twins"
    subprocess.run(
        ["nvcc", "-arch=sm_90", "-g", "-lineinfo", "-cudart", "shared", SOURCE, "-o", program], check=True
    )
    return program


@pytest.mark.nvcc
def test_each_race_of_a_compiled_program_is_reported_with_its_lines(compiled):
    report = unrace.run(compiled, arch="sm_90", jobs=1)

    found = [(each.code, sorted({access.line for access in each.accesses[:2]})) for each in report.findings]
    assert sorted(found) == sorted(
        (code, sorted(marked(twin, SOURCE))) for twin, code in COMPILED_CODES.items()
    )
    assert {Path(access.file).name for each in report.findings for access in each.accesses} == {SOURCE.name}
    assert not report.failures and not any(result.gaps for result in report)


@pytest.mark.nvcc
def test_the_fixed_compiled_twins_are_clean_and_print_what_a_card_does(compiled, capfd):
    report = unrace.run(compiled, ["fixed"], arch="sm_90", jobs=1)

    assert (report.verdict, report.findings) == ("clean", ())
    assert capfd.readouterr().out == "2 2 16843009 0 0 0 3 1 64 16384 2 1 2 16843010 1 1 1 0 "


@everywhere
def test_a_program_with_no_kernel_of_its_own_gets_a_verdict_on_its_order(arch, root):
    report = unrace.run(root / "benchmarks/programs/training_streams.py", arch=arch, ptx_only=True, jobs=1)

    assert [(each.kernel, each.verdict) for each in report] == [
        ("<program>", "clean")
    ] and not report.failures
