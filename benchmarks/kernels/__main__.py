"""Time each kernel beside its peer on a Hopper GPU, print the table and draw it."""

import argparse
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks.kernels import table
from benchmarks.kernels.building import build_kernels
from benchmarks.kernels.cases import Case, all_cases
from benchmarks.kernels.peers import Call
from benchmarks.kernels.timing import host_microseconds, median_microseconds

# Dense 16-bit FLOPs of one Hopper SM in a microsecond, at the 1830 MHz of NVIDIA's data sheet.
SM_FLOPS_PER_MICROSECOND = 4096 * 1830
LONG_MICROSECONDS = 500  # Calls that must take longer are repeated less.
OURS = "ours"


def copy_bytes_per_microsecond() -> float:
    """Bytes read plus bytes written."""
    source = torch.randint(256, (1 << 30,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_microseconds({"copy": lambda: target.copy_(source)})["copy"]


def calls_of(case: Case) -> dict[Hashable, Call]:
    problem = case.make()
    calls: dict[Hashable, Call] = {OURS: problem}
    for name, make_peer in case.peers.items():
        with suppress(ImportError):
            calls[name] = make_peer(problem)
    return calls


def measure_host(case: Case, sm_count: int) -> dict[Hashable, float]:
    is_long = (
        max(case.moved_bytes / 4e6, case.flops / (sm_count * SM_FLOPS_PER_MICROSECOND)) > LONG_MICROSECONDS
    )
    return host_microseconds(calls_of(case), *((10, 3) if is_long else (20, 7)))


def measure(case: Case, hosts: dict[Hashable, float], bandwidth: float, sm_count: int) -> table.Row:
    limit = max(
        (case.moved_bytes / bandwidth, table.BANDWIDTH),
        (case.flops / (sm_count * SM_FLOPS_PER_MICROSECOND), "tensor peak"),
    )
    is_long = limit[0] > LONG_MICROSECONDS
    times = median_microseconds(calls_of(case), rounds=16, repeats=1 if is_long else 2)
    ours = (
        case.operation,
        case.shape,
        case.is_held_out,
        case.moved_bytes,
        *limit,
        times.pop(OURS),
        hosts[OURS],
    )
    if not times:
        return table.Row(*ours)
    peer = min(times, key=times.__getitem__)
    return table.Row(*ours, str(peer), times[peer], hosts[peer])


def main() -> None:
    cases = all_cases()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument(
        "--only", choices=sorted({case.operation for case in cases}), help="time one operation"
    )
    parser.add_argument("--chart", type=Path, default=Path("kernels.svg"), help="default: %(default)s")
    options = parser.parse_args()
    if options.chart.suffix not in (".svg", ".png", ".pdf") or not options.chart.parent.is_dir():
        parser.error(
            f"--chart must be an .svg, .png or .pdf file in a folder that exists, not {options.chart}"
        )
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        parser.error("this benchmark needs a Hopper GPU (H100 or H200)")
    sm_count, name = torch.cuda.get_device_properties().multi_processor_count, torch.cuda.get_device_name()
    cases, rows = [case for case in cases if options.only in (None, case.operation)], []
    build_kernels((case.make(device="meta") for case in cases), sm_count)
    hosts, bandwidth = [measure_host(case, sm_count) for case in cases], copy_bytes_per_microsecond()
    title = f"{name}, torch {torch.__version__}, copy bandwidth {bandwidth / 1e6:.2f} TB/s"
    print(title, table.HEADER, sep="\n\n")
    for case, on_host in zip(cases, hosts, strict=True):
        rows.append(measure(case, on_host, bandwidth, sm_count))
        print(rows[-1], flush=True)
    print("", table.summary(rows), sep="\n")
    table.draw(rows, title, options.chart)


if __name__ == "__main__":
    main()
