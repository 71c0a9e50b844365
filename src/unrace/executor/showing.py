"""Shows what a race does: runs the launch under an ordinary schedule, and under those that its finding names.

This is the model's word. It says that the PTX memory model allows the wrong result, not that a given GPU
gives it.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from unrace.executor.arguments import buffers_of
from unrace.executor.launches import execute
from unrace.executor.memory import Bytes, DeviceMemory, allocate
from unrace.executor.programs import resolved
from unrace.executor.steering import Schedule, is_asynchronous
from unrace.executor.stops import Fault, Stopped, TooLong
from unrace.ir import ops
from unrace.ir.program import Program
from unrace.model.launch import Argument, Buffer, Launch
from unrace.model.results import Access, Finding
from unrace.model.threads import WARP, WARPGROUP

# Tried in turn for buffers whose size is not given.
_GUESSED_BYTES = (1 << 20, 16 << 20, 256 << 20)
# A launch that takes longer runs only the clusters that the finding names.
_WHOLE_LAUNCH_SECONDS = 0.5
# Above every host address, and the same in each run, since a kernel may store a pointer.
_FIRST_ADDRESS = 1 << 56
_PATTERN_BYTES = 2 * 65521


@dataclass(frozen=True)
class Shown:
    """`differences` has, for each buffer that differs, how many of its bytes do and how many it has.

    `schedule` says in words what gave them, or gave the `stop`: a hang or a fault that the ordinary schedule
    has not. `ctas` are those that were run, if not all.
    """

    differences: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    schedule: str = ""
    stop: str = ""
    ctas: tuple[int, ...] = ()
    schedules_tried: int = 0


def show_race(
    launch: Launch,
    finding: Finding | None,
    memory: DeviceMemory | None = None,
    *,
    limit_seconds: float | None = None,
) -> Shown:
    """With no finding, it delays everything that can be delayed, which a kernel with no race does not notice.

    It works on copies of `memory`. Buffers with no contents get small numbers, and missing scalars are 1.
    Raises `Stopped` if the ordinary schedule cannot be run; `limit_seconds` is for each run.
    """
    launch, program = resolved(launch)
    launch = replace(launch, args=_completed(launch, program))
    named = sorted({cta for access in (finding.accesses if finding else ()) for cta in access.ctas[:2]}) or [
        0
    ]
    runs, expected = _ordinary_run(launch, program, memory or DeviceMemory(), tuple(named), limit_seconds)
    tried = 0
    for words, schedule in _for_finding(launch, finding) if finding else delaying_everything(launch):
        tried += 1
        try:
            found = runs.run(schedule)
        except TooLong:
            raise
        except Stopped as stopped:
            return Shown({}, words, str(stopped), runs.ctas, tried)
        counts = {name: int(np.count_nonzero(found[name] != expected[name])) for name in runs.initial}
        if any(counts.values()):
            differences = {name: (count, expected[name].size) for name, count in counts.items() if count}
            return Shown(differences, words, "", runs.ctas, tried)
    return Shown(ctas=runs.ctas, schedules_tried=tried)


def delaying_everything(launch: Launch) -> Iterator[tuple[str, Schedule]]:
    """Schedules that are as far from the ordinary one as they can be, whatever the kernel."""
    launch, program = resolved(launch)
    # The check only warns of a cp.async with no proxy fence, since CUTLASS does without.
    every = frozenset(op.ptx_line for op in program.body if not isinstance(op, ops.AsyncCopy))
    late = frozenset(op.ptx_line for op in program.body if is_asynchronous(op))
    yield (
        "every asynchronous operation is late, and the async proxy sees only fenced stores",
        Schedule(late, unfenced=every),
    )
    for warps in _warpgroups(launch):
        yield f"the asynchronous operations of {_words(warps)} are late", Schedule(late, warps)


def _for_finding(launch: Launch, finding: Finding) -> Iterator[tuple[str, Schedule]]:
    if not finding.accesses:
        return
    first, second = finding.accesses[0], finding.accesses[:2][-1]
    pairs = finding.ptx_pairs or ((first.ptx_line, second.ptx_line),)
    firsts, seconds = (frozenset(lines) for lines in zip(*pairs, strict=True))
    if "proxy-fence" in finding.code:
        yield (
            f"the async proxy does not see what {_place(first)} stores until a fence",
            Schedule(unfenced=firsts),
        )
    resident = max((*first.ctas[:2], *second.ctas[:2], 0)) + 1
    for access, lines, others in ((first, firsts, seconds), (second, seconds, frozenset[int]())):
        ctas = frozenset(access.ctas[:1])
        singles = [frozenset([warp]) for warp in dict.fromkeys((*access.warps[:1], *access.warps[-1:]))]
        for warps in dict.fromkeys((frozenset(access.warps), *_warpgroups(launch), *singles)):
            words = f"{_place(access)} takes effect as late as it can in {_words(warps)}"
            yield words, Schedule(lines, warps, eager=others, resident_ctas=resident)
            if ctas and launch.grid != (1, 1, 1):
                yield (
                    f"{words} of CTA {min(ctas)}",
                    Schedule(lines, warps, ctas, others, resident_ctas=resident),
                )


def _warpgroups(launch: Launch) -> list[frozenset[int]]:
    warps, size = -(-int(np.prod(launch.block or 1)) // WARP), WARPGROUP // WARP
    return [
        frozenset(range(first, min(first + size, warps))) for first in range(0, warps, size) if warps > size
    ]


def _place(access: Access) -> str:
    return f"{access.opcode} at {access.file}:{access.line}"


def _words(warps: frozenset[int]) -> str:
    if len(warps) < 2:
        return f"warp {min(warps)}" if warps else "every warp"
    is_run = max(warps) - min(warps) + 1 == len(warps)
    return "warps " + (f"{min(warps)}-{max(warps)}" if is_run else ", ".join(map(str, sorted(warps))))


def _completed(launch: Launch, program: Program) -> dict[int | str, Argument]:
    """What a check does without, because it decides no address and no branch."""
    args, given = dict(launch.args), set(map(str, launch.args))
    for position, param in enumerate(program.params):
        if (
            given.isdisjoint((str(position), param.name, *launch.arg_names[position : position + 1]))
            and not param.is_array
        ):
            args[position] = Buffer() if param.size_bytes == 8 and param.type != "f64" else 1
    return args


@dataclass
class _Runs:
    """Runs of one launch from the same `initial` contents."""

    launch: Launch
    initial: dict[str, Bytes]
    addresses: dict[str, int]
    limit_seconds: float | None
    ctas: tuple[int, ...] = ()

    def run(self, schedule: Schedule) -> dict[str, Bytes]:
        """Always with a schedule: without one, products are joined, and so rounded differently."""
        memory = DeviceMemory()
        for name, contents in self.initial.items():
            memory.add(name, allocate(contents.size, contents), self.addresses[name])
        limit = self.limit_seconds
        execute(
            self.launch, memory, output=lambda _: None, schedule=schedule, ctas=self.ctas, limit_seconds=limit
        )
        return memory.arrays


def _ordinary_run(
    launch: Launch, program: Program, memory: DeviceMemory, ctas: tuple[int, ...], limit_seconds: float | None
) -> tuple[_Runs, dict[str, Bytes]]:
    buffers = {name: each for name, each in buffers_of(launch, program).items() if name not in memory.named}
    is_guessed = any(each.size_bytes is None and each.data is None for each in buffers.values())
    addresses = {name: region.address for name, region in memory.named.items()}
    addresses |= {name: _FIRST_ADDRESS + (index << 40) for index, name in enumerate(buffers)}
    for guess in _GUESSED_BYTES:
        initial = memory.arrays | {
            name: _contents(seed, each, guess) for seed, (name, each) in enumerate(buffers.items())
        }
        runs = _Runs(launch, initial, addresses, limit_seconds, ctas)
        try:
            with suppress(Fault, TooLong):
                whole = replace(runs, ctas=(), limit_seconds=_WHOLE_LAUNCH_SECONDS)
                return replace(whole, limit_seconds=limit_seconds), whole.run(Schedule())
            return runs, runs.run(Schedule())
        except Fault as fault:
            if not (is_guessed and fault.kind == "stray") or guess == _GUESSED_BYTES[-1]:
                raise
    raise AssertionError


def _contents(seed: int, buffer: Buffer, guessed_bytes: int) -> Bytes:
    """Unknown bytes get a pattern that is a small, finite number in every float format."""
    data = buffer.data or b""
    size = max(len(data), buffer.size_bytes or 0) or buffer.offset + guessed_bytes
    draws = np.random.default_rng(seed).integers(0, 1 << 16, _PATTERN_BYTES // 2)
    pattern = (draws & 0x80BF | (0x38 + draws % 251 % 6) << 8).astype("<u2").view(np.uint8)
    contents = np.resize(pattern, size)
    contents[: len(data)] = np.frombuffer(data, np.uint8)
    return contents
