"""Which CTAs are sure to do the same at a store, because they agree on all that it depends on.

A CTA's number reaches the rest of its work through a few registers, such as its tile's row. Those that feed
the store are computed here for many CTAs at once.
"""

from collections.abc import Iterable

import numpy as np

from unrace.checker.judging.dataflow.domain import Array
from unrace.checker.judging.dataflow.numbers import mix
from unrace.checker.judging.dataflow.operands import operands_of
from unrace.checker.kernel import Kernel
from unrace.checker.rules.functions import comparison_function, integer_function
from unrace.checker.special_registers import is_special, special_register
from unrace.checker.values import MASK64, Sameness, Unknown, Value, Varying, sameness_of
from unrace.ir import ops
from unrace.ir.integers import mask_of
from unrace.ir.operands import Scalar
from unrace.ir.ops import Op, StateSpace
from unrace.model.threads import Indices


def signatures(kernel: Kernel, feeding: set[Op], clusters: Indices, rank: int) -> Array | None:
    """A number for each cluster's CTA of this rank. None if these operations depend on more than the
    inputs."""
    if not all(_is_repeatable(kernel, op) for op in feeding):
        return None
    scalars = _Scalars(kernel, clusters, rank)
    body = sorted(feeding, key=kernel.program.position_of.__getitem__)
    others = [op for op in body if not scalars.compute(op)]
    signature = np.zeros(len(clusters), np.uint64)
    for name in sorted({name for op in others for name in _names(op)} | scalars.steering(body)):
        value = scalars.read(name)
        if isinstance(value, Varying) and value.by_cluster:
            signature = mix(signature, value.array[:, 0])
        elif isinstance(value, int):
            signature = mix(signature, value)
    return signature


def _names(op: Op) -> Iterable[str]:
    return (*op.sources, *filter(None, [op.guard]))


def _is_repeatable(kernel: Kernel, op: Op) -> bool:
    if any(
        is_special(name) and isinstance(special_register(kernel, name, 0, 0), Unknown) for name in op.sources
    ):
        return False
    match op:
        case ops.Load(space=StateSpace.GLOBAL | StateSpace.GENERIC) | ops.FragmentTransfer(writes=False):
            return not kernel.may_be_written(op.address)
        case ops.AsyncCopy() | ops.BulkCopy(from_space=StateSpace.GLOBAL):
            return not kernel.may_be_written(op.source)
    is_remote = kernel.cluster_size > 1 and getattr(op, "reaches_peers", False)
    return not is_remote and not isinstance(op, ops.Atomic | ops.Opaque | ops.QueryCancel | ops.Call)


class _Scalars:
    """The registers that are written once, by integer arithmetic on the CTA's number and the parameters."""

    def __init__(self, kernel: Kernel, clusters: Indices, rank: int) -> None:
        self.kernel, self.rank = kernel, rank
        self.clusters = kernel.pool.of(clusters[:, None])
        self.values: dict[str, Value] = {}

    def read(self, name: Scalar) -> Value | None:
        if isinstance(name, int):
            return name & MASK64
        if name not in self.values and is_special(name):
            value = special_register(self.kernel, name, self.clusters, self.rank)
            return value if sameness_of(value) == Sameness.CTA else None
        return self.values.get(name)

    def steering(self, body: list[Op]) -> set[str]:
        """Those that guard a branch."""
        flow = self.kernel.flow
        results = {name for op in body for name in op.results}
        return {
            name
            for block in range(flow.exit)
            for name in _names(flow.last(block))
            if name in results and isinstance(flow.last(block), ops.Branch | ops.Exit)
        }

    def compute(self, op: Op) -> bool:
        """Whether it is such an operation."""
        arguments, writers = self.kernel.arguments, self.kernel.program.writers
        if op.guard or len(op.results) != 1 or len(writers[op.results[0]]) > 1:
            return False
        operands = [self.read(name) for name in operands_of(op)]
        known = [each for each in operands if each is not None]
        match op:
            case ops.Load(space=StateSpace.PARAM) if (
                op.address.base in arguments.offsets and op.element_bytes >= 4
            ):
                value = arguments.params.read(
                    arguments.offsets[str(op.address.base)] + op.address.offset, op.element_bytes
                )
            case ops.Move(bits) if len(known) == len(operands) == len(op.destinations) == 1:
                value = self.kernel.pool.apply(lambda each: each & mask_of(bits), known[0])
            case ops.Compute(operation) if len(known) == len(operands):
                is_test = operation.name == "setp" and len(known) == 2
                function = comparison_function(operation) if is_test else integer_function(operation)
                value = function and self.kernel.pool.apply(function, *known)
            case _:
                return False
        if value is None or isinstance(value, Unknown):
            return False
        self.values[op.results[0]] = value
        return True
