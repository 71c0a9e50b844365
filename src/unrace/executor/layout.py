"""The order in which blocks are laid out, and which registers are live where."""

from collections.abc import Iterator

from unrace.ir.flow import Flow
from unrace.ir.ops import Op, WarpgroupMma


def block_order(flow: Flow) -> list[int]:
    """The reachable blocks, each after those that lead to it, with every loop in one piece."""
    successors = [[to for to in targets if to < flow.exit] for targets in flow.targets]
    order: list[int] = []
    work = _components(successors, [0], set(range(flow.exit))) if flow.exit else []
    while work:
        head, *body = work.pop()
        order.append(head)
        work += _components(successors, successors[head], set(body))
    return order


def _components(successors: list[list[int]], roots: list[int], within: set[int]) -> list[list[int]]:
    """The strongly connected components (Tarjan), last first. Each begins with the block by which it is
    entered.
    """
    found: list[list[int]] = []
    open_blocks: list[int] = []
    place: dict[int, int] = {}
    lowest: dict[int, int] = {}
    path: list[tuple[int, Iterator[int]]] = [(-1, iter(sorted(roots, reverse=True)))]
    while path:
        block, rest = path[-1]
        following = next((each for each in rest if each in within and each not in place), None)
        if following is not None:
            place[following] = lowest[following] = len(open_blocks)
            open_blocks.append(following)
            path.append((following, iter(sorted(successors[following], reverse=True))))
            continue
        path.pop()
        if path:
            lowest[block] = min(
                [place[block], *(lowest[each] for each in successors[block] if each in lowest)]
            )
            if lowest[block] == place[block]:
                found.append(open_blocks[place[block] :])
                del open_blocks[place[block] :]
                for member in found[-1]:
                    del lowest[member]
    return found


def reads_of(op: Op) -> list[str]:
    """A guarded operation, and one that accumulates, also need the old values of its results."""
    if op.guard:
        return [*op.sources, op.guard, *op.results]
    return [*op.sources, *op.results] if isinstance(op, WarpgroupMma) else op.sources


def live_after_blocks(flow: Flow, order: list[int]) -> dict[int, set[str]]:
    body = flow.program.body
    live_in: dict[int, set[str]] = {}
    written: dict[int, set[str]] = {}
    for block in order:
        live_in[block], written[block] = set(), set()
        for position in reversed(flow.positions(block)):
            live_in[block].difference_update(body[position].results)
            live_in[block].update(reads_of(body[position]))
            written[block].update(body[position].results)
    live_out: dict[int, set[str]] = {block: set() for block in order}
    changed = True
    while changed:
        changed = False
        for block in reversed(order):
            for successor in flow.targets[block]:
                if new := live_in.get(successor, set()) - live_out[block]:
                    live_out[block] |= new
                    live_in[block] |= new - written[block]
                    changed = True
    return live_out
