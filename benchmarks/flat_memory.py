"""The peak memory of `unrace run` and of all that it starts, for programs of few launches and of many.

python -m benchmarks.flat_memory [--launches 1000 10000] [triton compiled triton-distinct compiled-distinct]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

SOURCE = Path(__file__).parent / "programs" / "many_launches.py"
CASES = ("triton", "compiled", "triton-distinct", "compiled-distinct")
_ROLES = {b"unrace.programs.server": "virtual GPU", b"\0run\0": "checker", b"many_launches": "program"}


def peaks_mb(command: list[str], cache: Path) -> dict[str, float]:
    """The virtual GPU of a compiled program is no child of it, so processes are known by their group."""
    environment, peaks = {**os.environ, "UNRACE_CACHE_DIR": str(cache)}, dict[str, float]()
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, process_group=0)
    while process.poll() is None:
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError, IndexError, StopIteration):
                if os.getpgid(int(folder.name)) == process.pid:
                    role = next(
                        role for mark, role in _ROLES.items() if mark in (folder / "cmdline").read_bytes()
                    )
                    kilobytes = int((folder / "status").read_text().split("VmHWM:")[1].split()[0])
                    peaks[role] = max(peaks.get(role, 0), kilobytes / 1024)
        time.sleep(0.1)
    assert process.returncode == 0, command
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--launches", nargs="+", default=("1000", "10000"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compiled, cache = Path(scratch, "many_launches"), Path(scratch, "cache")
        nvcc = ["nvcc", "-arch=sm_90", "-lineinfo", "-cudart", "shared"]
        subprocess.run([*nvcc, SOURCE.with_suffix(".cu"), "-o", compiled], check=True)
        for case in options.cases:
            kind, *arguments = case.split("-")
            run = [sys.executable, "-m", "unrace", "run", "--arch", "sm_90", "--jobs", "1"]
            run.append(str(SOURCE if kind == "triton" else compiled))
            peaks_mb([*run, "2"], cache)  # so that no measured run compiles
            for launches in options.launches:
                peaks = sorted(peaks_mb([*run, launches, *arguments], cache).items())
                shown = ", ".join(f"{role} {size:.0f} MB" for role, size in peaks)
                print(f"{case:18} {launches:>6} launches: {shown}", flush=True)


if __name__ == "__main__":
    main()
