"""The ways in which one actor's past is handed to another."""

from tests.oracle.kernels import EVERYONE, Who


def hand_off(story, giver, taker):
    if giver == taker:
        story.join_lanes(giver)
        return
    ways = [flag, flag, flag]
    if giver.cta == taker.cta:
        ways += [cta_barrier, mbarrier, *[warp_barrier if giver.warp == taker.warp else named_barrier] * 2]
    if story.shape.cluster > 1:
        ways += [cluster_barrier, mbarrier]
    story.pick(*ways)(story, giver, taker)


def cta_barrier(story, giver, taker):
    opcode = "barrier.sync" if story.shape.style == "roles" else story.pick("bar.sync", "barrier.sync")
    story.say(story.pick(EVERYONE, Who(giver.cta)), f"{opcode} 0;")


def warp_barrier(story, giver, taker):
    story.say(giver._replace(lane=None), f"bar.warp.sync {(1 << story.shape.lanes) - 1};")


def named_barrier(story, giver, taker):
    number = story.fresh("barrier") + 1
    story.say(giver._replace(lane=None), f"barrier.{story.pick('arrive', 'arrive', 'sync')} {number}, 64;")
    story.say(taker._replace(lane=None), f"barrier.sync {number}, 64;")


def cluster_barrier(story, giver, taker):
    if story.random.random() < 0.3:
        story.say(giver, "fence.acq_rel.cluster;")
        story.say(EVERYONE, "barrier.cluster.arrive.relaxed;")
    else:
        story.say(EVERYONE, "barrier.cluster.arrive.release;")
    story.say(EVERYONE, "barrier.cluster.wait.acquire;")


def mbarrier(story, giver, taker):
    joins_in = story.random.random() < 0.25
    cell, scope = story.mbarrier(taker.cta, 1 + joins_in), "cta" if giver.cta == taker.cta else "cluster"
    story.join_lanes(giver)
    for who in (giver, taker)[: 1 + joins_in]:
        story.say(
            who.leader(), f"mbarrier.arrive.release.{scope}.{cell.space(who)}.b64 _, {cell.address(who)};"
        )
    story.wait(taker, cell, f".acquire.{scope}")


def flag(story, giver, taker):
    cell = story.common_cell([giver, taker], "flags", 16)
    story.join_lanes(giver)
    signal(story, giver.leader(), cell, story.scope(giver, taker))
    await_value(story, taker.leader(), cell, story.scope(giver, taker), "%round")
    story.join_lanes(taker)


def fence(story, direction, scope):
    old_spelling = [f"membar.{scope.replace('gpu', 'gl')};"] * (scope != "cluster")
    return story.pick(*(f"fence.{order}.{scope};" for order in (direction, "acq_rel", "sc")), *old_spelling)


def signal(story, who, cell, scope, value="%round", *, only_adds=False):
    """A release pattern that raises the flag by one, to `value`."""
    space, address = cell.space(who), cell.address(who)
    order = story.pick("release", "relaxed")
    adds = (
        f"red.{order}.{scope}.{space}.add.u32 {address}, 1;",
        f"atom.{order}.{scope}.{space}.add.u32 %x, {address}, 1;",
    )
    stores = [f"st.{order}.{scope}.{space}.u32 {address}, {value};"] * 2
    stores += [f"atom.{order}.{scope}.{space}.exch.b32 %x, {address}, {value};"]
    stores += [f"st.volatile.{space}.u32 {address}, {value};"] * (order == "relaxed")
    story.say(
        who,
        fence(story, "release", scope) * (order == "relaxed"),
        story.pick(*adds, *stores * (not only_adds)),
    )


def strong_read(story, who, cell, scope, order):
    space, address = cell.space(who), cell.address(who)
    load = f"ld.{order}.{scope}.{space}.u32 %seen, {address};"
    volatile = [f"ld.volatile.{space}.u32 %seen, {address};"] * (order == "relaxed")
    return story.pick(
        load, load, load, f"atom.{order}.{scope}.{space}.add.u32 %seen, {address}, 0;", *volatile
    )


def await_value(story, who, cell, scope, value):
    """An acquire pattern that spins until the flag has reached `value`."""
    order = story.pick("acquire", "relaxed")
    read = strong_read(story, who, cell, scope, order)
    story.say(who, f"AGAIN: {read} setp.{story.pick('lt', 'ne')}.u32 %q, %seen, {value}; @%q bra AGAIN;")
    if order == "relaxed":
        again = f"ld.acquire.{scope}.{cell.space(who)}.u32 %seen, {cell.address(who)};"
        story.say(who, story.pick(*[fence(story, "acquire", scope)] * 4, again))
