"""Gathers operations of a block that are cheaper to run as one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from itertools import chain

from unrace.executor.layout import reads_of
from unrace.ir import ops

# An MMA may be put off past these, since it may take effect at any time up to its wait.
_PASSABLE = (ops.Compute, ops.Move, ops.Exchange, ops.WarpgroupFence, ops.WarpgroupMma, ops.Hint)


@dataclass(eq=False, slots=True)
class MmaChain(ops.Op):
    """wgmma instructions on one accumulator: one matrix product with a longer K."""

    links: list[ops.WarpgroupMma]


def bundled(body: list[ops.Op], reads: Mapping[str, int]) -> list[ops.Op]:
    """`reads` says how many operands of the whole program name each register."""
    kinds = set(map(type, body))
    body = _with_chains(body) if ops.WarpgroupMma in kinds else body
    return _with_tiles(body, reads) if ops.WarpMma in kinds else body


def _with_chains(body: list[ops.Op]) -> list[ops.Op]:
    """The same block, with each chain where its last link was."""
    slots: list[ops.Op | None] = list(body)
    growing: dict[int, tuple[list[ops.WarpgroupMma], set[str], set[str]]] = {}
    for position, op in enumerate(body):
        links: list[ops.WarpgroupMma] = []
        for last, (earlier, accumulator, inputs) in list(growing.items()):
            if isinstance(op, ops.WarpgroupMma) and _continues(op, earlier[-1]) and not links:
                links, slots[last] = earlier, None
            elif (
                isinstance(op, _PASSABLE)
                and inputs.isdisjoint(op.results)
                and accumulator.isdisjoint(reads_of(op))
            ):
                continue
            del growing[last]
        if isinstance(op, ops.WarpgroupMma) and not op.guard and op.types[0] == "f32":
            links = [*links, op]
            chain_op = slots[position] = _chain_of(links)
            growing[position] = links, set(op.results), set(chain_op.sources)
    return [op for op in slots if op is not None]


def _chain_of(links: list[ops.WarpgroupMma]) -> MmaChain:
    joined, first = MmaChain(links), links[0]
    joined.opcode, joined.location, joined.ptx_line = first.opcode, first.location, first.ptx_line
    joined.guard, joined.negated, joined.results = None, False, first.results
    joined.inputs = tuple(chain(first.results, *(link.inputs for link in links)))
    return joined


def _continues(op: ops.WarpgroupMma, earlier: ops.WarpgroupMma) -> bool:
    return not op.guard and op.accumulator == earlier.accumulator and op.types == earlier.types


def _with_tiles(body: list[ops.Op], reads: Mapping[str, int]) -> list[ops.Op]:
    """The same block, with its mma instructions put off until a result is needed, and then joined."""
    result: list[ops.Op] = []
    sums: dict[ops.Operands, list[ops.WarpMma]] = {}  # the terms of each sum, by where it now is
    written: set[object] = set()
    read: set[object] = set()
    for op in body:
        if not (isinstance(op, ops.WarpMma) and _can_join(op)):
            is_clear = written.isdisjoint((*reads_of(op), *op.results)) and read.isdisjoint(op.results)
            if not is_clear or isinstance(op, ops.Branch | ops.Exit | ops.Trap):
                result += _tiles(sums)
                sums, written, read = {}, set(), set()
            result.append(op)
            continue
        terms = sums.get(op.c, [])
        continues = bool(terms) and _form(op) == _form(terms[0])
        continues &= op.d == op.c or all(reads[str(name)] == 1 for name in op.c)
        own = set(op.c if continues else ())
        if not (
            written.isdisjoint((*op.a, *op.b, *{*op.c, *op.d} - own)) and read.isdisjoint(set(op.d) - own)
        ):
            result += _tiles(sums)
            sums, written, read, continues = {}, set(), set(), False
        sums[op.d] = [*sums.pop(op.c), op] if continues else [op]
        written.update(op.d)
        read.update(op.a, op.b, op.c)
    return [*result, *_tiles(sums)]


def _can_join(op: ops.WarpMma) -> bool:
    is_plain = not (op.guard or op.is_wmma or op.extras or "satfinite" in op.modifiers)
    return is_plain and op.shape[0] == 16 and op.types[0] == op.types[3] != "f16"


def _form(op: ops.WarpMma) -> object:
    return op.shape, op.types, op.modifiers


def _tiles(sums: Mapping[ops.Operands, list[ops.WarpMma]]) -> Iterator[ops.Op]:
    """Sums with the same A make a row of a tile, and rows with the same B make the tile."""
    rows, tiles = defaultdict(list), defaultdict(list)
    for terms in sums.values():
        rows[_form(terms[0]), *(term.a for term in terms)].append(terms)
    for (form, *_), row in rows.items():
        tiles[form, *(term.b for terms in row for term in terms)].append(row)
    for tile in tiles.values():
        first, columns, depth = tile[0][0][0], range(len(tile[0])), range(len(tile[0][0]))
        # Registers go down the blocks of 8 rows first, and then across.
        a = (row[0][k].a[at : at + 2] for k in depth for at in range(0, len(first.a), 2) for row in tile)
        b = tuple(terms[k].b[at] for k in depth for at in range(len(first.b)) for terms in tile[0])
        c, d = (
            (row[n][0].c for n in columns for row in tile),
            (row[n][-1].d for n in columns for row in tile),
        )
        shape = 16 * len(tile), 8 * len(columns), first.shape[2] * len(depth)
        joined = copy(first)
        joined.shape, joined.b = shape, b
        joined.a, joined.c, joined.d = (tuple(chain(*each)) for each in (a, c, d))
        joined.results, joined.inputs = tuple(map(str, joined.d)), joined.a + joined.b + joined.c
        yield joined
