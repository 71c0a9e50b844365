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
    log = subprocess.run([*command, "-v"], cwd=folder, check=True, capture_output=True, text=True).stderr
    return (folder / "program").rename(folder / "le progrès"), log


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path, log = build(tmp_path_factory.mktemp("compiled"), "-cudart", "shared")
    top = Path(next(line for line in log.splitlines() if line.startswith("#$ TOP=")).partition("=")[2])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_LIBRARY_PATH", f"{top / 'lib'}:{top / 'lib64'}", prepend=":")
        yield path


def run(program, steps, **options):
    return unrace.run(program, steps.split(), **{"arch": "sm_90", "jobs": 1, **options})


def verdicts(report):
    return [result.verdict for result in report]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("2 reverse reverse 3 reverse", ["clean", "hazard"]),
        ("2 reverse unfence reverse", ["clean", "hazard"]),
        ("2 read reverse", ["clean"]),
        ("managed reverse", ["hazard"]),
        ("reverse", ["incomplete"]),
        ("2 count reverse 2 reverse", ["clean", "incomplete", "clean"]),
        ("2 reverse count read 2 reverse 1 reverse", ["clean", "clean", "incomplete"]),
        ("managed count 2 reverse", ["clean", "incomplete"]),
        ("2 begin reverse end 3 replay", ["clean", "hazard"]),
        ("3 begin clear end reverse", ["incomplete"]),
        ("3 begin clear end replay reverse", ["clean"]),
        ("2 reverse unknown", ["clean", "incomplete"]),
    ],
)
def test_a_launch_is_checked_with_what_the_host_has_put_in_memory(program, steps, expected):
    report = run(program, steps)
    assert (verdicts(report), report.failures) == (expected, ())


def test_reads_can_be_trusted(program):
    report = run(program, "count read 3 reverse", trust_reads=True)
    assert verdicts(report) == ["clean", "hazard"]
    lines = {access.line for access in report.results[1].findings[0].accesses}
    assert all("tile[" in SOURCE.read_text().splitlines()[line - 1] for line in lines) and len(lines) == 2
    assert any("no launch was taken to depend" in note for note in report.notes)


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


def test_a_child_process_cannot_launch_unseen(program):
    report = run(program, "2 reverse fork")
    assert verdicts(report) == ["clean", "incomplete"] and "child" in report.results[1].gaps[0].reason


def test_a_program_in_this_folder_needs_no_path_and_an_nvidia_target(program):
    Path("local").symlink_to(program)
    assert verdicts(run("local", "2 reverse")) == ["clean"]
    with pytest.raises(InputError, match="cannot run on gfx942"):
        run("local", "2 reverse", arch="sm_90,gfx942")


def test_a_program_with_the_runtime_linked_in_is_refused(tmp_path):
    with pytest.raises(InputError, match="-cudart shared"):
        run(build(tmp_path)[0], "")
