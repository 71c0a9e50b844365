import subprocess
from pathlib import Path

import pytest

import unrace
from tests.programs.support import project  # noqa: F401
from unrace import Buffer, InputError

pytestmark = [pytest.mark.nvcc, pytest.mark.usefixtures("project")]
SOURCE = Path(__file__).parents[1] / "programs" / "reverse.cu"


def build(folder, *flags):
    command = ["nvcc", "-arch=sm_90a", "-lineinfo", *flags, SOURCE, "-o", "program"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return (folder / "program").rename(folder / "le progrès")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build(tmp_path_factory.mktemp("compiled"), "-cudart", "shared")


def run(program, steps, **options):
    return unrace.run(program, steps.split(), **{"arch": "sm_90", "jobs": 1, **options})


def verdicts(report):
    return [result.verdict for result in report]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("2 reverse reverse 3 reverse", ["clean", "hazard"]),
        ("2 reverse unfence reverse", ["clean", "hazard"]),
        ("reverse", ["incomplete"]),
        ("2 count reverse", ["clean", "hazard"]),
        ("managed count reverse", ["clean", "hazard"]),
        ("2 begin reverse end 3 replay", ["hazard"]),
        ("3 begin clear end reverse", ["hazard"]),
        ("3 begin clear end replay reverse", ["clean"]),
        ("2 reverse unknown", ["clean", "incomplete"]),
        ("1 aside read", ["hazard"]),
        ("1 aside sync read", ["clean"]),
    ],
)
def test_a_launch_is_checked_with_what_is_in_memory(program, steps, expected):
    report = run(program, steps)
    assert (verdicts(report), report.failures) == (expected, ())


def test_copying_back_what_was_not_executed_stops_the_program_unless_trusted(program, capfd):
    stopped = run(program, "count read 3 reverse", execute_seconds=0)
    assert (verdicts(stopped), stopped.exit_code(), capfd.readouterr().out) == (
        ["clean", "incomplete"],
        3,
        "",
    )
    report = run(program, "count read 3 reverse", execute_seconds=0, trust_reads=True)
    assert verdicts(report) == ["clean", "hazard"]
    lines = {access.line for access in report.results[1].findings[0].accesses}
    assert all("tile[" in SOURCE.read_text().splitlines()[line - 1] for line in lines) and len(lines) == 2
    assert any("given zeros" in note for note in report.notes)


def test_a_struct_keeps_its_pointers_and_maps_and_loses_its_padding(program):
    assert verdicts(run(program, "clustered clustered", save="saved")) == ["clean"]
    (launch,) = map(unrace.load_launch, Path("saved").iterdir())
    assert (launch.grid, launch.block, launch.cluster, launch.smem) == (
        (132, 1, 1),
        (32, 2, 1),
        (2, 1, 1),
        512,
    )
    pointer, tensor_map = launch.args[0].fields.values()
    assert pointer == Buffer(tensor_map.buffer.name, 16, 40 << 30)
    assert (tensor_map.box, tensor_map.shape, tensor_map.swizzle_bytes) == ((32, 8), (64, 32), 128)


def test_the_program_keeps_its_output_its_errors_and_its_fate(program, capfd):
    report = run(program, "7 read overflow 2 reverse")
    assert capfd.readouterr().out.split() == ["7", "cudaErrorInvalidValue"] and report.exit_code() == 0
    report = run(program, "3 reverse crash")
    assert verdicts(report) == ["hazard"] and report.exit_code() == 2 and "signal 6" in report.failures[0]


def test_kernels_compute_print_and_assert(program, capfd):
    report = run(program, "4 count read speak managed count speak sync peek 9 speak sync")
    lines = [
        "5",
        "call 11 sees 5",
        "call 12 sees 4",
        "cudaSuccess",
        "4 12",
        "call 13 sees 9",
        "cudaErrorAssert",
    ]
    assert capfd.readouterr().out.splitlines() == lines and not report.failures


def test_what_a_driver_refuses_is_refused(program, capfd):
    run(program, "refused")
    assert capfd.readouterr().out.split() == ["1", "0"] * 6


def test_programs_that_the_command_starts_get_a_gpu_each(program, capfd):
    report = unrace.run("sh", ["-c", '"$0" 1 count read; "$0" 3 reverse', program], arch="sm_90", jobs=1)
    assert sorted(verdicts(report)) == ["clean", "hazard"] and capfd.readouterr().out == "2\n"


def test_a_program_in_this_folder_needs_no_path_and_an_nvidia_target(program):
    Path("local").symlink_to(program)
    assert verdicts(run("local", "2 reverse")) == ["clean"]
    with pytest.raises(InputError, match="cannot run on gfx942"):
        run("local", "2 reverse", arch="sm_90,gfx942")


def test_a_program_with_the_runtime_linked_in_is_told_the_remedy(tmp_path):
    static = build(tmp_path)
    with pytest.raises(InputError, match="-cudart shared"):
        run(static, "")
    (result,) = unrace.run("sh", ["-c", '"$0"', static], arch="sm_90", jobs=1)
    assert result.verdict == "incomplete" and "-cudart shared" in result.gaps[0].reason
