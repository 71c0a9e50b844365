"""One state of a launch: its threads, memory and barriers. Every value in it is immutable."""

from collections import defaultdict
from typing import NamedTuple

from tests.oracle.memory_model import (
    CLUSTER,
    CTA,
    GLOBAL,
    GPU,
    UNTOUCHED,
    Access,
    Fault,
    Past,
    Site,
    View,
)
from tests.oracle.ptx import Program

WORD = 4
_SCOPES = {"cta": CTA, "cluster": CLUSTER, "gpu": GPU, "sys": GPU, "gl": GPU, "volatile": GPU}


class Thread(NamedTuple):
    """`progress` tells the trips of a loop apart, and stands still while the thread spins.

    `copies` and `stores` hold its groups of cp.async and of bulk stores; the last of each is still open.
    """

    cta: int
    number: int
    position: int
    registers: tuple
    view: View = View()
    progress: int = 0
    copies: tuple = (0,)
    stores: tuple = ((0, 0),)
    cluster_arrivals: int = 0
    cluster_waits: int = 0

    @property
    def name(self):
        return self.cta, self.number

    @property
    def warp(self):
        return self.cta, self.number // 32


class World:
    """What all states of a launch share. With `lenient`, the tolerances that unrace documents apply."""

    def __init__(self, ptx, parameters, cluster, lenient):
        buffers = {name: index + 1 << 40 for index, name in enumerate(parameters)}
        self.program = Program(ptx, {"smem": 0, **buffers})
        self.cluster, self.lenient = cluster, lenient
        self.in_space = defaultdict(int)
        self.reads, self._bits = 0, {}

    def bit(self, key, place):
        bit = self._bits.setdefault((key, place), 1 << len(self._bits))
        self.in_space["global" if place[0] == GLOBAL else "shared"] |= bit
        return bit


class State:
    """`threads` holds those that have not exited, `words` the memory, and `objects` the rest by name.

    `pending` holds what asynchronous operations will yet do to an mbarrier.
    """

    def __init__(self, world, threads, words=(), objects=(), pending=frozenset()):
        self.world, self.pending = world, pending
        self.threads, self.words, self.objects = dict(threads), dict(words), dict(objects)

    def copy(self):
        return State(self.world, self.threads, self.words, self.objects, self.pending)

    def key(self):
        memory = frozenset(self.words.items()), frozenset(self.objects.items())
        return tuple(self.threads.values()), memory, self.pending

    def instruction(self, thread):
        return self.world.program.body[thread.position]

    def operand(self, thread, index):
        return self.world.program.value(thread.registers, self.instruction(thread).operands[index])

    def advance(self, thread, results=(), *, progresses=True, **changes):
        """Ends a thread's instruction. `results` are pairs of a register and its value."""
        program, registers = self.world.program, thread.registers
        for name, value in results:
            registers = program.assign(registers, name, value)
        position, registers = program.compute(thread.position + 1, registers)
        self.threads[thread.name] = thread._replace(
            position=position, registers=registers, progress=thread.progress + progresses, **changes
        )

    def site(self, thread, default=None):
        """With the scope that its instruction names."""
        named = (_SCOPES[part] for part in self.instruction(thread).parts if part in _SCOPES)
        return self.site_with(thread, next(named, default))

    def site_with(self, thread, scope):
        return Site(thread.cta, thread.cta // self.world.cluster, scope)

    def place(self, thread, index, offset=0):
        """The owner and the address of what an operand points to."""
        address = self.operand(thread, index) + offset
        if address >> 40:
            return GLOBAL, address
        rank, address = divmod(address, 1 << 24)
        owner = thread.cta - thread.cta % self.world.cluster + rank - 1 if rank else thread.cta
        if owner != thread.cta and not thread.cluster_waits:
            raise Fault("peer may not have started", self.instruction(thread).line)
        return owner, address

    def touch(self, thread, place, site, *, writes, **details):
        """Records an access, and raises if it races with an earlier one."""
        line = self.instruction(thread).line
        self.require_alive(place[0], line)
        bit = self.world.bit((thread.name, thread.position, thread.progress), place)
        self.world.reads |= 0 if writes else bit
        access = Access(bit, line, site, writes, **details)
        self.words[place] = self.word(place).touched(
            access, thread.view.past, is_global=place[0] == GLOBAL, lenient=self.world.lenient
        )
        return access

    def word(self, place):
        return self.words.get(place, UNTOUCHED)

    def require_alive(self, owner, line):
        if ("ended", owner) in self.objects:
            raise Fault("use of a CTA that has exited", line)

    def exit(self, thread):
        """2.2.2: a CTA must outlive its peers' accesses to its memory, and the copies into it."""
        del self.threads[thread.name]
        cta = thread.cta
        past = self.objects["exited", cta] = self.objects.get(("exited", cta), Past()) | thread.view.past
        if any(each.cta == cta for each in self.threads.values()):
            return
        self.objects["ended", cta] = True
        for (owner, _), word in self.words.items():
            for access in word.accesses if owner == cta else ():
                is_own_load = access.in_async_proxy and access.writes and not self.world.lenient
                matters = access.site.cta != cta or is_own_load
                if matters and access.site.scope is None and not access.bit & past.ordered:
                    raise Fault("use of a CTA that has exited", access.line)
