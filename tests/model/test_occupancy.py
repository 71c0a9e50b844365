import pytest

from unrace.model.cards import card_for, has_rules, nearest_card
from unrace.model.occupancy import Occupancy, occupancy


@pytest.mark.parametrize(
    ("arch", "threads", "smem", "registers", "expected"),
    [
        ("sm_90", 1024, 0, None, (2, "threads")),
        ("sm_90", 32, 0, None, (32, "CTA slots")),
        ("sm_90", 129, 0, None, (12, "threads")),
        ("sm_90", 128, 113 * 1024, None, (2, "shared memory")),
        ("sm_90", 128, 113 * 1024 + 1, None, (1, "shared memory")),
        ("sm_90", 128, 227 * 1024 + 1, None, (0, "shared memory")),
        ("sm_90", 128, 0, 168, (3, "registers")),
        ("sm_90", 128, 0, 169, (2, "registers")),
        ("sm_90", 1025, 0, None, (0, "threads")),
        ("sm_86", 32, 0, None, (16, "CTA slots")),
        ("sm_120", 1024, 0, None, (1, "threads")),
    ],
)
def test_the_scarcest_resource_limits_an_sm(arch, threads, smem, registers, expected):
    found = occupancy(card_for(arch), threads, smem, registers=registers)
    assert (found.ctas_per_sm, found.limit) == expected


def test_only_whole_clusters_are_resident():
    found = occupancy(card_for("sm_90"), 384, 200_000, cluster_size=8, sm_count=114)
    assert found == Occupancy(1, 112, 14, "shared memory")


def test_a_target_has_the_limits_of_the_card_that_programs_see():
    for arch in ("sm_86", "sm_90a", "sm_100f", "sm_121"):
        assert nearest_card(arch) is card_for(arch)
    assert nearest_card("compute_75").smem_bytes == 64 * 1024
    assert has_rules("sm_101a") and not has_rules("sm_61") and not has_rules("sm_95")
