"""Litmus tests, written from the PTX manual. Their labels are model-labelled, from the sections named.

A test is a text for each thread. `[x]`, `[y]` and `[z]` are words of global memory, `[s]` and `[r]` of shared
memory, and `[m]` is an mbarrier that expects one arrival. Where the manual forbids an outcome, the threads
race only if it comes about.
"""

import re
from typing import NamedTuple

from tests.oracle.kernels import EVERYONE, Kernel, Statement, Who

_PLACES = {
    "[x]": "[%data]",
    "[y]": "[%flags]",
    "[z]": "[%flags+16]",
    "[s]": "[%smem]",
    "[r]": "[%smem+16]",
    "[m]": "[%smem+32]",
}
_SETUP = (
    Statement(Who(warp=0), "st.shared.v4.u32 [%smem], {0, 0, 0, 0}; st.shared.u32 [%smem+16], 0;"),
    Statement(Who(warp=0), "mbarrier.init.shared.b64 [%smem+32], 1; fence.proxy.async;"),
    Statement(EVERYONE, "bar.sync 0;"),
)


class Litmus(NamedTuple):
    """The threads are `apart` by warps, by the CTAs of a cluster, or by CTAs."""

    name: str
    section: str
    fault: str
    threads: tuple
    apart: str = "ctas"

    @property
    def kernel(self):
        count, in_one_cta = len(self.threads), self.apart == "warps"
        body = tuple(
            Statement(Who(warp=number) if in_one_cta else Who(cta=number), _placed(piece))
            for number, text in enumerate(self.threads)
            for piece in text.split("|")
        )
        if in_one_cta:
            return Kernel(warps=count, style="branches", setup=_SETUP, body=body)
        cluster = count if self.apart == "cluster" else 1
        return Kernel(count, cluster, style="branches", setup=_SETUP, body=body)


def _placed(text):
    return re.sub(r"\[\w\]", lambda place: _PLACES[place[0]], text)


def spin(read, value=1):
    return f"| AGAIN: {read}; setp.ne.u32 %q, %seen, {value}; @%q bra AGAIN; |"


def on(modifiers, place="[y]", value=1):
    return spin(f"ld.{modifiers}.{'shared' if place == '[r]' else 'global'}.u32 %seen, {place}", value)


def put(modifiers, place="[y]", value=1):
    return f"st.{modifiers}.{'shared' if place == '[r]' else 'global'}.u32 {place}, {value};"


WRITE, READ = "st.global.u32 [x], 42;", "ld.global.u32 %sum, [x];"
WRITE_SHARED, READ_SHARED = "st.shared.u32 [s], 42;", "ld.shared.u32 %sum, [s];"
RELEASE, ACQUIRE = put("release.gpu"), on("acquire.gpu")
RELAXED, POLL = put("relaxed.gpu"), on("relaxed.gpu")
ARRIVE = "mbarrier.arrive.shared.b64 _, [m];"
WAIT = "| AGAIN: mbarrier.try_wait.parity.shared.b64 %q, [m], 0; @!%q bra AGAIN; |"
COPY = "cp.async.ca.shared.global [s], [%input], 4;"
BULK_LOAD = """mbarrier.arrive.expect_tx.shared.b64 _, [m], 16;
cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [s], [%input], 16, [m];"""
BULK_STORE = "cp.async.bulk.global.shared::cta.bulk_group [x], [s], 16; cp.async.bulk.commit_group;"
BULK_WAIT = "cp.async.bulk.wait_group 0;"
RACE, NONE, HANG, NO_FENCE = "race", "", "hang", "missing proxy fence"


def passing(name, section, fault, publish, take, apart="ctas"):
    """Message passing."""
    return Litmus(name, section, fault, (WRITE + publish, take + READ), apart)


def store_buffering(name, fault, fence):
    """Each thread raises its flag, and writes only if it sees the other's down."""
    enter = "ld.relaxed.gpu.global.u32 %seen, {}; setp.eq.u32 %q, %seen, 0; @%q st.global.u32 [x], %me;"
    sides = (("[y]", "[z]"), ("[z]", "[y]"))
    threads = tuple(put("relaxed.gpu", own) + fence + enter.format(other) for own, other in sides)
    return Litmus(name, "8.10.6", fault, threads)


def in_one_cta(name, section, fault, *threads):
    return Litmus(name, section, fault, threads, "warps")


INCREMENT = "atom.{}.global.inc.u32 %x, [x], 9;".format
ADD = "red.relaxed.gpu.global.add.u32 [y], 1;"
CASES = [
    passing("release-acquire", "8.8", NONE, RELEASE, ACQUIRE),
    passing("relaxed-flag", "8.8", RACE, RELAXED, POLL),
    passing("release-only", "8.8", RACE, RELEASE, POLL),
    passing("acquire-only", "8.8", RACE, RELAXED, ACQUIRE),
    passing("fences", "8.10.6", NONE, "fence.sc.sys;" + RELAXED, POLL + "fence.sc.sys;"),
    passing("one-way-fences", "8.8", NONE, "fence.release.gpu;" + RELAXED, POLL + "fence.acquire.gpu;"),
    passing("acquire-fence-releases-nothing", "8.8", RACE, "fence.acquire.gpu;" + RELAXED, ACQUIRE),
    passing("release-fence-acquires-nothing", "8.8", RACE, RELEASE, POLL + "fence.release.gpu;"),
    passing("fence-after-the-flag", "8.8", RACE, RELAXED + "fence.sc.gpu;", ACQUIRE),
    passing("fence-before-the-poll", "8.8", RACE, RELEASE, "fence.sc.gpu;" + POLL),
    passing(
        "volatile-is-relaxed", "8.4.2", NONE, "membar.gl;" + put("volatile"), on("volatile") + "membar.gl;"
    ),
    passing("release-then-relaxed", "8.8", NONE, put("release.gpu", value=2) + RELAXED, ACQUIRE),
    passing("release-of-another-flag", "8.8", RACE, put("release.gpu", "[z]") + RELAXED, ACQUIRE),
    passing("relaxed-then-acquire", "8.8", NONE, RELEASE, POLL + "ld.acquire.gpu.global.u32 %x, [y];"),
    passing("acquire-of-another-flag", "8.8", RACE, RELEASE, POLL + "ld.acquire.gpu.global.u32 %x, [z];"),
    passing("cta-scope-between-ctas", "8.5", RACE, put("release.cta"), ACQUIRE),
    passing("cta-scope-in-a-cta", "8.5", NONE, RELEASE, on("acquire.cta"), "warps"),
    passing("cta-fence-between-ctas", "8.9.4", RACE, "fence.sc.cta;" + RELAXED, ACQUIRE),
    passing("cluster-scope", "8.5", NONE, put("release.cluster"), on("acquire.cluster"), "cluster"),
    passing("cluster-scope-between-clusters", "8.5", RACE, put("release.cluster"), on("acquire.cluster")),
    passing("plain-flag", "8.7.1", RACE, "fence.sc.gpu; st.global.u32 [y], 1;", ACQUIRE),
    Litmus("write-after-the-release", "8.8", RACE, (RELEASE + WRITE, ACQUIRE + READ)),
    Litmus("read-before-the-acquire", "8.8", RACE, (WRITE + RELEASE, POLL + READ + "fence.acquire.gpu;")),
    Litmus(
        "cumulativity",
        "8.9.5",
        NONE,
        (WRITE + RELEASE, ACQUIRE + put("release.gpu", "[z]"), on("acquire.gpu", "[z]") + READ),
    ),
    Litmus(
        "broken-chain",
        "8.9.5",
        RACE,
        (WRITE + RELEASE, POLL + put("release.gpu", "[z]"), on("acquire.gpu", "[z]") + READ),
    ),
    Litmus(
        "through-an-atomic", "8.9.2", NONE, (WRITE + RELEASE, POLL + ADD, on("acquire.gpu", value=2) + READ)
    ),
    Litmus(
        "through-a-store",
        "8.9.2",
        RACE,
        (WRITE + RELEASE, POLL + put("relaxed.gpu", value=2), on("acquire.gpu", value=2) + READ),
    ),
    Litmus(
        "red-does-not-acquire",
        "8.11.1",
        RACE,
        (
            WRITE + RELEASE + put("relaxed.gpu", "[z]"),
            on("relaxed.gpu", "[z]") + ADD + "fence.acquire.gpu;" + READ,
        ),
    ),
    Litmus("morally-strong-atomics", "8.10.3", NONE, (INCREMENT("sys"), INCREMENT("gpu"))),
    Litmus("atomics-out-of-scope", "8.10.3", RACE, (INCREMENT("cta"), INCREMENT("gpu"))),
    Litmus("atomic-and-plain-load", "8.7.1", RACE, (INCREMENT("gpu"), READ)),
    Litmus(
        "coherent-reads",
        "8.10.5",
        NONE,
        (WRITE + RELAXED, POLL + "ld.relaxed.gpu.global.u32 %x, [y]; setp.eq.u32 %q, %x, 0; @%q " + READ),
    ),
    store_buffering("store-buffering", NONE, "fence.sc.gpu;"),
    store_buffering("store-buffering-with-weak-fences", RACE, "fence.acq_rel.gpu;"),
    Litmus("flag-never-set", "8.2.6", HANG, (put("release.gpu", "[z]"), ACQUIRE)),
    Litmus(
        "each-waits-first",
        "8.2.6",
        HANG,
        (ACQUIRE + put("release.gpu", "[z]"), on("acquire.gpu", "[z]") + RELEASE),
    ),
    Litmus("value-may-be-missed", "8.10.5", HANG, (RELEASE + put("release.gpu", value=2), ACQUIRE)),
    passing("barrier", "8.9.4", NONE, "barrier.arrive 1, 64;", "barrier.sync 1, 64;", "warps"),
    passing("arrival-learns-nothing", "8.9.4", RACE, "barrier.sync 1, 64;", "barrier.arrive 1, 64;", "warps"),
    passing(
        "cluster-barrier", "8.9.4", NONE, *["barrier.cluster.arrive; barrier.cluster.wait;"] * 2, "cluster"
    ),
    passing(
        "relaxed-cluster-barrier",
        "9.7.13.3",
        RACE,
        *["barrier.cluster.arrive.relaxed; barrier.cluster.wait;"] * 2,
        "cluster",
    ),
    passing("mbarrier", "8.8", NONE, ARRIVE, WAIT, "warps"),
    passing("relaxed-arrival", "8.8", RACE, ARRIVE.replace("arrive", "arrive.relaxed.cta"), WAIT, "warps"),
    passing(
        "flag-in-another-space", "8.3", NONE, put("release.cta", "[r]"), on("acquire.cta", "[r]"), "warps"
    ),
    in_one_cta("copy-awaited", "9.7.9.25", NONE, COPY + "cp.async.wait_all;" + ARRIVE, WAIT + READ_SHARED),
    in_one_cta("copy-is-out-of-program-order", "8.9.1.1", RACE, COPY + ARRIVE, WAIT + READ_SHARED),
    in_one_cta("bytes-publish-their-copy", "8.9.1.1", NONE, BULK_LOAD, WAIT + READ_SHARED),
    in_one_cta(
        "copy-arrival-publishes-no-store",
        "8.9.1.1",
        RACE,
        WRITE + COPY + "cp.async.mbarrier.arrive.noinc.shared.b64 [m];",
        WAIT + READ,
    ),
    in_one_cta(
        "proxy-fence",
        "8.6",
        NONE,
        WRITE_SHARED + "fence.proxy.async;" + ARRIVE,
        WAIT + BULK_STORE + BULK_WAIT,
    ),
    in_one_cta("no-proxy-fence", "8.6", NO_FENCE, WRITE_SHARED + ARRIVE, WAIT + BULK_STORE + BULK_WAIT),
    in_one_cta(
        "proxy-fence-off-the-path",
        "8.9.5",
        NO_FENCE,
        WRITE_SHARED + ARRIVE,
        "fence.proxy.async;" + WAIT + BULK_STORE + BULK_WAIT,
    ),
    Litmus("bulk-store-landed", "9.7.9.25", NONE, (BULK_STORE + BULK_WAIT + RELEASE, ACQUIRE + READ)),
    Litmus(
        "bulk-store-only-read",
        "9.7.9.25",
        RACE,
        (BULK_STORE + "cp.async.bulk.wait_group.read 0;" + RELEASE, ACQUIRE + READ),
    ),
]
