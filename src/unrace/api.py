"""The public functions. They return data and print nothing; docs/api.md has their options.

What only one function needs is imported there, because start-up is much of a short check's time.
"""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any, Literal, get_args

from unrace.engine.batches import Progress, check_all
from unrace.engine.result_cache import Checker
from unrace.model.codes import Code, lookup
from unrace.model.errors import InputError
from unrace.model.launch import GlobalMemory
from unrace.model.results import Report
from unrace.plumbing import fields
from unrace.plumbing.reading import PathLike
from unrace.programs.policy import settings as project
from unrace.programs.policy.acceptance import Policy
from unrace.programs.policy.baseline import command_line
from unrace.sources.inputs import Target, find_inputs, launches_of
from unrace.sources.shapes import MakeLaunch, Shapes, launches_for
from unrace.sources.triton.support import require_triton

if TYPE_CHECKING:
    from unrace.card.outcomes import Confirmations, Stress
    from unrace.repair.fixing import Fix
    from unrace.repair.triton_switch import Switch


def check(
    target: Any,
    /,
    *args: Any,
    global_memory: GlobalMemory = "auto",
    executor: Executor | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Check a file, a `Launch`, a list of those, or a Triton or Gluon kernel.

    A kernel is followed by its grid and arguments: `check(kernel, grid, *args, arch="sm_90", **meta)`.
    The others take the options of `unrace check` as keywords (`grid=(64, 32)`, `args={"n": 512}`).

    Raises `UnraceError` if nothing could be checked. If only some launches could not, `Report.failures`
    says why.
    """
    fields.choice(global_memory, get_args(GlobalMemory))
    inputs = find_inputs(target, args, options)  # source -> launches
    checker = Checker(inputs.cache, executor, global_memory)
    report = check_all(inputs, checker, progress, or_raise=True)  # launches -> results
    return Policy().apply(report)  # less what comments in the source suppress


def scan_shapes(
    make_launch: MakeLaunch,
    shapes: Shapes,
    *,
    sm_counts: Iterable[int] | None = None,
    global_memory: GlobalMemory = "auto",
    executor: Executor | None = None,
) -> Report:
    """Check the launch that `make_launch` returns for each shape; None skips a shape.

    `shapes` maps keywords to the values to combine, or lists the shapes: a dict is passed as keywords, a
    tuple as positional arguments. With `sm_counts`, each shape is tried with each `sm_count=`.
    Every result has its shape in `config`.
    """
    return check(launches_for(make_launch, shapes, sm_counts), global_memory=global_memory, executor=executor)


def run(
    script: PathLike | None = None,
    args: Sequence[PathLike] = (),
    *,
    module: str | None = None,
    baseline: PathLike | Literal[False] | None = None,
    write_baseline: PathLike | None = None,
    **options: Any,
) -> Report:
    """Run a script, a command or a module in a new process, and check each distinct launch.

    The keywords are the options of `unrace run`; those left out come from `[tool.unrace]`. `executor`
    checks in place of `jobs` processes. `progress` is told how many launches are done, and of how many. A
    program that fails or is interrupted gives a report of the launches so far, with a failure.
    """
    from unrace.programs import run as programs

    settings, controls = project.load().taking(options)
    command = [*programs.command_for(script, module), *map(str, args)]
    policy = Policy.load(baseline, settings, write_baseline)
    report = programs.run(command, settings, policy, must_vary=bool(options.get("vary")), **controls)
    choices = {name: options.get(name) for name in ("kernels", "exclude", "vary")}
    return policy.conclude(report, command_line("run", [module or script, *args], choices))


def guard(kernel: Any = None) -> Any:
    """Drop hazardous configurations before Triton times them, and log why.

    With no argument it guards every autotuned kernel of this process. It also decorates one kernel, above
    `@triton.autotune`. A launch for which no configuration is left raises `UnraceError`.
    """
    require_triton()
    from unrace.programs.guard import guard_all, guard_one

    if kernel is None:
        guard_all()
    else:
        guard_one(kernel)
    return kernel


def scan(*paths: PathLike | Iterable[PathLike], **options: Any) -> Report:
    """Apply the machine-code rules to every kernel in these files and folders.

    The keywords are the options of `unrace scan`, and `executor`. A file that is damaged or foreign is named
    in `Report.failures`, and the scan goes on.
    """
    from unrace.scanner import inputs

    return inputs.scan(*paths, **options)


def fix(target: Target | Sequence[Target], /, *, strict: bool = False, **options: Any) -> "Fix":
    """Insert or move the least synchronisation that makes `target` check clean. Writes nothing.

    `target` and `options` are as for `check`; several launches must share their PTX. With `strict`, warnings
    are repaired too.
    """
    from unrace.repair.fixing import repair

    launches = launches_of(target, options)
    if len({launch.ptx for launch in launches}) != 1:
        raise InputError("fix repairs one PTX module at a time; choose it with --kernel or --arch")
    return repair(launches, strict=strict)


def fix_triton() -> "Switch":
    """From now on, repair each Triton and Gluon kernel of this process before it first runs.

    For gfx950, compile without packed FP32 arithmetic. `.off()` on the result, or the end of a `with` block,
    puts everything back.
    """
    require_triton()
    from unrace.repair.triton_switch import Switch

    return Switch()


def stress(target: Any, /, *args: Any, **options: Any) -> "Stress":
    """Repeat a function, a launch or a whole program on a GPU, and compare the outputs bit for bit.

    `target` is a callable, followed by its arguments; a `.py` file, followed by its command line; or a
    `Launch`, a file that `check` reads, or a list of those. docs/hardware.md lists the options of each.
    """
    from unrace.card.stressing.stress import stress

    return stress(target, *args, **options)


def confirm(target: Target | Sequence[Target], /, **options: Any) -> "Confirmations":
    """Check a launch, then force each error to happen on a GPU. docs/hardware.md lists the options."""
    from unrace.card.forcing.confirm import confirm

    return confirm(target, **options)


def explain(code: str) -> Code:
    """What a finding code means, with a broken and a fixed example. `error[CODE]` is understood too."""
    name = code.strip().lower().rpartition("[")[2].rstrip("]:")
    return lookup(name.replace("_", "-"))
