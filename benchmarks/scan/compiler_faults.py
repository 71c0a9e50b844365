"""Two faults that Triton releases put into the machine code of a plain pipelined matmul.

    python -m benchmarks.scan.compiler_faults [FOLDER]... [--on-gpu]

Each FOLDER holds one release, as `pip install --target FOLDER triton==VERSION` makes it; with none, the
installed one is used. `--on-gpu` instead runs the sm_90 kernels on a Hopper card and counts wrong results.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import unrace

# BM, BN, BK, warps, stages
MIXED_TILES = ((64, 128, 128, 4, 2), (128, 256, 32, 8, 3), (64, 256, 64, 4, 3))
LAUNCHES = 100


def scanned(code: str | bytes) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "matmul")).write_bytes(code.encode() if isinstance(code, str) else code)
        report = unrace.scan(path)
    return report[0].errors[0].code if report.verdict == "hazard" else report.verdict


def installed_release() -> None:
    os.environ["TRITON_HIP_USE_ASYNC_COPY"] = "1"
    import triton

    from benchmarks.scan.triton_corpus import compile_kernel, matmul

    mixed = compile_kernel(matmul, ("*i8", "*bf16", "*fp32"), "sm_90", MIXED_TILES[0]).asm["cubin"]
    direct = compile_kernel(matmul, ("*fp16", "*fp16", "*fp32"), "gfx950", (128, 128, 64, 8, 2)).asm["amdgcn"]
    print(f"{triton.__version__:<8} {scanned(mixed):<24} {scanned(direct)}", flush=True)


def on_gpu() -> None:
    import torch

    from benchmarks.scan.triton_corpus import matmul

    m = n = k = 4096
    a = torch.randint(-4, 5, (m, k), device="cuda", dtype=torch.int8)
    b = torch.randint(-4, 5, (n, k), device="cuda").bfloat16()
    exact, c = a.float() @ b.float().T, torch.empty(m, n, device="cuda")
    for rows, columns, depth, warps, stages in MIXED_TILES:
        wrong = 0
        for _ in range(LAUNCHES):
            launch = matmul[m // rows, n // columns]
            kernel = launch(a, b, c.zero_(), n, k, rows, columns, depth, num_warps=warps, num_stages=stages)
            wrong += not torch.equal(c, exact)
        verdict, card = scanned(kernel.asm["cubin"]), torch.cuda.get_device_name()
        print(f"{rows}x{columns}x{depth}: {verdict}; {wrong} of {LAUNCHES} launches wrong on {card}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="*")
    parser.add_argument("--on-gpu", action="store_true")
    options = parser.parse_args()
    if options.on_gpu:
        return on_gpu()
    print(f"{'Triton':<8} {'int8 x bf16, sm_90':<24} fp16 with loads to LDS, gfx950", flush=True)
    installed_release()
    for folder in options.folders:
        program = f"import {__spec__.name} as faults; faults.installed_release()"
        search_path = os.pathsep.join([folder, *filter(None, [os.environ.get("PYTHONPATH")])])
        subprocess.run(
            [sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": search_path}, check=True
        )


if __name__ == "__main__":
    main()
