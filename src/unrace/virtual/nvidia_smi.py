"""Stands in for `nvidia-smi`, which libraries run to learn whether there is a card, and which."""

import argparse
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from unrace.model.cards import Card, card_for
from unrace.plumbing.patching import Patches


def install(patches: Patches, card: Card) -> None:
    folder = Path(tempfile.mkdtemp(prefix="unrace-"))
    command = folder / "nvidia-smi"
    command.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m {__name__} {card.arch} "$@"\n')
    command.chmod(0o700)
    owner, path = os.getpid(), os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = f"{folder}{os.pathsep}{path}"

    def remove() -> None:
        os.environ["PATH"] = os.environ.get("PATH", "").replace(f"{folder}{os.pathsep}", "")
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)

    patches.callback(remove)


def main() -> None:
    parser = argparse.ArgumentParser("nvidia-smi (unrace's stand-in)")
    parser.add_argument("card", type=card_for)
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-i", "--id")
    parser.add_argument("--query-gpu", default="")
    parser.add_argument("--format", default="csv")
    options = parser.parse_args()
    card, unit = options.card, "" if "nounits" in options.format else " MiB"
    answers = {
        **dict.fromkeys(("name", "gpu_name"), card.name),
        **dict.fromkeys(("memory.total", "memory.free"), f"{card.memory_bytes >> 20}{unit}"),
        "memory.used": f"0{unit}",
        "compute_cap": "{}.{}".format(*card.capability),
        "index": "0",
        "count": "1",
    }
    fields = [field.strip() for field in options.query_gpu.split(",") if field]
    if fields and "noheader" not in options.format:
        print(", ".join(fields))
    print(", ".join(answers.get(field, "[N/A]") for field in fields) or f"GPU 0: {card.name}")


if __name__ == "__main__":
    main()
