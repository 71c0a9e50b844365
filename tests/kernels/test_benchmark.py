"""The benchmark's table and chart."""

import pytest

from benchmarks.kernels import table

ROWS = [
    table.Row("pre-norm", "m=13", "DeepGEMM", 0.9, 10.0, 80.0, 1.0, "copy bandwidth"),
    table.Row("pre-norm", "m=137", "DeepGEMM", 0.9, 10.0, 5.0, 9.0, "copy bandwidth"),
    table.Row("recurrence", "B=1", "fla-core", 1.1, 200.0, None, 100.0, "tensor peak"),
]


def test_rows_show_ratios_misses_and_absent_peers():
    assert [str(row).split(" | ", 3)[3] for row in ROWS] == [
        "DeepGEMM | 80.0 | 8.00 | 0.9 | 10% of copy bandwidth |",
        "DeepGEMM | 5.0 | 0.50 | 0.9 (missed) | 90% of copy bandwidth |",
        "fla-core | not installed | | 1.1 | 50% of tensor peak |",
    ]
    assert table.summary(ROWS) == "Pre-norm, 2 shapes: geometric mean 2.00 (floor 1.5), least 0.50."


def test_the_chart_has_every_row(tmp_path):
    pytest.importorskip("matplotlib")
    table.draw(ROWS, "A GPU", tmp_path / "chart.svg")
    assert all(
        text in (tmp_path / "chart.svg").read_text() for text in ("pre-norm, m=137", "8.00", "no peer")
    )
