"""The scorecard's part on a Hopper GPU: `python -m benchmarks.scorecard.on_gpu FOLDER`.

Runs sm_90 mutants that cannot hang, gives them and the twins to racecheck, and Gluon programs to ConSan.
The answers go to FOLDER/results/gpu.json, where the scorecard finds them.
"""

import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.scorecard import corpus, mutants
from benchmarks.scorecard.checks import Journal
from tests.twins.table import TWINS
from unrace import Launch, load_launch, save_launch

SUBJECTS = (
    "faults/omit-nothing-3.6.0",
    "faults/shared-operand-3.9.0",
    "triton/sm90-matmul-3.6.0",
    "triton/sm90-attention-3.6.0",
    "triton/sm90-attention-backward-3.6.0",
    "deepgemm/sm90-bf16-128x2112x7168",
    "deepgemm/sm90-prenorm-137x7680-split",
    "inductor/sm90-matmul.1-triton_mm",
)
GLUON_PROGRAMS = (
    *("shared-operand", "store-tile", "omit-nothing", "omit-copy-wait"),
    *("omit-load-wait", "omit-mma-wait", "omit-store-wait", "omit-fence"),
)
PER_KIND = 6
LIMIT_SECONDS = 35
# A mutant with any other error might hang or fault the GPU.
_DATA_RACES = {
    *("read-write-race", "write-write-race", "operand-overwritten", "unfinished-write"),
    *("wrong-wait-count", "missing-proxy-fence", "global-race"),
}


def safe_mutants(folder: Path) -> dict[str, list[mutants.Mutant]]:
    journal = Journal(folder / "results" / "unrace.jsonl")
    cases = {case.key: case for case in corpus.cases(folder)}
    return {
        key: [
            mutant
            for mutant in mutants.of_case(folder, cases[key], journal, PER_KIND)
            if mutant.fate not in ("undecided", "not reached")
            and not mutant.outcome.reason
            and mutant.outcome.codes("error") <= _DATA_RACES
        ]
        for key in SUBJECTS
    }


def safe_twins() -> dict[str, Launch]:
    runnable = [twin for twin in TWINS if twin.answer]
    fixed = {f"twins/{twin.name}-fixed": twin.launch(fixed=True) for twin in runnable}
    return fixed | {
        f"twins/{twin.name}-broken": twin.launch(fixed=False) for twin in runnable if not twin.may_stall
    }


def _worker(*arguments: str, tool: tuple[str, ...] = ()) -> tuple[dict, str]:
    """What the worker answered in time, and all that it printed."""
    command = [
        "timeout",
        "-k1",
        str(LIMIT_SECONDS),
        *tool,
        sys.executable,
        "-m",
        f"{__package__}.gpu_workers",
    ]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True)
    if done.returncode:
        print(f"{arguments[:2]} ended with {done.returncode}: {done.stderr[-400:]}", file=sys.stderr)
    return dict(json.loads(line) for line in done.stdout.splitlines() if line.startswith('["')), done.stdout


def _compare(*paths: str) -> dict:
    return _worker("compare", *paths)[0]


def _consan(name: str) -> dict:
    return _worker("consan", name)[0]


def _racecheck(*paths: str) -> dict:
    tool = ("compute-sanitizer", "--tool=racecheck", "--print-limit=0", "--kernel-name=kns=subject_")
    seconds, log = _worker("launch_once", *paths, tool=tool)
    flagged = {paths[int(index)] for index in re.findall(r"^=+ .* at subject_(\d+)_", log, re.MULTILINE)}
    answers = {path: ["hazard" if path in flagged else "clean", taken] for path, taken in seconds.items()}
    if unanswered := paths[len(seconds) :]:  # A kernel that traps ends its process.
        answers[unanswered[0]] = ["failed", 0.0]
    return answers | (_racecheck(*unanswered[1:]) if len(unanswered) > 1 else {})


def main(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(32) as pool:
        names: dict[str, str] = {}

        def saved(name: str, launch: Launch) -> str:
            save_launch(launch, path := f"{scratch}/{len(names)}.json")
            names[path] = name
            return path

        def from_corpus(key: str) -> str:
            return saved(key, load_launch(folder / f"{key}.json"))

        jobs = [("consan", pool.submit(_consan, name)) for name in GLUON_PROGRAMS]
        for key, group in safe_mutants(folder).items():
            paths = [from_corpus(key), *(saved(mutant.name, mutant.launch) for mutant in group)]
            jobs += [("wrong", pool.submit(_compare, *paths)), ("racecheck", pool.submit(_racecheck, *paths))]
        small = [saved(name, launch) for name, launch in safe_twins().items()]
        small += [from_corpus(f"faults/{name}-3.6.0") for name in GLUON_PROGRAMS]
        jobs += [("racecheck", pool.submit(_racecheck, *small[start::4])) for start in range(4)]
        answers: dict[str, dict] = {tool: {} for tool, _ in jobs}
        for tool, job in jobs:
            answers[tool] |= {names.get(path, path): answer for path, answer in job.result().items()}
    (folder / "results" / "gpu.json").write_text(json.dumps(answers, indent=1))
    print({tool: len(found) for tool, found in answers.items()})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
