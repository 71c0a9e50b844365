"""Running one launch again and again on the same inputs. A `Replay` lives in a child process."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from unrace.card.differences import Difference, compare, elements_named
from unrace.card.driver import Device, Driver, DriverError, open_driver
from unrace.card.helpers import Helpers
from unrace.card.outcomes import Condition
from unrace.card.replay.assembling import arch_for, assemble
from unrace.card.replay.memory import Memory, arguments_of
from unrace.ir import ops
from unrace.model.errors import InputError, ToolError
from unrace.model.launch import Dim3, Launch
from unrace.repair.listing import Listing
from unrace.sources.cuda.shapes import Shape

Digests = tuple[int, ...]
_PORTABLE_CLUSTER = 8
_MAX_LOAD_NS = 50_000_000


class LaunchFault(ToolError):
    """A kernel died on the GPU, which ends the process's use of it."""


@dataclass(frozen=True)
class View:
    """How to read a buffer when showing a difference. With no `columns` it is one row."""

    dtype: str
    columns: int | None = None


@dataclass(frozen=True)
class Trial:
    """A form of the kernel and how to run it. `grid` replaces the launch's own."""

    ptx: str
    condition: Condition = "default"
    grid: Dim3 | None = None
    ptxas_options: tuple[str, ...] = ()


class Replay:
    """`launch` has its kernel and block filled in."""

    def __init__(self, launch: Launch, driver: Driver | None = None) -> None:
        self.launch = launch
        self.driver = driver or open_driver()
        self.driver.use_first_device()
        self.helpers = Helpers(self.driver)
        listing = Listing(launch.ptx, launch.kernel, launch.ptx_name)
        self._arch = arch_for(listing.module.target, self.helpers.device.arch)
        self._usual_view = View(_likely_dtype(listing))
        self.memory = Memory(self.driver, arguments_of(launch, listing))
        self._initial = self._latest = self.helpers.digests(self.memory.ranges)
        self._written: set[int] = set()
        self._functions: dict[tuple[str, tuple[str, ...]], int] = {}
        self._streams = self.driver.new_stream(), self.driver.new_stream()
        self._launches = 0
        self._shortest_s = math.inf

    def device(self) -> Device:
        return self.helpers.device

    def function(self, trial: Trial) -> int:
        key = trial.ptx, trial.ptxas_options
        if key not in self._functions:
            kernel = str(self.launch.kernel)
            module = self.driver.load(assemble(trial.ptx, kernel, self._arch, trial.ptxas_options))
            is_large = math.prod(self.launch.cluster or (1,)) > _PORTABLE_CLUSTER
            self._functions[key] = self.driver.function(
                module, kernel, self.launch.smem or 0, large_clusters=is_large
            )
        return self._functions[key]

    def shape(self, trial: Trial) -> Shape:
        launch = self.launch
        assert launch.block is not None
        is_dependent = trial.condition == "dependent"
        return Shape(trial.grid or launch.grid, launch.block, launch.smem or 0, launch.cluster, is_dependent)

    def run(self, trial: Trial, runs: int) -> list[Digests]:
        """The hash of every buffer after each of `runs` launches."""
        function = self.function(trial)
        try:
            return [self._once(function, trial) for _ in range(runs)]
        except DriverError as error:
            try:
                self.driver.synchronize()
            except DriverError:
                raise LaunchFault(str(error).partition(": ")[2]) from None
            raise

    def _once(self, function: int, trial: Trial) -> Digests:
        self._restore()
        self.helpers.scrub_shared_memory()
        stream = self._prepare(trial.condition)
        started = time.perf_counter()
        self.driver.launch(function, self.shape(trial), self.memory.parameters, stream)
        self.driver.synchronize()
        self._shortest_s = min(self._shortest_s, time.perf_counter() - started)
        self._latest = self.helpers.digests(self.memory.ranges)
        self._launches += 1
        return self._latest

    def _restore(self) -> None:
        for slot, (initial, latest) in enumerate(zip(self._initial, self._latest, strict=True)):
            if initial != latest:
                self._written.add(slot)
                self.memory.restore(slot)
        self._latest = self._initial

    def _prepare(self, condition: Condition) -> int:
        """Sets the scene, and returns the stream to launch on."""
        if condition == "cold-cache":
            self.helpers.evict_cache()
        elif condition == "dependent":
            inputs = [
                slot
                for slot, each in enumerate(self.memory.allocations)
                if not each.data and slot not in self._written
            ]
            if inputs:
                slot = inputs[self._launches % len(inputs)]
                self.helpers.write_late(*self.memory.ranges[slot], self.memory.filler_of(slot))
        elif condition != "default":
            self.driver.synchronize()
            if condition == "load":
                self.helpers.compete(round(min(1e5 + 2e9 * self._shortest_s, _MAX_LOAD_NS)), self._streams[1])
            return self._streams[0]
        return 0

    def contents(self, slot: int) -> bytes:
        """A buffer as the last launch left it."""
        return self.driver.read(*self.memory.ranges[slot])

    def difference(
        self,
        right: Trial,
        expected: Digests,
        wrong: Trial,
        slots: Sequence[int],
        tries: int,
        views: Mapping[str, View],
    ) -> Difference | None:
        """Runs `wrong` until one of `slots` is not as `expected`, and `right` until that one is."""
        outcomes = (self.run(wrong, 1)[0] for _ in range(tries))
        slot = next((slot for digests in outcomes for slot in slots if digests[slot] != expected[slot]), None)
        if slot is None:
            return None
        actual = self.contents(slot)
        if (
            not any(self.run(right, 1)[0][slot] == expected[slot] for _ in range(tries))
            and self.contents(slot) == actual
        ):
            return None
        name = self.memory.allocations[slot].name
        view = views.get(name) or views.get(name.removeprefix("argument ")) or self._usual_view
        elements = elements_named(view.dtype)
        good = self.contents(slot)
        self._restore()
        padding = b"\0" * (-len(good) % elements.size_bytes)
        arrays = [
            np.frombuffer(each + padding, f"<u{elements.size_bytes}")
            for each in (good, actual, self.contents(slot))
        ]
        right_bits, wrong_bits = _written_part(arrays, view.columns)
        return compare(name, right_bits, wrong_bits, elements)


def _written_part(arrays: list[np.ndarray], columns: int | None) -> list[np.ndarray]:
    """A buffer's size may be a guess, so what lies beyond the last element that was written is left out."""
    good, actual, initial = arrays
    changed = (good != initial) | (actual != initial)
    used = len(changed) - int(np.argmax(changed[::-1]))
    width = columns or used
    size = math.ceil(used / width) * width
    return [np.pad(each[:size], (0, max(size - len(each), 0))).reshape(-1, width) for each in (good, actual)]


def _likely_dtype(listing: Listing) -> str:
    """The type that the kernel converts to last."""
    operations = (op.operation for op in listing.body if isinstance(op, ops.Compute))
    results = [each.types[0] for each in operations if each.name == "cvt" and each.types[1:] == ("f32",)]
    last = results[-1].removesuffix("x2") if results else "f32"
    return last if last in ("f16", "bf16") else "f32"


def parse_view(text: str) -> View:
    """`bf16`, or `bf16x8192` for rows of that many elements."""
    dtype, cross, columns = text.partition("x")
    elements_named(dtype)
    if cross and not (columns.isascii() and columns.isdigit() and 0 < int(columns) <= 1 << 31):
        raise InputError(f"{text!r} is not a view: expected a type and a row length, such as bf16x8192")
    return View(dtype, int(columns) if cross else None)
