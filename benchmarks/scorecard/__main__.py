"""Compile the corpus into FOLDER and print the scorecard. A second run goes on where the first stopped.

Delete FOLDER/results to measure again.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.scorecard.collect import RELEASES, SOURCES
from benchmarks.scorecard.tables import Scorecard

PARTS = ("corpus", "verdicts", "faults", "mutants", "footprints", "sentryward", "gpu")


def compile_corpus(folder: Path) -> None:
    """Other Triton releases are installed into the folder."""
    jobs = [(source, "") for source in SOURCES] + [("triton", RELEASES[-1])]
    for source, release in (*jobs, *(("faults", each) for each in RELEASES)):
        paths = [os.environ.get("PYTHONPATH", "")]
        if release:
            paths.insert(0, str(target := folder / "releases" / f"triton-{release}"))
            if not target.exists():
                install = ["pip", "install", "--quiet", "--no-deps", "--target", target, f"triton=={release}"]
                subprocess.run([sys.executable, "-m", *install], check=True)
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
        command = [sys.executable, "-m", "benchmarks.scorecard.collect", folder, source]
        if subprocess.run(command, env=environment, stdout=sys.stderr).returncode:
            print(f"Some of {source} did not compile, and is left out.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scorecard", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    scorecard = Scorecard(options.folder)
    for part in options.only:
        if part == "corpus":
            compile_corpus(options.folder)
        else:
            getattr(scorecard, part)()


if __name__ == "__main__":
    main()
