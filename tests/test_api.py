from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import unrace
from tests.samples import SHIFT_PTX
from unrace import InputError, Launch


def shifted(distance, sm_count=1):
    return None if distance < 0 else Launch(SHIFT_PTX, grid=(sm_count, 1, 1), args={1: distance})


def test_options_are_laid_over_a_launch():
    assert unrace.check(shifted(32)).verdict == "hazard"
    (result,) = unrace.check(shifted(32), args={1: 0}, grid=(2, 3))
    assert (result.verdict, result.coverage.ctas_total) == ("clean", 6)


def test_a_launch_built_by_hand_is_read_like_a_saved_one():
    (result,) = unrace.check(Launch(SHIFT_PTX, grid=4, args=[None, np.int32(0)]))
    assert (result.verdict, result.coverage.ctas_total) == ("clean", 4)
    with pytest.raises(InputError, match="grid: expected a whole number of at least 1"):
        unrace.check(Launch(SHIFT_PTX, grid=(0, 1, 1)))


def test_a_comment_suppresses_a_finding(tmp_path):
    (tmp_path / "shift.ptx").write_text(
        SHIFT_PTX.replace("[%r5];", "[%r5]; // unrace: ignore[read-write-race] known")
    )
    (result,) = unrace.check(tmp_path / "shift.ptx", args={1: 32})
    assert (result.verdict, [each.code for each in result.suppressed]) == ("clean", ["read-write-race"])


def test_it_raises_only_if_nothing_was_checked(tmp_path):
    with pytest.raises(InputError, match="cannot read"):
        unrace.check(tmp_path / "gone.ptx")
    report = unrace.check([tmp_path / "gone.ptx", shifted(0)])
    assert (len(report), len(report.failures), report.verdict, report.exit_code()) == (1, 1, "incomplete", 2)


@pytest.mark.parametrize(
    ("args", "options", "cause"),
    [
        ([(4, 1)], {}, "as keywords"),
        ([], {"gird": 4}, "did you mean 'grid'"),
        ([], {"global_memory": "on"}, "auto, full or off"),
    ],
)
def test_wrong_options_name_the_cause(args, options, cause):
    with pytest.raises(InputError, match=cause):
        unrace.check(shifted(0), *args, **options)


def test_a_scan_lists_the_shapes_and_cards_that_fail():
    with ThreadPoolExecutor(2) as executor:
        shapes = {"distance": np.array([-1, 0, 32])}
        report = unrace.scan_shapes(shifted, shapes, sm_counts=[4, 132], executor=executor)
    assert [(*result.config.values(), result.coverage.ctas_total, result.verdict) for result in report] == [
        (0, 4, 4, "clean"),
        (0, 132, 132, "clean"),
        (32, 4, 4, "hazard"),
        (32, 132, 132, "hazard"),
    ]
    assert "  32        hazard      hazard\n" in unrace.render(report)


@pytest.mark.parametrize("shapes", [[0, 32], [(0,), (32,)], [{"distance": 0}, {"distance": 32}]])
def test_shapes_may_be_listed(shapes):
    assert [result.verdict for result in unrace.scan_shapes(shifted, shapes)] == ["clean", "hazard"]


def test_a_scan_that_checked_nothing_is_not_clean():
    assert unrace.scan_shapes(shifted, [-1]).verdict == "incomplete"


def test_a_shape_that_cannot_launch_is_named():
    report = unrace.scan_shapes(
        lambda smem: Launch(SHIFT_PTX, smem=smem, args={1: 0}), {"smem": [0, 1 << 30]}
    )
    assert len(report) == 1 and report.failures[0].startswith("smem=1073741824: ")
