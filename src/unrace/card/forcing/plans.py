"""Plans for forcing the bad order of a race: what to try first, and how to make a plan that works smaller."""

import math
from collections.abc import Iterator
from dataclasses import replace

from unrace.card.actions import Action, Plan, Threads, Verb
from unrace.card.forcing.deferral import can_defer
from unrace.card.forcing.warming import warm
from unrace.ir import ops
from unrace.model.launch import Launch
from unrace.model.results import Access, Finding
from unrace.repair import roles
from unrace.repair.listing import Listing

MAX_NANOSECONDS = 1_000_000  # the longest that one nanosleep lasts
MAX_ACCESSES = 1024
_ODD = 0xAAAAAAAA
_SLEEPS_NS = (8_000, 128_000)
_SHORTEST_SLEEP_NS = 1_000

# Shared stores work best, but need 4 KiB that a kernel may not have to spare.
_CROWDS: tuple[tuple[Verb, int], ...] = (("crowd-shared", 8), ("crowd-shared", 64), ("crowd-global", 16))


def plans_for(finding: Finding, launch: Launch, listing: Listing) -> list[Plan]:
    """The likeliest plan comes first. `launch` has its block filled in."""
    sites = [(access, listing.find(access.ptx_line, access.opcode)) for access in finding.accesses[:2]]
    found = [(access, index) for access, index in sites if index is not None]
    if not found:
        return []
    groups = _groups([access for access, _ in found], launch)

    def at(index: int, verb: Verb, threads: Threads, amount: int) -> Action:
        return Action(verb, listing[index].ptx_line, listing[index].opcode, threads, amount)

    first = found[0][1]
    op = listing[first]
    is_store = roles.is_plain_access(op)
    verb: Verb = "defer" if can_defer(listing, first) and not is_store else "delay"
    crowds: list[Plan] = [
        (at(first, "delay", threads, _SLEEPS_NS[0]), at(first, crowd, threads, amount))
        for crowd, amount in _CROWDS
        for threads in (groups[0], Threads())
        if isinstance(op, ops.Store) or (isinstance(op, ops.MatrixTransfer) and op.writes)
    ]
    delays: list[Plan] = []
    for sleep in _SLEEPS_NS:
        delays += [(at(first, verb, threads, sleep),) for threads in groups]
        if is_store and can_defer(listing, first):
            late = [Threads(lanes=_ODD), *(each for each in groups if each.cta_period > 1)]
            delays += [(at(first, "defer", threads, sleep),) for threads in late]
        if warm(listing, second := found[-1][1], "unused"):
            delays.append((at(second, "warm", Threads(), 0), at(first, "delay", Threads(), sleep)))
        # Where the bad order is the usual one, it is the good order that changes the output.
        delays += [(at(index, "delay", threads, sleep),) for _, index in found[1:] for threads in groups]
    # A sleep gives a store time to land, which is all that a missing fence needs to stay hidden.
    return list(dict.fromkeys(crowds + delays if "fence" in finding.code else delays + crowds))


def _groups(accesses: list[Access], launch: Launch) -> list[Threads]:
    """Sets of threads that may hold the one access and not the other."""
    count = math.ceil(math.prod(launch.block or (32,)) / 32)
    everyone, lower = (1 << count) - 1, (1 << count // 2) - 1
    first, second = (sum(1 << warp for warp in set(each.warps)) for each in (accesses[0], accesses[-1]))
    masks = (first & ~second, everyone & ~lower, lower, everyone & _ODD)
    by_warp = [Threads(warps=mask) for mask in masks if 0 < mask < everyone]
    ctas = math.prod(launch.grid)
    by_cta = [Threads(cta=parity, cta_period=2) for parity in (1, 0) if ctas > 1]
    if accesses[0].ctas and not set(accesses[0].ctas) & set(accesses[-1].ctas):
        by_warp, by_cta = [*by_cta, Threads(cta=accesses[0].ctas[0], cta_period=ctas)], by_warp
    return list(dict.fromkeys([*by_warp, *by_cta, Threads()]))


def smaller_plans(plan: Plan) -> Iterator[Plan]:
    """Each plan that is one step simpler: an action fewer, a plain delay, fewer warps, or less of it."""
    for position, action in enumerate(plan):
        rest, tail = plan[:position], plan[position + 1 :]
        if len(plan) > 1:
            yield rest + tail
        yield from ((*rest, simpler, *tail) for simpler in _simpler_actions(action))


def _simpler_actions(action: Action) -> Iterator[Action]:
    if action.verb == "defer":
        yield replace(action, verb="delay")
    warps = [warp for warp in range(32) if action.threads.warps >> warp & 1]
    if 1 < len(warps) < 32:
        for half in (warps[len(warps) // 2 :], warps[: len(warps) // 2]):
            yield replace(action, threads=replace(action.threads, warps=sum(1 << warp for warp in half)))
    if action.amount // 2 >= (_SHORTEST_SLEEP_NS if action.verb in ("delay", "defer") else 4):
        yield replace(action, amount=action.amount // 2)
