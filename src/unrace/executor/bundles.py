"""Gathers operations of a block that are cheaper to run as one."""

from dataclasses import dataclass

from unrace.ir import ops

# An MMA may be put off past these, since it may take effect at any time up to its wait.
_PASSABLE = (ops.Compute, ops.Move, ops.Exchange, ops.WarpgroupFence, ops.WarpgroupMma, ops.Hint)


@dataclass(eq=False, slots=True)
class MmaChain(ops.Op):
    """wgmma instructions on one accumulator: one matrix product with a longer K."""

    links: list[ops.WarpgroupMma]


def bundled(body: list[ops.Op]) -> list[ops.Op]:
    """The same block, with each chain where its last link was."""
    slots: list[ops.Op | None] = list(body)
    growing: dict[int, tuple[list[ops.WarpgroupMma], set[str], set[str]]] = {}
    for position, op in enumerate(body):
        links: list[ops.WarpgroupMma] = []
        for last, (chain, accumulator, inputs) in list(growing.items()):
            if isinstance(op, ops.WarpgroupMma) and _continues(op, chain[-1]) and not links:
                links, slots[last] = chain, None
            elif (
                isinstance(op, _PASSABLE)
                and inputs.isdisjoint(op.results)
                and accumulator.isdisjoint(op.sources)
            ):
                continue
            del growing[last]
        if isinstance(op, ops.WarpgroupMma) and not op.guard and op.types[0] == "f32":
            links = [*links, op]
            chain_op = slots[position] = standing_for(MmaChain(links), links)
            chain_op.results, chain_op.inputs = op.results, chain_op.inputs + op.results
            growing[position] = links, set(op.results), set(chain_op.sources)
    return [op for op in slots if op is not None]


def standing_for(bundle: ops.Op, members: list) -> ops.Op:
    first = members[0]
    bundle.opcode, bundle.location, bundle.ptx_line = first.opcode, first.location, first.ptx_line
    bundle.guard, bundle.negated = None, False
    bundle.results = tuple(name for member in members for name in member.results)
    bundle.inputs = tuple(operand for member in members for operand in member.inputs)
    return bundle


def _continues(op: ops.WarpgroupMma, earlier: ops.WarpgroupMma) -> bool:
    return not op.guard and op.accumulator == earlier.accumulator and op.types == earlier.types
