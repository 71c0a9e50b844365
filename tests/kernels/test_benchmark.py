"""The benchmark's table and chart."""

import pytest

from benchmarks.kernels import table

ROWS = [
    table.Row("pre-norm", "m=13", False, 10**6, 1.0, table.BANDWIDTH, 10.0, 12.0, "DeepGEMM", 80.0, 20.0),
    table.Row("pre-norm", "m=137", True, 10**8, 9.0, table.BANDWIDTH, 10.0, 14.0, "DeepGEMM", 5.0, 30.0),
    table.Row("recurrence", "B=1", False, 10**8, 100.0, "tensor peak", 200.0, 30.0),
]


def test_rows_show_ratios_and_absent_peers():
    assert [str(row).split(" | ", 1)[1] for row in ROWS] == [
        "m=13 | 10.0 | DeepGEMM | 80.0 | 8.00 | 10% of copy bandwidth | 12 | 20 |",
        "m=137 (held out) | 10.0 | DeepGEMM | 5.0 | 0.50 | 90% of copy bandwidth | 14 | 30 |",
        "B=1 | 200.0 | not installed |  |  | 50% of tensor peak | 30 |  |",
    ]


def test_the_summary_has_the_mean_the_worst_and_the_misses():
    assert table.summary(ROWS).splitlines()[2:] == [
        "| pre-norm | DeepGEMM | 2 | 2.00 | 0.50 | 0.50 at m=137 | 13 | 25 |",
        "",
        "Ratios under 0.85: 1.",
        "Shapes over 60 MB that bandwidth limits: 1, of which 1 reach 85% of copy bandwidth.",
    ]


def test_the_chart_has_a_panel_for_each_compared_operation(tmp_path):
    pytest.importorskip("matplotlib")
    table.draw(ROWS, "A GPU", tmp_path / "chart.svg")
    text = (tmp_path / "chart.svg").read_text()
    assert "pre-norm: mean 2.00" in text and "recurrence" not in text
