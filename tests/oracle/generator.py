"""From a seed to a kernel: a correct protocol, and most often a slip or two in it."""

import re
from dataclasses import replace
from random import Random

from tests.oracle import flag_scenes, scenes
from tests.oracle.kernels import Kernel
from tests.oracle.story import Story

# CTAs, CTAs in a cluster, warps, and live lanes in a warp.
_SHAPES = (
    *[(1, 1, 2, 1), (1, 1, 3, 1), (2, 1, 1, 1), (2, 2, 1, 1), (2, 1, 2, 1)] * 2,
    *[(1, 1, 1, 2), (1, 1, 2, 2), (2, 2, 2, 1), (2, 1, 1, 2), (1, 1, 2, 32), (2, 1, 1, 32)],
)
_SLIPS = (
    (r"\.(cluster|gpu|sys|gl)(?=[.;])(?<!barrier.cluster)", ".cta"),
    (r"\.(gpu|sys)(?=[.;])(?<!membar.sys)", ".cluster"),
    (r"(?<!fence)(?<!cluster.wait)\.(release|acquire|acq_rel)\b", ".relaxed"),
    (r"(atom\S*)\.acq_rel", r"\1.release"),
    (r"(atom\S*)\.acq_rel", r"\1.acquire"),
    (r"fence\.(release|acq_rel|sc)\b", "fence.acquire"),
    (r"fence\.(acquire|acq_rel|sc)\b", "fence.release"),
    (r"\bst\.(relaxed\.\w+|release\.\w+|volatile)", "st"),
    (r"^(?!.*AGAIN)(.*)\bld\.(relaxed|acquire)\.\w+", r"\1ld"),
    (r"fence\.proxy\.async;", "fence.proxy.async.shared::cta;"),
    (r"fence\.proxy\.async[^;]*;", "fence.proxy.async.global;"),
    (r"(wait_group\S*) (\d)", lambda found: f"{found[1]} {int(found[2]) + 1}"),
    (r"bulk\.wait_group ", "bulk.wait_group.read "),
    (r"%parity;", "0;"),
    (r"%parity;", "1;"),
    (r"%round;", "1;"),
    (r"%seen, 2;", "%seen, 1;"),
    (r"(%won, %seen), \d;", r"\1, 0;"),
    (r"(mbarrier\.init.*), (\d)", lambda found: f"{found[1]}, {3 - int(found[2])}"),
    (r"(expect_tx.*), (\d+)", lambda found: f"{found[1]}, {2 * int(found[2])}"),
    (r"barrier\.sync (\d+), 64", r"barrier.arrive \1, 64"),
    (r"barrier\.arrive (\d+), 64", r"barrier.arrive 15, 64"),
    (r"bar\.warp\.sync 3", "bar.warp.sync 1"),
    (r"31, 3;", "31, 1;"),
    (r"%me, 1, 31", "%me, 2, 31"),
    (r"barrier\.sync 0", "bar.sync 0"),
    (r"@%won (?=ld|add|st)", ""),
    (r"\], 7;", "], 8;"),
    (r"^atom(\S+)\.exch\.b32 %x, (.*, 2;)", r"st\1.u32 \2"),
)


def generate(seed, slips=None):
    random = Random(seed)
    ctas, cluster, warps, lanes = random.choice(_SHAPES)
    trips = random.choice([1] * 20 + [2] * 3 + [3])
    style = random.choice(("guards", "branches", "branches", "roles" if warps > 1 else "guards"))
    story = Story(random, Kernel(ctas, cluster, warps, lanes, trips, style))
    choices = scenes.FOR_ANY_SHAPE
    if trips == 1 and lanes < 32:
        choices = (*choices, *choices, *scenes.FOR_LANES_ONCE, *[scenes.split_warp] * 4 * (lanes == 2))
        choices = flag_scenes.SCENES if seed % 8 == 7 else choices
    random.choice(choices)(story)
    kernel = story.kernel()
    for _ in range(random.choice((0, 0, 1, 1, 1, 1, 2)) if slips is None else slips):
        kernel = _with_a_slip(random, kernel)
    return kernel


def _with_a_slip(random, kernel):
    part = random.choice(["body"] * 12 + [name for name in ("setup", "ending") if getattr(kernel, name)])
    statements = list(getattr(kernel, part))
    loose = [index for index, each in enumerate(statements) if not each.fixed]
    rewordings = [
        (index, text)
        for index in loose
        for pattern, wrong in _SLIPS
        if (text := re.sub(pattern, wrong, statements[index].text)) != statements[index].text
    ]
    swaps = [
        index for index in loose if index - 1 in loose and _share_threads(*statements[index - 1 : index + 1])
    ]
    kind = random.choice(
        ["drop"] * 2 * bool(loose) + ["reword"] * 3 * bool(rewordings) + ["swap"] * bool(swaps) or [""]
    )
    if kind == "drop":
        synchronising = [index for index in loose if "%sum" not in statements[index].text]
        del statements[random.choice(synchronising or loose)]
    elif kind == "reword":
        index, text = random.choice(rewordings)
        statements[index] = statements[index]._replace(text=text)
    elif kind == "swap":
        index = random.choice(swaps)
        statements[index - 1 : index + 1] = statements[index], statements[index - 1]
    return replace(kernel, **{part: tuple(statements)})


def _share_threads(first, second):
    return all(None in pair or pair[0] == pair[1] for pair in zip(first.who, second.who, strict=True))
