import numpy as np
import pytest

import unrace
from examples import k_grouped
from unrace.card.forcing.rewriting import rewrite
from unrace.card.replay.repeater import Replay, Trial
from unrace.card.replay.safety import require_bounded
from unrace.isa.ptx.geometry import resolve
from unrace.repair.listing import Listing

pytestmark = pytest.mark.nvcc


def test_the_default_check_finds_the_hang_in_one_cluster_of_66():
    (result,) = unrace.check(k_grouped.compiled())

    (hang,) = (finding for finding in result.findings if finding.code == "hang")
    assert result.verdict == "hazard"
    assert {cta for access in hang.accesses for cta in access.ctas} == {128, 129}


def test_equal_group_sizes_only_corrupt_and_that_is_reported():
    (result,) = unrace.check(k_grouped.make_launch(192, 3072, (128, 128)))

    assert [finding.code for finding in result.findings] == ["duplicate-tile"]


def test_a_scan_lists_exactly_the_shapes_with_an_odd_tile_count():
    failing = [result.config for result in k_grouped.scan(filtered=False) if result.findings or result.gaps]

    assert [(each["m"], each["n"]) for each in failing] == [(192, 3072)] * 4


def test_the_divisibility_filter_makes_the_same_scan_clean():
    report = k_grouped.scan(filtered=True)

    assert (len(report), report.exit_code(strict=True)) == (16, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "ks", "filtered", "is_right"),
    [(3072, (128, 256), True, True), (1440, (128, 256), True, True), (3072, (128, 128), False, False)],
)
def test_a_gpu_agrees_about_which_launches_are_right(n, ks, filtered, is_right):
    launch = resolve(k_grouped.make_launch(192, n, ks, filtered=filtered))
    listing = Listing(launch.ptx, launch.kernel)
    require_bounded(launch, listing)
    replay = Replay(launch)

    replay.run(Trial(rewrite(listing)), 1)

    a, b = ((np.frombuffer(replay.contents(slot), "<u2").astype("<u4") << 16).view("<f4") for slot in (0, 1))
    a, b = (np.split(each.reshape(-1, sum(ks)), [ks[0]], axis=1) for each in (a, b))
    expected = np.ravel([left @ right.T for left, right in zip(a, b, strict=True)])
    assert np.allclose(np.frombuffer(replay.contents(2), "<f4"), expected, rtol=1e-3, atol=1e-3) == is_right
