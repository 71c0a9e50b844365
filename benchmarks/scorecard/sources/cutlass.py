"""CUTLASS's GEMMs, from the headers that `sgl-deep-gemm` installs, as programs under `unrace run`."""

import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import unrace
from benchmarks.scorecard.corpus import Recipe, Timed, cpu_seconds
from unrace.binaries import tools

SIZES = ("4096", "7168", "2048")
FP8 = "cutlass::float_e4m3_t"


@dataclass(frozen=True)
class Choices:
    """Each field becomes the C++ type of that name."""

    MmaTile: str
    Cluster: str
    Schedule: str = "collective::KernelScheduleAuto"
    EpilogueSchedule: str = "epilogue::collective::EpilogueScheduleAuto"
    Scheduler: str = "void"
    Input: str = "cutlass::half_t"


def build(name: str, choices: Choices) -> list[Timed]:
    number = name.partition("-")[0].removeprefix("sm")
    headers = Path(find_spec("deep_gemm").origin).with_name("include")
    runtime = next(Path(find_spec("nvidia").submodule_search_locations[0]).glob("*/lib/libcudart.so.*"))
    types = asdict(choices) | {"Arch": f"cutlass::arch::Sm{number}"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "choices.h").write_text(
            "".join(f"using {key} = {each};\n" for key, each in types.items())
        )
        command = [tools.require("nvcc"), Path(__file__).with_name("cutlass_gemm.cu"), "-o", f"{folder}/gemm"]
        command += [
            f"-gencode=arch=compute_{number}a,code=sm_{number}a",
            "-lineinfo",
            "-std=c++17",
            "-DNDEBUG",
        ]
        command += ["--expt-relaxed-constexpr", "-I", headers, "-I", folder]
        start = cpu_seconds()
        tools.run([*command, "-cudart=shared", f"-Xlinker=-rpath={runtime.parent}"])
        seconds = cpu_seconds() - start
        report = unrace.run(f"{folder}/gemm", SIZES, arch=f"sm_{number}", save=folder, jobs=1)
        assert not report.failures, report.failures
        return [(unrace.load_launch(path), seconds) for path in Path(folder).glob("*.json")]


def shape(*sizes: int) -> str:
    return f"Shape<{', '.join(f'_{size}' for size in sizes)}>"


def recipes() -> Iterator[Recipe]:
    epilogue = "epilogue::TmaWarpSpecialized"
    cooperative = Choices(
        shape(128, 128, 64), shape(2, 1, 1), "KernelTmaWarpSpecializedCooperative", f"{epilogue}Cooperative"
    )
    paired = Choices(shape(256, 128, 64), shape(2, 2, 1))
    programs = {
        "sm90-cooperative": cooperative,
        "sm90-pingpong": Choices(
            shape(64, 256, 64), shape(2, 2, 1), "KernelTmaWarpSpecializedPingpong", epilogue
        ),
        "sm90-stream-k": replace(cooperative, Scheduler="StreamKScheduler"),
        "sm90-fp8": replace(cooperative, MmaTile=shape(128, 128, 128), Input=FP8),
        "sm100-single": Choices(shape(128, 128, 64), shape(1, 1, 1)),
        "sm100-paired": paired,
        "sm100-stream-k": replace(paired, Scheduler="StreamKScheduler"),
        "sm100-fp8": replace(paired, MmaTile=shape(256, 256, 128), Input=FP8),
    }
    return (Recipe(name, partial(build, name, choices)) for name, choices in programs.items())
