"""Are the launches that are checked with no GPU the ones that ship? Needs an NVIDIA GPU.

    python -m benchmarks.compare_launches PROGRAM.py...

Runs each program on the card and on its stand-in, and lists the launches that only one of the two made.
"""

import re
import sys
import tempfile
import zlib
from pathlib import Path

import unrace
from unrace.card.driver import open_driver
from unrace.model.cards import card_for


def described(launch):
    """Its code less line tables and comments, its shape, and its integer arguments."""
    code = re.sub(r"(?m)//.*|^\s*\.(loc|file|version)\b.*", "", launch.ptx.partition(".section")[0])
    numbers = tuple(value for value in launch.args.values() if isinstance(value, int) and value)
    checksum = zlib.crc32("".join(code.split()).encode())
    return launch.kernel, f"{checksum:08x}", launch.grid, launch.block, launch.smem or 0, numbers


def launches(program, arch):
    with tempfile.TemporaryDirectory() as folder:
        report = unrace.run(program, arch=arch, save=folder, ptx_only=True, baseline=False)
        for failure in report.failures:
            print(f"  on {arch or 'the card'}: {failure}")
        return {described(unrace.load_launch(path)) for path in Path(folder).glob("*.json")}


def main(programs):
    arch = card_for(open_driver().device(0).arch).arch
    missed = 0
    for program in programs:
        real, virtual = launches(program, None), launches(program, arch)
        print(f"{program}: {len(real & virtual)} of the card's {len(real)} launches are checked with no GPU")
        for label, only in (("only on the card", real - virtual), ("only with no GPU", virtual - real)):
            for launch in sorted(only):
                print(f"  {label}:", *launch)
        missed += len(real - virtual)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
