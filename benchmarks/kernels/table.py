"""Measurements as Markdown tables and as a chart."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

HEADER = (
    "| Operation | Shape | Kernel, µs | Peer | Its kernel, µs | Ratio | Share of the limit "
    "| Host, µs | Its host, µs |\n"
    "|---|---|--:|---|--:|--:|---|--:|--:|"
)
SUMMARY_HEADER = (
    "| Operation | Peer | Shapes | Geometric mean | Held-out shapes alone | Worst "
    "| Host, µs | Peer's host, µs |\n"
    "|---|---|--:|--:|--:|---|--:|--:|"
)
FLOOR = 0.85  # the least ratio wanted
STREAMED_BYTES, STREAMED_SHARE = 60e6, 0.85  # Past this size, the share of copy bandwidth wanted.
BANDWIDTH = "copy bandwidth"


@dataclass(frozen=True)
class Row:
    """In microseconds. `peer` is the fastest installed, and `limit` the least that `limited_by` allows."""

    operation: str
    shape: str
    is_held_out: bool
    moved_bytes: int
    limit: float
    limited_by: str
    ours: float
    our_host: float
    peer: str | None = None
    theirs: float = 0.0
    their_host: float = 0.0

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    @property
    def share(self) -> float:
        return self.limit / self.ours

    def __str__(self) -> str:
        compared = (
            [self.peer, f"{self.theirs:.1f}", f"{self.ratio:.2f}"] if self.peer else ["not installed", "", ""]
        )
        return _line(
            *(self.operation, self.shape + " (held out)" * self.is_held_out, f"{self.ours:.1f}", *compared),
            *(f"{self.share:.0%} of {self.limited_by}", f"{self.our_host:.0f}"),
            f"{self.their_host:.0f}" if self.peer else "",
        )


def _line(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def _by_operation(rows: Sequence[Row]) -> dict[str, list[Row]]:
    compared = [row for row in rows if row.peer]
    return {row.operation: [each for each in compared if each.operation == row.operation] for row in compared}


def _mean(rows: Sequence[Row]) -> str:
    return f"{statistics.geometric_mean(row.ratio for row in rows):.2f}" if rows else ""


def summary(rows: Sequence[Row]) -> str:
    lines = [SUMMARY_HEADER]
    for operation, own in _by_operation(rows).items():
        worst, peers = min(own, key=lambda row: row.ratio), sorted({str(row.peer) for row in own})
        hosts = (statistics.median(getattr(row, host) for row in own) for host in ("our_host", "their_host"))
        lines.append(
            _line(
                *(operation, " or ".join(peers), len(own), _mean(own)),
                *(_mean([row for row in own if row.is_held_out]), f"{worst.ratio:.2f} at {worst.shape}"),
                *(f"{host:.0f}" for host in hosts),
            )
        )
    short = sum(row.ratio < FLOOR for row in rows if row.peer)
    streamed = [row.share for row in rows if row.limited_by == BANDWIDTH and row.moved_bytes > STREAMED_BYTES]
    reached = sum(share >= STREAMED_SHARE for share in streamed)
    return "\n".join(lines) + (
        f"\n\nRatios under {FLOOR}: {short}.\n"
        f"Shapes over {STREAMED_BYTES / 1e6:.0f} MB that bandwidth limits: {len(streamed)}, "
        f"of which {reached} reach {STREAMED_SHARE:.0%} of {BANDWIDTH}."
    )


def draw(rows: Sequence[Row], title: str, path: Path) -> None:
    """A panel for each operation, with a dot for each shape."""
    import matplotlib
    from matplotlib.figure import Figure

    operations = _by_operation(rows)
    figure = Figure(figsize=(10, 6), layout="constrained")
    for index, (operation, own) in enumerate(operations.items()):
        panel = figure.add_subplot(2, 3, index + 1)
        for label, color, is_held_out in [("model layers", "#2a78b5", False), ("held out", "#e08a1e", True)]:
            dots = [row for row in own if row.is_held_out == is_held_out]
            panel.scatter([row.ours for row in dots], [row.ratio for row in dots], 14, color, label=label)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.axhline(FLOOR, color="#c0392b", linewidth=0.8, linestyle="--")
        panel.set(title=f"{operation}: mean {_mean(own)}", xscale="log", yscale="log")
        ticks = [tick for tick in (0.7, FLOOR, 1, 1.2, 1.5, 2, 3, 5, 10, 20) if tick < panel.get_ylim()[1]]
        ticks = ticks if len(ticks) < 8 else [1, *ticks[5:]]
        panel.set_yticks(ticks, map(str, ticks))
        panel.minorticks_off()
        if index == 0:
            panel.legend()
    figure.supxlabel("our kernel time, µs")
    figure.supylabel("peer's time over ours")
    figure.suptitle(title)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
