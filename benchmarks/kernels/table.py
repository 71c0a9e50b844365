"""Measurements as a Markdown table and as a chart."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

HEADER = (
    "| Operation | Shape | Ours, µs | Peer | Peer, µs | Ratio | Floor | Share of the limit |\n"
    "|---|---|--:|---|--:|--:|--:|---|"
)
PRENORM_MEAN_FLOOR = 1.5


@dataclass(frozen=True)
class Row:
    """Times are microseconds. `limit` is the least that `limited_by` allows."""

    operation: str
    shape: str
    peer: str
    floor: float
    ours: float
    theirs: float | None
    limit: float
    limited_by: str

    @property
    def ratio(self) -> float | None:
        return self.theirs and self.theirs / self.ours

    def __str__(self) -> str:
        compared = "not installed |" if self.ratio is None else f"{self.theirs:.1f} | {self.ratio:.2f}"
        verdict = " (missed)" if self.ratio and self.ratio < self.floor else ""
        return (
            f"| {self.operation} | {self.shape} | {self.ours:.1f} | {self.peer} | {compared} "
            f"| {self.floor}{verdict} | {self.limit / self.ours:.0%} of {self.limited_by} |"
        )


def summary(rows: Sequence[Row]) -> str:
    ratios = [row.ratio for row in rows if row.operation == "pre-norm" and row.ratio]
    if not ratios:
        return ""
    mean = f"geometric mean {statistics.geometric_mean(ratios):.2f} (floor {PRENORM_MEAN_FLOOR})"
    return f"Pre-norm, {len(ratios)} shapes: {mean}, least {min(ratios):.2f}."


def draw(rows: Sequence[Row], title: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.2 + 0.24 * len(rows)), layout="constrained")
    ratios, shares = figure.subplots(1, 2, sharey=True, width_ratios=[2, 1])
    labels = [f"{row.operation}, {row.shape}" for row in rows]
    bars = ratios.barh(labels, [(row.ratio or 1) - 1 for row in rows], left=1, color="#2a78b5")
    ratios.bar_label(bars, [f"{row.ratio:.2f}" if row.ratio else "no peer" for row in rows], padding=3)
    ratios.scatter([row.floor for row in rows], labels, marker="|", color="#c0392b", zorder=3, label="floor")
    ratios.axvline(1, color="black", linewidth=0.8)
    ratios.set(xscale="log", xlim=(0.7, 35), xlabel="peer's time over ours", ylim=(len(rows) - 0.4, -0.6))
    ratios.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
    ratios.minorticks_off()
    ratios.legend(loc="upper right")
    shares.barh(labels, [100 * row.limit / row.ours for row in rows], color="#7f8c8d")
    shares.set(xlim=(0, 100), xlabel="share of the hardware's limit, %")
    figure.suptitle(title)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
