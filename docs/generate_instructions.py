"""Write instructions.md from the PTX decoder: `python docs/generate_instructions.py`."""

import re
from collections import deque
from contextlib import suppress
from itertools import product
from pathlib import Path

from unrace.isa.ptx.decoding import DECODERS, arithmetic
from unrace.isa.ptx.decoding.modifiers import Modifiers, Unsupported

INTRODUCTION = """\
# PTX instructions

The check decodes the instructions and modifiers below. If a thread can reach any other, the result is
`incomplete` and names it. `python docs/generate_instructions.py` writes this page by asking the decoder what
it accepts. A `*` in a modifier stands for a number or a name. Section numbers are those of PTX ISA 9.1, and
[the model](model.md) says what orders two accesses.

SPACE, ORDER, SCOPE and TYPE stand for any state space, memory order, scope and scalar type. The decoder does
not refuse every combination that ptxas would.

Cache operators, eviction policies and prefetch sizes are accepted wherever the manual has them, and change
nothing.
"""
CACHE_HINT = re.compile(r"L[12]::|c[agsv]$|lu$|w[bt]$")
KINDS = {
    "SPACE": "global local const param param::entry param::func shared shared::cta shared::cluster".split(),  # noqa: SIM905
    "ORDER": ["weak", "volatile", "relaxed", "acquire", "release", "acq_rel"],
    "SCOPE": ["cta", "cluster", "gpu", "sys"],
    "TYPE": [f"{kind}{8 << size}" for kind in "bsu" for size in range(5)]
    + ["f16", "f16x2", "bf16", "bf16x2", "f32", "f64"],
}
# The instructions, their section, and what the check does with them.
TREATMENTS = [
    (
        "ld ldu st atom red",
        "9.7.9, 9.7.13",
        """Each thread touches its own bytes, with its order and scope. Values are followed where an address
        or a branch needs them. `st.async` and `red.async` count on an mbarrier in the CTA that they go to;
        their releasing forms are checked as plain releases. A `.nc` load may rise above
        `griddepcontrol.wait`.""",
    ),
    (
        "discard",
        "9.7.9.17",
        """A store of 128 bytes of no defined value.""",
    ),
    (
        "multimem",
        "9.7.9.14, 26, 27",
        """Checked as the plain load, store, reduction or bulk copy of one buffer. Other GPUs are not
        modelled, so a strong write in a kernel that also reads flags is `incomplete`.""",
    ),
    (
        "ldmatrix stmatrix",
        "9.7.14.5",
        """Each row's 16 bytes. The whole warp must run it.""",
    ),
    (
        "fence membar",
        "9.7.13.4",
        """A release or an acquire at its scope, or a proxy fence for its state space. The acquiring
        `async::generic` form and `.alias` hand nothing on.""",
    ),
    (
        "bar barrier",
        "9.7.13.1 to 3",
        """Numbered, warp and cluster barriers. The lanes of a warp must reach an aligned one together.""",
    ),
    (
        "mbarrier",
        "9.7.13.15",
        """Counts, bytes and phases. A test that a loop repeats until it says yes is a wait. Any other says
        no. The result of `pending_count` is unknown.""",
    ),
    (
        "shfl vote match redux elect activemask",
        "9.7.9.6, 9.7.13",
        """A thread must be in its mask, and waits for the rest of it. A shuffle from a lane that takes no
        part is undefined.""",
    ),
    (
        "setmaxnreg",
        "9.7.19.5",
        """Moves registers through the CTA's pool. Where the directives give no count at launch it is dropped,
        as by ptxas.""",
    ),
    (
        "griddepcontrol",
        "9.7.13.13",
        """Divides the global accesses into those before and after the earlier grids end.""",
    ),
    (
        "clusterlaunchcontrol",
        "9.7.13.17, 18",
        """An asynchronous answer of 16 bytes, under two ways of dealing out work.""",
    ),
    (
        "cp",
        "9.7.9.25, 27",
        """Copies, with their groups and mbarriers. A prefetch changes nothing. A tensor map with the
        96-byte swizzle is `incomplete`, as the manual gives no addresses for it. So is an im2col load, or an
        interleaved copy, of a tensor that the kernel writes.""",
    ),
    (
        "tensormap",
        "9.7.9.28, 9.7.13.16",
        """Edits a field of a map, or copies a map and releases it.""",
    ),
    (
        "mma movmatrix wmma",
        "9.7.14",
        """The whole warp must run it. `wmma.load` and `wmma.store` touch the matrix.""",
    ),
    (
        "wgmma",
        "9.7.15",
        """Reads its operands' chunks until its group is retired. The whole warpgroup must run it.""",
    ),
    (
        "tcgen05",
        "9.7.16",
        """Allocations, and the cells and chunks of each operand: sparsity metadata, scales and disabled lanes
        too. The thread-sync fences change nothing. A shift is taken to move all four quarters.""",
    ),
    (
        "suld sust sured",
        "9.7.11",
        """Decided unless two threads meet at a texel that one writes; then `incomplete`.""",
    ),
    (
        "tex tld4",
        "9.7.10",
        """An unknown value, from memory that the kernel is assumed not to write.""",
    ),
    (
        "bra brx ret exit trap",
        "9.7.12",
        """Followed. Every loop must end. A path that can only trap is assumed not to be taken.""",
    ),
    (
        "call",
        "9.7.12.5",
        """Inlined; an indirect call as a choice among the functions whose addresses the module takes.
        `printf`, `malloc` and `free` have no effect, and an access through what `malloc` gives is
        `incomplete`. A recursive function that touches only its own stack, and an external one from numbers
        to a number, give an unknown value under a stated assumption. Any other call is `incomplete`.""",
    ),
    (
        "createpolicy istypep txq suq alloca stacksave",
        "9.7.9 to 11, 17",
        """An unknown value, and no effect.""",
    ),
    (
        "prefetch prefetchu applypriority nanosleep pmevent brkpt stackrestore",
        "9.7.9, 17, 19",
        """No effect.""",
    ),
]


def expansions(pattern: str) -> list[str]:
    """The words that one of the decoder's regular expressions matches."""
    pattern = re.sub(r"(?:\\[dw]|\[\\w:\])[+*]", "*", pattern)
    if group := re.search(r"\((?:\?:)?([^()]*)\)(\??)", pattern):
        choices = group[1].split("|") + [""] * len(group[2])
        found = (expansions(pattern[: group.start()] + each + pattern[group.end() :]) for each in choices)
        return list(dict.fromkeys(word for words in found for word in words))
    words = []
    for choice in pattern.split("|"):
        letters = [_letters(*atom) for atom in re.findall(r"(\[.*?\]|.)(\??)", choice)]
        words += map("".join, product(*letters))
    return [word for word in dict.fromkeys(words) if word]


def _letters(atom: str, optional: str) -> list[str]:
    inside = re.sub(r"(\d)-(\d)", lambda m: "".join(map(str, range(int(m[1]), int(m[2]) + 1))), atom[1:-1])
    return [*(inside or atom), *[""] * len(optional)]


class Probe(Modifiers):
    """Gives a decoder the `answers`, then the least that it needs, and notes what it asks for."""

    def __init__(self, answers):
        super().__init__(["bulk", "bulk_group", "release"])  # which some decoders look at without taking
        self.answers, self.given, self.asked = deque(answers), [], []

    def optional(self, pattern, default=None):
        self.asked.append(pattern)
        self.given.append(self.answers.popleft() if self.answers else default)
        return self.given[-1] and self.given[-1].replace("*", "8")

    def required(self, pattern):
        return self.optional(pattern, expansions(pattern)[0])

    def space(self):
        self.answers = self.answers or deque(["global"])
        return super().space()


def modifiers_of(name: str) -> list[str]:
    """Tries each answer to each question once for each first answer."""
    tried, found, plans = set(), set(), deque([()])
    while plans:
        probe = Probe(plan := plans.popleft())
        with suppress(Unsupported, IndexError):
            DECODERS[name](probe)
        for at, pattern in list(enumerate(probe.asked))[len(plan) :]:
            found.update(words := expansions(pattern))
            if (plan[:1], pattern) not in tried:
                tried.add((plan[:1], pattern))
                plans += [(*probe.given[:at], word) for word in words]
    kinds = [kind for kind, words in KINDS.items() if found >= {*words}]
    found.difference_update(*(KINDS[kind] for kind in kinds))
    return kinds + [f"`{word}`" for word in sorted(found) if not CACHE_HINT.match(word)]


def section(names: str, place: str, treatment: str) -> str:
    title = ", ".join(f"`{name}`" for name in names.split())
    rows = "".join(f"| `{name}` | {' '.join(modifiers_of(name))} |\n" for name in names.split())
    text = re.sub(r"\n +", "\n", treatment)
    return f"\n## {title}\n\nSection {place}. {text}\n\n| | Modifiers |\n|---|---|\n{rows}"


def page() -> str:
    in_registers = sorted({*arithmetic.NAMES, "mov"})
    described = [name for names, _, _ in TREATMENTS for name in names.split()]
    assert sorted(described + in_registers) == sorted(DECODERS), "TREATMENTS must name each decoder once"
    arithmetic_section = (
        "\n## Arithmetic\n\nSections 9.7.1 to 9.7.9 and 9.7.18, in the forms that the manual lists. These "
        "touch only registers, and are\ncomputed where an address or a branch needs them.\n\n"
    )
    names = " ".join(f"`{name}`" for name in in_registers)
    return INTRODUCTION + "".join(section(*row) for row in TREATMENTS) + arithmetic_section + names + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("instructions.md").write_text(page(), encoding="utf-8")
