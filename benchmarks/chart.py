"""The chart in docs/performance.md."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

WIN, LOSS = "#2a78b5", "#d1603d"


def draw(ratios: Mapping[str, Sequence[float]], figures: Sequence[str], path: Path) -> None:
    """Draw a panel for each of `figures`, with a bar for each case: mmrt's figure over the best peer's."""
    chart = Figure((9, 1.2 + 0.26 * len(ratios)), layout="constrained")
    for panel, title, column in zip(
        chart.subplots(1, 3, sharey=True), figures, zip(*ratios.values(), strict=True), strict=True
    ):
        bars = panel.barh(list(ratios), column, color=[WIN if ratio <= 1 else LOSS for ratio in column])
        panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        panel.axvline(1, color="0.4", linewidth=0.8, linestyle="--")
        panel.set(title=title, xlim=(0, 1.2 * max(1, *column)), ylim=(len(ratios) - 0.5, -0.5))
        panel.spines[["top", "right"]].set_visible(False)
    chart.supxlabel("mmrt / the best peer for that figure; lower is better", fontsize=10)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "mmrt"}):
        chart.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
