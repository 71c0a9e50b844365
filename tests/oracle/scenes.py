"""The protocols that kernels are generated from. Each is meant to be correct; the oracle decides."""

from tests.oracle.handoffs import await_value, fence, hand_off, signal, strong_read
from tests.oracle.kernels import Who


def _cast(story, *counts):
    return story.random.sample(story.actors, min(story.pick(*counts), len(story.actors)))


def _space_and_address(cell, who):
    return cell.space(who), cell.address(who)


def relay(story):
    """Actors take turns at a cell. In a loop, the last hands back to the first."""
    cast = _cast(story, 2, 2, 3)
    cell = story.common_cell(cast, "data")
    turns = [*cast, *cast[: story.pick(0, 0, 1) * (story.shape.trips == 1)]]
    for number, who in enumerate(turns):
        if number:
            hand_off(story, turns[number - 1], who)
        is_last = number == len(turns) - 1
        if not (number > 0 and not is_last and story.random.random() < 0.4):
            story.access(who, cell, writes=story.random.random() < (0.35 if is_last else 0.8))
    story.join_lanes(turns[-1])
    story.load(turns[-1], cell)
    if story.shape.trips > 1:
        hand_off(story, turns[-1], turns[0])


def pipeline(story):
    """A producer's copies signal the consumer's mbarrier, and the consumer hands the tile back."""
    producer, consumer = _cast(story, 2)
    if not story.can_share(producer, consumer):
        relay(story)
        return
    tile = story.cell(consumer.cta)
    copy = story.pick(story.bulk_load, *[story.copy] * (producer.cta == consumer.cta))
    copy(producer, tile, story.cell("input"), consumer)
    story.load(consumer, tile)
    hand_off(story, consumer, producer)


def lock(story):
    cast = _cast(story, *[2] * 7, 3)
    cell, mutex = story.common_cell(cast, "data"), story.common_cell(cast, "flags", 16)
    for who in cast:
        scope, (space, address) = story.scope(*cast), _space_and_address(mutex, who)
        order = story.pick("acquire", "relaxed")
        take = story.pick(f"cas.b32 %seen, {address}, 0, 1", f"exch.b32 %seen, {address}, 1")
        spin = f"AGAIN: atom.{order}.{scope}.{space}.{take}; setp.ne.u32 %q, %seen, 0; @%q bra AGAIN;"
        story.say(who, spin, fence(story, "acquire", scope) * (order == "relaxed"))
        story.load(who, cell)
        story.store(who, cell)
        order = story.pick("release", "relaxed")
        give = (
            f"st.{order}.{scope}.{space}.u32 {address}, 0;",
            f"atom.{order}.{scope}.{space}.exch.b32 %x, {address}, 0;",
        )
        story.say(who, fence(story, "release", scope) * (order == "relaxed"), story.pick(*give))


def last_arrival(story):
    """Whoever finds that all others have counted reads their parts, and may reset the counter."""
    cast = _cast(story, 2, 2, 3)
    parts, counter = [story.common_cell(cast, "data") for _ in cast], story.common_cell(cast, "flags", 16)
    resets = story.pick("", "", "st", "st.volatile")
    for who, own in zip(cast, parts, strict=True):
        scope, (space, address) = story.scope(*cast), _space_and_address(counter, who)
        order = story.pick("acq_rel", "relaxed")
        count = story.pick(f"add.u32 %seen, {address}, 1", f"inc.u32 %seen, {address}, {len(cast) - 1}")
        story.store(who, own)
        story.say(who, fence(story, "release", scope) * (order == "relaxed"))
        story.say(who, f"atom.{order}.{scope}.{space}.{count}; setp.eq.u32 %won, %seen, {len(cast) - 1};")
        story.say(who, fence(story, "acquire", scope) * (order == "relaxed"))
        for part in parts:
            story.load(who, part, guard="@%won ")
        story.say(who, f"@%won {resets}.{space}.u32 {address}, 0;" * bool(resets))


def gather(story):
    """Writers count themselves in, and a reader waits for the count: a grid barrier, if all do both."""
    cast = _cast(story, 2, 3, 3)
    readers = cast if len(cast) == 2 else cast[-1:]
    parts, counter = [story.common_cell(cast, "data") for _ in range(2)], story.common_cell(cast, "flags", 16)
    for who, own in zip(cast, parts, strict=False):
        story.store(who, own)
        signal(story, who, counter, story.scope(*cast), only_adds=True)
    for who in readers:
        await_value(story, who, counter, story.scope(*cast), 2)
        for part in parts:
            story.load(who, part)


def peek(story):
    """The reader looks at the flag once or a few times, and takes the data only if it is set."""
    writer, reader = _cast(story, 2)
    cell, flag = (story.common_cell([writer, reader], *each) for each in (["data"], ["flags", 16]))
    story.store(writer, cell)
    signal(story, writer, flag, story.scope(writer, reader))
    look = strong_read(story, reader, flag, story.scope(writer, reader), "acquire")
    look += " setp.ne.u32 %won, %seen, 0;"
    retry = "@%won bra DONE; add.u32 %tries, %tries, 1; setp.lt.u32 %q, %tries, 3; @%q bra AGAIN; DONE:"
    story.say(reader, story.pick(look, f"mov.u32 %tries, 0; AGAIN: {look} {retry}"))
    story.load(reader, cell, guard="@%won ")


def strong_accesses(story):
    """Strong accesses of one scope need no order. A plain read of the result does."""
    cast = _cast(story, 2, 2, 3)
    cell = story.common_cell(cast, "data")
    for who in cast:
        relaxed, (space, address) = f".relaxed.{story.scope(*cast)}", _space_and_address(cell, who)
        kind = story.pick("red", "red", "st", "ld", "cas")
        if kind == "ld":
            story.load(who, cell, relaxed)
        elif kind == "cas":
            swap = f"add.u32 %v, %seen, 5; atom{relaxed}.{space}.cas.b32 %x, {address}, %seen, %v;"
            retry = "setp.ne.u32 %q, %x, %seen; mov.u32 %seen, %x; @%q bra AGAIN;"
            story.say(who, f"ld{relaxed}.{space}.u32 %seen, {address}; AGAIN: {swap} {retry}")
        else:
            story.store(who, cell, kind + relaxed)
    if len(cast) == 2 and story.pick(False, True):
        hand_off(story, *cast)
        story.load(cast[1], cell)


def equal_stores(story):
    first, second = _cast(story, 2)
    cell = story.common_cell([first, second], "data")
    for who in (first, second):
        story.say(who, f"st.{cell.space(who)}.u32 {cell.address(who)}, 7;")
    hand_off(story, first, second)
    story.load(second, cell)


def split_warp(story):
    """Two lanes shuffle and meet at a barrier, together or each on its own side of a branch."""
    first, second = story.actors[:2]
    cell, warp = story.common_cell([first, second], "data"), first._replace(lane=None)
    story.store(first, cell)
    for who in story.pick([warp], [first, second]):
        story.say(who, "shfl.sync.idx.b32 %x, %me, 1, 31, 3; add.u32 %sum, %sum, %x;")
    others = [Who(0, number) for number in range(1, story.shape.warps)]
    for who in (*story.pick([warp], [first, second]), *others):
        story.say(who, "barrier.sync 0;")
    story.load(second, cell)


FOR_ANY_SHAPE = (relay, relay, relay, pipeline)
FOR_LANES_ONCE = (
    lock,
    lock,
    last_arrival,
    last_arrival,
    gather,
    peek,
    strong_accesses,
    strong_accesses,
    equal_stores,
)
