"""Hold the engine to a GPU's recorded answers: `python -m benchmarks.hardware.compare`."""

import json
import random
import sys
from functools import cache
from pathlib import Path

from benchmarks.hardware import footprints, integers
from unrace.checker.launch_check import check_launch


@cache
def answers() -> dict:
    return json.loads(Path(__file__).with_name("answers.json").read_text())


def integer_verdicts(instruction: str) -> tuple[str, str]:
    """Expecting the GPU's results, and then one changed bit. The right verdicts are clean and hazard."""
    results = [int(each, 16) for each in answers()["integers"][instruction].split()]
    changed = [*results[:-1], results[-1] ^ 1]
    right, wrong = (
        check_launch(integers.launch(instruction, each), global_memory="off") for each in (results, changed)
    )
    return right.verdict, wrong.verdict


def footprint_agrees(layout: footprints.Layout, sampled: int) -> bool:
    """Stores to all the chunks that the GPU did not read are no race, and a store to one that it read is."""
    read = sorted(chunk for chunks in answers()["wgmma footprints"][str(layout)].values() for chunk in chunks)

    def verdict(racing: set[int]) -> str:
        return check_launch(layout.racing(racing), global_memory="off").verdict

    chosen = random.Random(0).sample(read, min(sampled, len(read)))
    return verdict(set(range(footprints.CHUNKS)) - set(read)) == "clean" and all(
        verdict({each}) == "hazard" for each in chosen
    )


if __name__ == "__main__":
    verdicts = {each: integer_verdicts(each) for each in integers.INSTRUCTIONS}
    differing = [f"{each}: {found}" for each, found in verdicts.items() if found != ("clean", "hazard")]
    print(
        f"{len(verdicts) - len(differing)} of {len(verdicts)} integer forms agree with the {answers()['gpu']}"
    )
    layouts = [str(each) for each in footprints.LAYOUTS if not footprint_agrees(each, footprints.CHUNKS)]
    print(f"{len(footprints.LAYOUTS) - len(layouts)} of {len(footprints.LAYOUTS)} wgmma footprints agree")
    sys.exit("\n".join([*differing, *layouts]) or None)
