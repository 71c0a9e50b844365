"""Builds CUTLASS's convolutions, sparse GEMMs and K = 96 GEMMs, and runs them with no GPU.

`python -m benchmarks.execution.cutlass_forms CUTLASS FOLDER [NAME...]`, with a checkout of CUTLASS 4.
Programs that are already in FOLDER are not built again.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

import unrace
from unrace.binaries import tools

AUTO = "epilogue::collective::EpilogueScheduleAuto"


def types(tile: str, pair: int, element: str, schedule: str, epilogue: str = AUTO, **more: str) -> str:
    given = {
        "MmaTile": f"Shape<{tile}>",
        "Cluster": f"Shape<_{pair}, _1, _1>",
        "Input": f"cutlass::{element}",
    }
    given |= {"Schedule": f"cutlass::{schedule}", "EpilogueSchedule": epilogue, **more}
    return "".join(f"using {name} = {each};\n" for name, each in given.items())


def convolution(rows: int) -> str:
    schedule = "conv::collective::KernelScheduleAuto"
    return types(
        f"_{rows}, _64, Shape<_64>",
        1,
        "half_t",
        schedule,
        AUTO if rows > 64 else "epilogue::TmaWarpSpecialized",
    )


def sparse(pair: int, element: str, k: int) -> str:
    schedule = f"gemm::KernelSparseTmaWarpSpecialized{pair}SmSm100"
    return types(
        f"_{128 * pair}, _128, _{k}", pair, element, schedule, f"epilogue::TmaWarpSpecialized{pair}Sm"
    )


def k96(pair: int, columns: int, block: int) -> str:
    schedule = f"gemm::KernelTmaWarpSpecialized{pair}SmBlockScaledMxNvf4UltraVs{block}Sm103"
    scale = f"cutlass::float_ue{'4m3' if block == 16 else '8m0'}_t"
    tile, epilogue = f"_{128 * pair}, _{columns}, Int<768>", f"epilogue::NoSmemWarpSpecialized{pair}Sm"
    return (
        types(tile, pair, "float_e2m1_t", schedule, epilogue, Scale=scale)
        + f"constexpr int BLOCK = {block};\n"
    )


PROGRAMS = {
    "sm90-convolution": convolution(64),
    "sm100-convolution": convolution(128),
    "sm100-sparse-f16": sparse(2, "half_t", 128),
    "sm100-sparse-tf32": sparse(1, "tfloat32_t", 64),
    "sm100-sparse-fp8": sparse(1, "float_e4m3_t", 256),
    "sm103-k96-nvfp4": k96(2, 256, 16),
    "sm103-k96-mxfp4": k96(1, 128, 32),
}


def build(name: str, headers: str, program: Path) -> None:
    number, kind = name.removeprefix("sm").split("-")[:2]
    runtime = next(Path(find_spec("nvidia").submodule_search_locations[0]).glob("*/lib/libcudart.so.*"))
    program.with_name("choices.h").write_text(f"using Arch = arch::Sm{number};\n{PROGRAMS[name]}")
    command = [
        tools.require("nvcc"),
        Path(__file__).with_suffix(".cu"),
        "-o",
        program,
        f"-DRUN_{kind.upper()}",
    ]
    command += [
        f"-gencode=arch=compute_{number}a,code=compute_{number}a",
        "-lineinfo",
        "-std=c++17",
        "-DNDEBUG",
    ]
    command += [
        "--expt-relaxed-constexpr",
        "-I",
        f"{headers}/include",
        "-I",
        f"{headers}/tools/util/include",
        "-I",
        program.parent,
    ]
    tools.run([*command, "-cudart=shared", f"-Xlinker=-rpath={runtime.parent}"])


if __name__ == "__main__":
    headers, folder, *names = sys.argv[1:]
    for name in names or PROGRAMS:
        if not (program := Path(folder, name)).exists():
            build(name, headers, program)
        report = unrace.run(program, arch=f"sm_{name[2:].partition('-')[0]}", jobs=1)
        print(name, report.verdict, *report.failures, flush=True)
