"""A kernel as it is being written: its cells of memory, and the ways to access them."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from tests.oracle.kernels import EVERYONE, Statement, Who

_CLUSTER_SYNC = ("barrier.cluster.arrive;", "barrier.cluster.wait;")
_BULK_LOAD = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
_BULK_STORE = "cp.async.bulk.global.shared::cta.bulk_group"
_ADD_UP = "add.u32 %sum, %sum, %x;"


class Cell(NamedTuple):
    """Bytes of a global buffer, or of the shared memory of the CTA that is its `home`."""

    home: int | str
    offset: int

    @property
    def is_shared(self):
        return isinstance(self.home, int)

    def space(self, who):
        return "global" if not self.is_shared else "shared" if who.cta == self.home else "shared::cluster"

    def base(self, who):
        return (
            f"%{self.home}"
            if not self.is_shared
            else "%smem"
            if who.cta == self.home
            else f"%rank{self.home}"
        )

    def address(self, who, further=0):
        return f"[{self.base(who)}+{self.offset + further}]"


class Story:
    """An actor is one lane; or, where all 32 lanes live, a warp in which each lane has a word of the cell."""

    def __init__(self, random, shape):
        self.random, self.shape = random, shape
        self.is_wide = shape.lanes == 32
        self.size = 128 if self.is_wide else 16
        self.setup, self.body, self._used = [], [], Counter()
        lanes = [None] if self.is_wide else range(shape.lanes)
        self.actors = [
            Who(cta, warp, lane) for cta in range(shape.ctas) for warp in range(shape.warps) for lane in lanes
        ]

    def kernel(self):
        in_cluster = self.shape.cluster > 1
        meeting = _CLUSTER_SYNC if in_cluster else ("bar.sync 0;",) * bool(self.setup)
        fence = (
            [Statement(EVERYONE, "fence.proxy.async;")]
            if any(".bulk" in each.text for each in self.body)
            else []
        )
        setup = (*self.setup, *fence, *(Statement(EVERYONE, each) for each in meeting))
        ending = tuple(Statement(EVERYONE, each) for each in _CLUSTER_SYNC * in_cluster)
        return replace(self.shape, setup=setup, body=tuple(self.body), ending=ending)

    def say(self, who, *texts):
        self.body += [Statement(who, text) for text in texts if text]

    def pick(self, *choices):
        return self.random.choice(choices)

    def fresh(self, kind, step=1):
        self._used[kind] += step
        return self._used[kind] - step

    def cell(self, home, size=None):
        """Shared memory is set to zero, as global memory is."""
        size = size or self.size
        cell = Cell(home, self.fresh("shared" if isinstance(home, int) else home, size))
        if cell.is_shared:
            stores = (
                f"st.shared.v4.u32 [%smem+{cell.offset + at}], {{0, 0, 0, 0}};" for at in range(0, size, 16)
            )
            self.setup.append(Statement(Who(home, 0, 0), " ".join(stores), fixed=True))
        return cell

    def can_share(self, *actors):
        return self.shape.cluster > 1 or len({each.cta for each in actors}) == 1

    def common_cell(self, actors, buffer, size=None):
        in_shared = self.can_share(*actors) and self.random.random() < 0.6
        return self.cell(self.random.choice(actors).cta if in_shared else buffer, size)

    def scope(self, *actors):
        """Mostly the narrowest that serves."""
        narrowest = (
            "cta"
            if len({each.cta for each in actors}) == 1
            else "cluster"
            if self.can_share(*actors)
            else "gpu"
        )
        return self.pick(narrowest, narrowest, narrowest, "gpu", "gpu", "sys")

    def mbarrier(self, cta, count):
        cell = Cell(cta, self.fresh("shared", 16))
        self.setup.append(
            Statement(Who(cta, 0, 0), f"mbarrier.init.shared.b64 [%smem+{cell.offset}], {count};")
        )
        return cell

    def wait(self, who, mbarrier, modifiers=""):
        test = f"mbarrier.{self.pick('try', 'try', 'test')}_wait.parity{modifiers}.shared.b64"
        self.say(who.leader(), f"AGAIN: {test} %q, {mbarrier.address(who)}, %parity; @!%q bra AGAIN;")
        self.join_lanes(who)

    def join_lanes(self, who):
        self.say(who, "bar.warp.sync 0xffffffff;" * self.is_wide)

    def word(self, who, cell):
        """The statements that compute the address of a thread's word, and that address."""
        if not self.is_wide:
            return "", cell.address(who)
        register, multiply = ("%near", "mad.lo.u32") if cell.is_shared else ("%far", "mad.wide.u32")
        lane = f"xor.b32 %index, %lane, {self.pick(0, 0, 1, 31)};"
        return f"{lane} {multiply} {register}, %index, 4, {cell.base(who)}; ", f"[{register}+{cell.offset}]"

    def load(self, who, cell, modifiers="", guard=""):
        before, address = self.word(who, cell)
        self.say(who, f"{before}{guard}ld{modifiers}.{cell.space(who)}.u32 %x, {address}; {guard}{_ADD_UP}")

    def store(self, who, cell, opcode="st", guard=""):
        """No two threads, statements or trips store one value."""
        before, address = self.word(who, cell)
        value = f"mad.lo.u32 %v, %trip, 256, %me; add.u32 %v, %v, {1024 * (self.fresh('value') + 1)};"
        operation = ".add" * opcode.startswith("red")
        self.say(who, f"{before}{value} {guard}{opcode}.{cell.space(who)}{operation}.u32 {address}, %v;")

    def access(self, who, cell, *, writes):
        """In one of the ways that the thread has. It is finished when this returns."""
        copies = cell.space(who) != "shared::cluster" and self.random.random() < 0.35
        if not copies:
            (self.store if writes else self.load)(who, cell)
        elif writes == cell.is_shared:
            to, source = (cell, self.cell("input")) if writes else (self.cell(who.cta), cell)
            self.pick(self.copy, self.bulk_load)(who, to, source, who)
            if not writes:
                self.load(who, to)
        else:
            to, source = (cell, self.cell(who.cta)) if writes else (self.cell("output"), cell)
            if writes:
                self.store(who, source)
            self.bulk_store(who, to, source, ".read" * (not writes and self.shape.trips == 1))

    def copy(self, who, to, source, waiter):
        """cp.async, whose end `waiter` sees. A warp's leader makes all its copies."""
        leader, size = who.leader(), 16 if self.is_wide else self.pick(4, 16)
        pieces = (
            f"cp.async.ca.shared.global {to.address(who, at)}, {source.address(who, at)}, {size};"
            for at in range(0, self.size, 16)
        )
        self.join_lanes(who)
        self.say(leader, " ".join(pieces))
        if waiter != who or self.random.random() < 0.2:
            mbarrier = self.mbarrier(who.cta, 1)
            self.say(leader, f"cp.async.mbarrier.arrive.noinc.shared.b64 {mbarrier.address(who)};")
            self.wait(waiter, mbarrier)
            return
        later = self.pick(0, 0, 1)
        grouped = (*["cp.async.commit_group;"] * (1 + later), f"cp.async.wait_group {later};")
        self.say(leader, *self.pick(grouped, grouped, ["cp.async.wait_all;"]))
        self.join_lanes(who)

    def bulk_load(self, who, to, source, waiter):
        leader, mbarrier = who.leader(), self.mbarrier(to.home, 1)
        space = mbarrier.space(who)
        expect = f"mbarrier.arrive.expect_tx.{space}.b64 _, {mbarrier.address(who)}, {self.size};"
        copy = f"{_BULK_LOAD} {to.address(who)}, {source.address(who)}, {self.size}, {mbarrier.address(who)};"
        self._fence_proxy(who, "shared::cta" if source.home == "input" and space == "shared" else "")
        self.say(leader, *self.pick((expect, copy), (expect, copy), (copy, expect)))
        self.wait(waiter, mbarrier)

    def bulk_store(self, who, to, source, wait_for):
        self._fence_proxy(who, "shared::cta" if to.home == "output" else "")
        copy = f"{_BULK_STORE} {to.address(who)}, {source.address(who)}, {self.size};"
        self.say(who.leader(), copy, "cp.async.bulk.commit_group;", f"cp.async.bulk.wait_group{wait_for} 0;")
        self.join_lanes(who)

    def _fence_proxy(self, who, space):
        self.join_lanes(who)
        self.say(who.leader(), f"fence.proxy.async{'.' * bool(space)}{space};")
