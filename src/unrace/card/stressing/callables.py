"""`stress` for a function, in the child process. It uses only torch, so it serves ROCm too."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from unrace.card.differences import POISONS, Difference
from unrace.card.outcomes import Cell, Condition
from unrace.card.stressing import tensor_bits
from unrace.model.errors import InputError

_SCRATCH_BYTES = 512 << 20  # larger than any last-level cache
_LOAD_PASSES = 8


@dataclass(frozen=True)
class _Run:
    """What one call left behind: `outputs` are its results and the inputs that it changed."""

    outputs: dict[str, torch.Tensor]
    digests: tuple[tuple[str, tuple[int, ...], int], ...]


class _Inputs:
    """The tensors that a call can reach, each with a copy to restore it from."""

    def __init__(self, args: Sequence[Any], others: Sequence[torch.Tensor], outputs: Sequence[int]) -> None:
        named = list(tensor_bits.named_tensors(args, "args", numbers=False))
        rest = {id(each): each for each in others if not any(each is tensor for _, tensor in named)}
        named += [(f"captured tensor {number}", each) for number, each in enumerate(rest.values())]
        self.tensors = {name: each for name, each in named if each.layout == torch.strided}
        storages = {
            each.untyped_storage()._cdata: tensor_bits.whole_storage(each) for each in self.tensors.values()
        }
        self._saved = [(storage, storage.clone()) for storage in storages.values()]
        self._initial = {name: tensor_bits.digest(each) for name, each in self.tensors.items()}
        self.declared = [f"args[{position}]" for position in outputs]
        if missing := [name for name in self.declared if name not in self.tensors]:
            raise InputError(f"outputs names {missing[0]}, which is not a tensor")

    def restore(self, poison: int | None = None) -> None:
        for storage, copy in self._saved:
            storage.copy_(copy)
        for each in self.tensors.values():
            if each.requires_grad and each.is_leaf:
                each.grad = None
        for name in self.declared if poison is not None else ():
            tensor_bits.poison(self.tensors[name], poison or 0)

    def outputs(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, each in self.tensors.items():
            if name in self.declared or tensor_bits.digest(each) != self._initial[name]:
                yield name, each
            if each.requires_grad and each.is_leaf and each.grad is not None:
                yield f"{name}.grad", each.grad


class Host:
    """Holds what `shipping.pack` sent: the function, its arguments and the options of `stress`."""

    def __init__(self, cargo: dict[str, Any], reachable: list[torch.Tensor]) -> None:
        self._reachable = reachable
        self._function: Callable[..., Any] = cargo["function"]
        self._options: dict[str, Any] = cargo
        self._on_gpu = torch.cuda.is_available()
        self._scratch: torch.Tensor | None = None
        self._streams = [torch.cuda.Stream(), torch.cuda.Stream()] if self._on_gpu else []
        self._calls = 0

    def device(self) -> tuple[str, int]:
        """The name and SM count."""
        if not self._on_gpu:
            return "", 0
        properties = torch.cuda.get_device_properties(torch.cuda.current_device())
        return properties.name, properties.multi_processor_count

    def is_usable(self) -> bool:
        try:
            if self._on_gpu:
                torch.cuda.synchronize()
        except RuntimeError:
            return False
        return True

    def stress(
        self, point: int, extra: Mapping[str, Any], runs: int, conditions: Sequence[Condition]
    ) -> list[Cell]:
        """One cell for each condition, with no `config`. `point` is the configuration's position."""
        keywords = {**self._options["points"][point], **extra}
        make_inputs = self._options["make_inputs"]
        try:
            torch.manual_seed(0)
            args = make_inputs(**keywords) if make_inputs else self._options["args"]
            args = tuple(args) if isinstance(args, list | tuple) else (args,)
            inputs = _Inputs(args, self._reachable, self._options["outputs"])
            try:
                return list(self._cells(inputs, args, keywords, runs, conditions))
            finally:
                inputs.restore()
        except InputError:
            raise
        except Exception as error:
            return [Cell({}, conditions[0], failure=f"{type(error).__name__}: {error}".strip())]

    def _cells(
        self,
        inputs: _Inputs,
        args: Sequence[Any],
        keywords: dict[str, Any],
        runs: int,
        conditions: Sequence[Condition],
    ) -> Iterator[Cell]:
        def call(condition: Condition) -> _Run:
            return self._call(inputs, lambda: self._function(*args, **keywords), condition)

        call("default")  # An autotuner runs its kernel many times in the first call.
        first = call("default")
        if not first.outputs:
            raise InputError(
                "the function returns no tensor and changes none, so there is nothing to compare"
            )
        kept = {name: each.detach().clone() for name, each in first.outputs.items()}
        mismatch = self._against_reference(inputs, args, kept)
        for condition in conditions:
            seen, difference = {first.digests}, None
            for _ in range(runs - 1):
                run = call(condition)
                seen.add(run.digests)
                if difference is None and run.digests != first.digests:
                    difference = self._difference(first, kept, run)
            yield Cell({}, condition, runs, len(seen), difference, mismatch)
            mismatch = ""

    def _call(self, inputs: _Inputs, function: Callable[[], Any], condition: Condition) -> _Run:
        self._calls += 1
        poison = POISONS[self._calls % len(POISONS)] if self._options["poison"] else None
        allocating = nullcontext() if poison is None else tensor_bits.Poisoning(poison)
        torch.manual_seed(0)
        with self._scene(condition, lambda: inputs.restore(poison)), allocating:
            returned = function()
        outputs = dict([*tensor_bits.named_tensors(returned, "result"), *inputs.outputs()])
        digests = tuple((name, tuple(each.shape), tensor_bits.digest(each)) for name, each in outputs.items())
        return _Run(outputs, digests)

    @contextmanager
    def _scene(self, condition: Condition, restore: Callable[[], None]) -> Iterator[None]:
        if not self._on_gpu:
            restore()
            yield
            return
        if condition == "dependent":
            self._sweep(_LOAD_PASSES)  # The GPU falls behind, so the call is queued right after its inputs.
        restore()
        if condition == "cold-cache":
            self._sweep(1)
        if condition != "dependent":
            torch.cuda.synchronize()
        if condition == "load":
            with torch.cuda.stream(self._streams[1]):
                self._sweep(_LOAD_PASSES)
        with torch.cuda.stream(self._streams[0] if condition in ("side-stream", "load") else None):
            yield
        torch.cuda.synchronize()

    def _sweep(self, passes: int) -> None:
        if self._scratch is None:
            self._scratch = torch.zeros(_SCRATCH_BYTES // 4, dtype=torch.int32, device="cuda")
        for _ in range(passes):
            self._scratch.add_(1)

    def _difference(self, first: _Run, kept: dict[str, torch.Tensor], run: _Run) -> Difference | None:
        changed = (
            name for name, *_ in (each for each in run.digests if each not in first.digests) if name in kept
        )
        name = next(changed, None)
        return (
            None
            if name is None
            else tensor_bits.difference(name, kept[name], run.outputs[name], self._options["tile"])
        )

    def _against_reference(self, inputs: _Inputs, args: Sequence[Any], kept: dict[str, torch.Tensor]) -> str:
        if self._options["reference"] is None:
            return ""
        results = [name for name in kept if name.startswith("result")] or inputs.declared or list(kept)
        inputs.restore()
        expected = [each for _, each in tensor_bits.named_tensors(self._options["reference"](*args), "")]
        if len(expected) != len(results):
            raise InputError(f"the reference returns {len(expected)} tensors, for {', '.join(results)}")
        for name, right in zip(results, expected, strict=True):
            try:
                right = right.to(kept[name].device, kept[name].dtype)
                torch.testing.assert_close(kept[name], right, **self._options["tolerances"])
            except AssertionError as error:
                return f"{name}: {'; '.join(filter(None, str(error).splitlines()[1:])) or error}"
        return ""
