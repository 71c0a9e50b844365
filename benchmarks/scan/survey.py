"""Scan real code: how many kernels of each kind, what is reported, and how fast.

    python -m benchmarks.scan.survey PATH... [--every N]

The speed is CPU time for reading the listing and applying the rules, so the disassembler's is left out.
"""

import argparse
import resource
import time
from collections import Counter, defaultdict

from benchmarks.scan.functions import functions
from unrace.isa.amd.decode import decode as amd_decode
from unrace.isa.sass.decode import decode as sass_decode


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--every", type=int, default=1, help="take one binary in this many")
    options = parser.parse_args()
    counts, seconds, examples = defaultdict(Counter), Counter(), {}
    for function in functions(options.paths, options.every):
        _forget_decoded_lines()
        started = time.process_time()
        program = function.read()
        result = function.check(program)
        seconds[function.arch] += time.process_time() - started
        tally = counts[function.arch]
        tally.update(["kernels", result.verdict])
        tally["instructions"] += len(program.instructions)
        tally["with A in registers"] += any(getattr(each, "fragment", 0) for each in program.instructions)
        kinds = {f"{each.severity}[{each.code}]": each.accesses[-1].detail for each in result.findings}
        for kind, detail in [*kinds.items(), *(("gap", gap.reason) for gap in result.gaps[:1])]:
            tally[kind] += 1
            examples.setdefault((function.arch, kind), f"{function.source[:200]}: {detail}")
    for arch, tally in sorted(counts.items()):
        print(f"{arch}: {tally['instructions'] / seconds[arch]:,.0f} instructions a second")
        for name, count in sorted((+tally).items()):
            example = examples.get((arch, name)) if not name.startswith("note") else None
            print(f"  {count:>9,} {name}" + (f", such as {example}" if example else ""))
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")


def _forget_decoded_lines():
    """`functions` has just read these lines to split them, which would flatter the timing."""
    amd_decode.cache_clear()
    sass_decode.cache_clear()


if __name__ == "__main__":
    main()
