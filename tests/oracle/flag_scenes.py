"""Protocols in which a flag is written more than once, or what one flag holds is promised by another."""

from tests.oracle.handoffs import await_value, fence, signal, strong_read


def _cast(story, count):
    return story.random.sample(story.actors, min(count, len(story.actors)))


def chain(story):
    """A bystander raises the flag further. An atomic keeps the release alive, and a store ends it."""
    writer, reader, *others = _cast(story, 3)
    bystander = others[0] if others else story.pick(writer, reader)
    cast = [writer, bystander, reader]
    cell, flag = story.common_cell(cast, "data"), story.common_cell(cast, "flags", 16)
    relaxed, address = f"relaxed.{story.scope(*cast)}.{flag.space(bystander)}", flag.address(bystander)
    story.store(writer, cell)
    signal(story, writer, flag, story.scope(*cast))
    story.say(
        bystander,
        f"AGAIN: ld.{relaxed}.u32 %seen, {address}; setp.eq.u32 %q, %seen, 0; @%q bra AGAIN;",
        story.pick(
            f"red.{relaxed}.add.u32 {address}, 1;",
            f"atom.{relaxed}.exch.b32 %x, {address}, 2;",
            f"atom.{relaxed}.cas.b32 %x, {address}, 1, 2;",
        ),
    )
    await_value(story, reader, flag, story.scope(*cast), 2)
    story.load(reader, cell)


def promise(story):
    """Whoever has seen the second flag must see the first, and tramples on the data if it does not."""
    cast = writer, reader = _cast(story, 2)
    cell, first, second = (story.common_cell(cast, *each) for each in (["data"], *[["flags", 16]] * 2))
    scope = story.scope(*cast)
    story.say(writer, f"st.relaxed.{scope}.{first.space(writer)}.u32 {first.address(writer)}, 1;")
    signal(story, writer, second, story.scope(*cast))
    story.store(writer, cell)
    await_value(story, reader, second, story.scope(*cast), 1)
    story.say(reader, strong_read(story, reader, first, scope, "relaxed") + " setp.eq.u32 %won, %seen, 0;")
    story.store(reader, cell, guard="@%won ")


def claim(story):
    """Each raises a flag and looks at the other's, as in Dekker's lock. At most one finds it down."""
    cast = _cast(story, 2)
    cell, flags = story.common_cell(cast, "data"), [story.common_cell(cast, "flags", 16) for _ in cast]
    for who, own, other in zip(cast, flags, reversed(flags), strict=True):
        scope = story.scope(*cast)
        story.say(
            who, f"st.relaxed.{scope}.{own.space(who)}.u32 {own.address(who)}, 1;", f"fence.sc.{scope};"
        )
        story.say(who, strong_read(story, who, other, scope, "relaxed") + " setp.eq.u32 %won, %seen, 0;")
        story.store(who, cell, guard="@%won ")


def ping_pong(story):
    """One flag carries the data there and back, and is then lowered again."""
    cast = first, _ = _cast(story, 2)
    cell, flag = story.common_cell(cast, "data"), story.common_cell(cast, "flags", 16)
    for value, (giver, taker) in enumerate((cast, reversed(cast)), 1):
        story.store(giver, cell)
        signal(story, giver, flag, story.scope(*cast), value)
        await_value(story, taker, flag, story.scope(*cast), value)
    story.load(first, cell)
    story.say(
        first, f"{story.pick('st', 'st.relaxed.gpu')}.{flag.space(first)}.u32 {flag.address(first)}, 0;"
    )


def once(story):
    """Whoever wins the swap fills the cell, and all wait until it has."""
    cast = _cast(story, 2)
    cell, state = story.common_cell(cast, "data"), story.common_cell(cast, "flags", 16)
    for who in cast:
        scope, space, address = story.scope(*cast), state.space(who), state.address(who)
        story.say(
            who, f"atom.relaxed.{scope}.{space}.cas.b32 %seen, {address}, 0, 1; setp.eq.u32 %won, %seen, 0;"
        )
        story.store(who, cell, guard="@%won ")
        order = story.pick("release", "relaxed")
        done = f"@%won st.{order}.{scope}.{space}.u32 {address}, 2;"
        story.say(who, fence(story, "release", scope) * (order == "relaxed"), done)
        await_value(story, who, state, scope, 2)
        story.load(who, cell)


SCENES = (chain, chain, promise, claim, ping_pong, once)
