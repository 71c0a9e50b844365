"""What torch's own operators read and write, from their schemas. Imports torch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from unrace.streams.snapshots import Snapshots
from unrace.streams.timeline import History, Touch
from unrace.streams.uses import View

_Key = torch._C.DispatchKey
COPIES = {"copy_", "_to_copy"}
_BLANK = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_"}
_NO_ACCESS = {"record_stream", "is_pinned", "is_set_to", "is_same_size", "_has_compatible_shallow_copy_type"}
_KEEP_STATISTICS = {"native_batch_norm", "cudnn_batch_norm"}  # Their schemas do not say so.
_INDEXED = ("index", "_index", "_unsafe_index", "scatter", "gather", "masked_", "embedding", "take", "put")


@dataclass(frozen=True)
class Operator:
    """`written` has the position and name of each argument that it changes."""

    name: str
    written: tuple[tuple[int, str], ...]
    is_view: bool
    is_composite: bool
    reveals_values: bool
    is_random: bool

    @property
    def is_blank(self) -> bool:
        """Whether it only allocates."""
        return self.name in _BLANK

    @property
    def is_indexed(self) -> bool:
        """Whether an index or a mask decides which elements of its first argument it touches."""
        return self.name.startswith(_INDEXED)

    def targets(self, args: Any, kwargs: Any) -> list[Any]:
        given = [args[index] if index < len(args) else kwargs.get(name) for index, name in self.written]
        return list(tensors_in(given))

    def sources(self, args: Any, kwargs: Any) -> list[Any]:
        """The tensors whose contents reach the result."""
        if self.name.endswith("_like") or self.name.startswith("new_"):
            return []
        inputs = {name: value for name, value in kwargs.items() if name != "out"}
        return list(tensors_in((args[1:] if self.name in _OVERWRITES else args, inputs)))

    def touches(
        self, args: Any, kwargs: Any, result: Any, history_of: Callable[[Any], History | None]
    ) -> Iterator[Touch]:
        """`history_of` gives None for a tensor that no stream can reach."""
        if self.is_view or self.is_blank:
            return
        written = self.targets(args, kwargs) if self.written else list(tensors_in(result))
        if self.name in _KEEP_STATISTICS and args[5]:  # in training
            written += tensors_in(args[3:5])
        for tensors, writes in ((self.sources(args, kwargs), False), (written, True)):
            for tensor in tensors:
                if tensor.layout == torch.strided and tensor.numel() and (history := history_of(tensor)):
                    yield touch(history, tensor, writes, not (self.is_indexed and tensor is args[0]))


def touch(history: History, tensor: Any, writes: bool, is_exact: bool = True) -> Touch:
    size = tensor.element_size()
    view = View(tensor.storage_offset() * size, tuple(tensor.shape), tensor.stride(), size, is_exact)
    return Touch(history, view, writes)


def watch_source(snapshots: Snapshots, history: History | None, tensor: Any) -> None:
    """Of a copy from pinned memory, which is about to be queued."""
    if history and tensor.is_contiguous():
        offset = tensor.storage_offset() * tensor.element_size()
        snapshots.take(history, tensor.untyped_storage(), offset, tensor.nbytes)


@cache
def operator_of(func: Any) -> Operator:
    arguments, name = enumerate(func._schema.arguments), func.overloadpacket.__name__
    only_relabels = (
        func.is_view or torch.Tag.inplace_view in func.tags or name in ("_unsafe_view", *_NO_ACCESS)
    )
    return Operator(
        name,
        tuple(
            (index, each.name) for index, each in arguments if each.alias_info and each.alias_info.is_write
        ),
        only_relabels,
        has_kernel(func, _Key.CompositeImplicitAutograd) and not has_kernel(func, _Key.CPU),
        torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags,
        torch.Tag.nondeterministic_seeded in func.tags,
    )


def has_kernel(func: Any, key: Any) -> bool:
    name = func.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
